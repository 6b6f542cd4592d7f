"""The fused kernels of `selected_scores` and `indexer_loss`, beside float64 and the plain path."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from dsa_runtime.training import gradients, indexer_loss, selected_scores
from tests.indexer.cases import normal
from tests.models.ambient import STATES
from tests.training.test_gradients import both, dense_loss, dense_scores, problem, run

pytestmark = pytest.mark.gpu
DEVICE = "cuda"
DTYPES = [torch.bfloat16, torch.float16]


@pytest.fixture(autouse=True)
def fused_keys(monkeypatch):
    """The fused path's module. The plain path refuses 16-bit inputs, so none takes it unseen."""
    pytest.importorskip("triton", "3.6")
    plain_chunks = gradients.plain_chunks

    def only_float32(queries, *others):
        assert queries.dtype == torch.float32
        return plain_chunks(queries, *others)

    monkeypatch.setattr(gradients, "plain_chunks", only_float32)
    return pytest.importorskip("dsa_runtime.training.fused_keys")


def fused_problem(dtype=torch.bfloat16, **changes):
    """Queries and keys are multiples of 1/8, so all paths agree on the products' signs."""
    sizes = {"rows": 45, "keys": 150, "heads": 32, "size": 128, "k": 100} | changes
    (queries, keys, weights), indices, target = problem(DEVICE, **sizes, dtype=dtype)
    queries, keys = ((each * 8).round() / 8 for each in (queries, keys))
    return [queries, keys, weights * 8], indices.int(), target


def assert_accurate(found, expected):
    """Each result is within its own dtype's rounding; a float32 one is within 1e-5."""
    for number, (ours, wanted) in enumerate(zip(found, expected, strict=True)):
        assert torch.equal(ours.isneginf(), wanted.isneginf()), number
        padding, kind = wanted.isneginf(), torch.finfo(ours.dtype)
        error = (ours.double() - wanted).masked_fill(padding, 0).norm()
        # Denormals, which float16 gradients often are, are rounded as the smallest normal is.
        size = wanted.double().masked_fill(padding, 0).abs().clamp(min=kind.tiny).norm()
        assert error / size < max(kind.eps / 2, 1e-5), number


def in_float64(tensors, indices, target):
    exact, indices = [each.double() for each in tensors], indices.long()
    return run(dense_scores, exact, indices) + run(dense_loss, exact, indices, target)


def assert_same_bits(found, expected):
    for number, (ours, wanted) in enumerate(zip(found, expected, strict=True)):
        assert torch.equal(ours, wanted), number


@pytest.mark.parametrize(
    ("dtype", "sizes"),
    [
        (torch.bfloat16, {}),
        (torch.float16, {}),
        (torch.bfloat16, {"rows": 70, "keys": 3000, "heads": 64, "k": 2048}),
        (torch.float16, {"rows": 300, "keys": 7, "heads": 64, "k": 192}),
        (torch.bfloat16, {"heads": 4, "k": 513}),
        (torch.float16, {"rows": 1, "heads": 24, "size": 64, "k": 5}),
        (torch.bfloat16, {"rows": 9, "keys": 70_000, "heads": 1, "size": 64, "k": 8191}),
    ],
)
def test_values_and_gradients_match_float64_and_the_plain_path(dtype, sizes):
    tensors, indices, target = fused_problem(dtype, **sizes)
    found = both(tensors, indices, target)
    assert [each.dtype for each in found] == [torch.float32, dtype, dtype, dtype] * 2
    assert_accurate(found, in_float64(tensors, indices, target))
    assert_accurate(found, both([each.float() for each in tensors], indices, target))


def test_float32_weights_and_int64_indices_keep_all_their_bits():
    tensors, indices, target = fused_problem()
    tensors[2] = normal(7, *tensors[2].shape, device=DEVICE, dtype=torch.float32) / 50
    outside = indices.long().masked_fill(indices < 0, 2**32 + 1)
    found = both(tensors, outside, target)
    assert found[3].dtype == torch.float32
    assert_accurate(found, in_float64(tensors, indices, target))


def test_chunks_of_rows_change_only_the_order_of_the_keys_sums(fused_keys, monkeypatch):
    inputs = fused_problem()
    whole = both(*inputs)
    monkeypatch.setattr(fused_keys, "_CHUNK_BYTES", 2**18)
    monkeypatch.setattr(fused_keys, "_TERM_BYTES", 1)
    assert len(list(fused_keys.fused_chunks(*inputs[0], inputs[1]))) == 2
    divided = both(*inputs)
    assert_accurate(divided, in_float64(*inputs))
    assert_same_bits(*([each[n] for n in (0, 1, 3)] for each in (divided, whole)))


@pytest.mark.parametrize(
    ("dtype", "of_weights", "of_gradient"),
    [
        (torch.bfloat16, 1, 1e-30),
        (torch.bfloat16, 1, 1e30),
        (torch.bfloat16, 1e-20, 1e20),
        (torch.float16, 1e9, 1e-9),
        (torch.float16, 1e-9, 1e9),
    ],
)
def test_very_small_and_very_large_gradients_are_as_accurate(dtype, of_weights, of_gradient):
    tensors, indices, _ = fused_problem(dtype)
    tensors[2] = tensors[2].float() * of_weights

    def scaled(function):
        return lambda *inputs: function(*inputs) * of_gradient

    expected = run(scaled(dense_scores), [each.double() for each in tensors], indices.long())
    assert_accurate(run(scaled(selected_scores), tensors, indices.long())[1:], expected[1:])


@pytest.mark.parametrize("k", [100, 8191])
def test_a_target_may_have_any_scale(k):
    tensors, indices, target = fused_problem(k=k)
    target[0] = (target[0] + 1) * 2.0**126  # the sum overflows
    target[2] *= 2.0**-126 / target[2].max()  # all but one are denormal
    target[3, ::2], target[4] = 1e-42, 0
    exact = [each.double() for each in tensors], indices.long()
    wanted = target.double().masked_fill(indices < 0, 0)
    wanted /= wanted.sum(1, keepdim=True).clamp(min=1e-300)
    assert_accurate(run(indexer_loss, tensors, indices, target), run(dense_loss, *exact, wanted))
    target[5] = -target[5]
    assert indexer_loss(*tensors, indices, target).isnan()


@pytest.mark.parametrize("keys", [2**16 - 3, 2**16 - 2])
def test_the_last_keys_get_their_gradients_with_either_width_of_sort(keys):
    tensors, indices, target = fused_problem(rows=5, keys=keys)
    indices[0, :3] = torch.tensor([0, keys - 1, -1])
    target.masked_fill_(indices < 0, 0)
    found = both(tensors, indices.masked_fill(indices < 0, keys), target)
    assert_accurate(found, in_float64(tensors, indices, target))


def test_a_small_rows_gradient_is_not_lost_beside_a_large_one():
    tensors, indices, _ = fused_problem()
    indices = indices.where(indices < 0, indices % 75)
    indices[0] = indices[0].where(indices[0] < 0, indices[0] + 75)
    scales = torch.full((len(indices), 1), 1e15, device=DEVICE)
    scales[0] = 1e-15
    exact = [each.double() for each in tensors]
    _, queries, keys, _ = run(lambda *each: selected_scores(*each) * scales, tensors, indices)
    expected = run(lambda *each: dense_scores(*each) * scales, exact, indices.long())
    assert_accurate([queries[0], keys[75:]], [expected[1][0], expected[2][75:]])


@pytest.mark.parametrize("dtype", DTYPES)
def test_what_the_keys_have_in_common_cancels(dtype):
    tensors, indices, target = fused_problem(dtype)
    tensors[1] += 8
    assert_accurate(both(tensors, indices, target), in_float64(tensors, indices, target))


@pytest.mark.parametrize(
    ("dtype", "sizes"),
    [
        (torch.bfloat16, {"rows": 1500, "keys": 700, "heads": 64, "size": 128, "k": 1200}),
        (torch.float16, {"rows": 1500, "keys": 700, "heads": 64, "size": 128, "k": 1200}),
        (torch.bfloat16, {"rows": 5003, "keys": 9001, "heads": 32, "size": 128, "k": 2048}),
        (torch.float16, {"rows": 333, "keys": 40, "heads": 24, "size": 64, "k": 37}),
    ],
)
def test_gradients_repeat_bit_for_bit_where_many_rows_share_a_key(dtype, sizes):
    inputs = problem(DEVICE, **sizes, dtype=dtype)
    inputs = inputs[0], inputs[1].int(), inputs[2]
    first = both(*inputs)
    for _ in range(20):
        assert_same_bits(both(*inputs), first)


def test_what_is_not_selected_may_hold_anything():
    (queries, keys, weights), indices, target = fused_problem()
    indices[(indices == 0) | (indices == 149)] = -1
    expected = both((queries, keys, weights), indices, target)
    queries[1], weights[6], keys[0], keys[149] = torch.nan, torch.inf, torch.nan, torch.inf
    for index, junk in [(-1, torch.nan), (-7, -1.0), (150, torch.inf), (2**31 - 1, 1.0)]:
        padded = indices.masked_fill(indices < 0, index), target.masked_fill(indices < 0, junk)
        assert_same_bits(both((queries, keys, weights), *padded), expected)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("where", ["queries", "keys", "weights", "target"])
def test_an_overflow_reaches_what_it_does_on_the_plain_path(where, value):
    tensors, indices, target = fused_problem(torch.float16)
    indices[0, 0] = 0
    given = dict(zip(["queries", "keys", "weights", "target"], [*tensors, target], strict=True))
    given[where].view(-1)[0] = value
    found = both(tensors, indices, target)
    expected = both([each.float() for each in tensors], indices, target)
    assert not any(each.isfinite().all() for each in found[4:])
    for number in (0, 1, 2, 4, 5, 6, 7):
        assert torch.equal(found[number].isfinite(), expected[number].isfinite()), number


def test_an_overflow_in_the_scaled_loss_reaches_every_gradient():
    tensors, indices, target = fused_problem(torch.float16)
    for scale in (1e12, torch.inf):
        found = run(lambda *each, by=scale: indexer_loss(*each) * by, tensors, indices, target)
        assert not any(each.isfinite().all() for each in found[1:])


def test_without_an_index_the_loss_and_its_gradients_are_zero():
    tensors, indices, target = fused_problem()
    scores, *others = both(tensors, indices.fill_(-1), target)
    assert scores.isneginf().all()
    assert not any(each.any() for each in others)


@pytest.mark.parametrize("only", range(3))
def test_one_gradient_alone_is_the_same(only):
    inputs = fused_problem()
    every, alone = both(*inputs), both(*inputs, wanted=[n == only for n in range(3)])
    assert_same_bits(alone, [every[n] for n in (0, 1 + only, 4, 5 + only)])


@pytest.mark.parametrize("state", [name for name in STATES if "inference" not in name])
def test_autocast_and_other_settings_change_no_bit(state):
    tensors, indices, target = fused_problem()

    def step():
        leaves = [each.detach().requires_grad_() for each in tensors]
        total = indexer_loss(*leaves, indices, target)
        total = total + selected_scores(*leaves, indices).clamp(min=0).sum()
        return [total, *torch.autograd.grad(total, leaves)]

    with STATES[state](DEVICE):
        found = step()
    assert_same_bits(found, step())


def test_recomputing_compiling_and_other_strides_change_no_bit():
    tensors, indices, target = fused_problem()
    expected = run(indexer_loss, tensors, indices, target)

    def misaligned(tensor):
        return torch.cat([tensor.new_zeros(1), tensor.flatten()])[1:].view_as(tensor)

    for loss in (
        lambda *inputs: checkpoint(indexer_loss, *inputs, use_reentrant=True),
        lambda *inputs: checkpoint(indexer_loss, *inputs, use_reentrant=False),
        lambda *inputs: indexer_loss(*(each.mT.contiguous().mT for each in inputs)),
        lambda *inputs: indexer_loss(*(torch.stack([each] * 2, 1)[:, 1] for each in inputs)),
        lambda *inputs: indexer_loss(*map(misaligned, inputs)),
        torch.compile(indexer_loss, backend="aot_eager"),
    ):
        assert_same_bits(run(loss, tensors, indices, target), expected)


def test_a_step_never_waits_for_the_gpu():
    tensors, indices, target = fused_problem()
    leaves = [each.requires_grad_() for each in tensors]

    def step():
        return torch.autograd.grad(indexer_loss(*leaves, indices, target), leaves)

    expected, graph = step(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        found = step()
    graph.replay()
    assert_same_bits(found, expected)


def test_scratch_memory_does_not_grow_with_the_rows():
    def scratch(rows):
        shapes = (rows, 64, 128), (4096, 128), (rows, 64)
        leaves = [torch.randn(s, device=DEVICE).bfloat16().requires_grad_() for s in shapes]
        indices = torch.randint(4096, (rows, 2048), device=DEVICE, dtype=torch.int32)
        target = torch.rand(rows, 2048, device=DEVICE)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated() + sum(each.nbytes for each in leaves)
        indexer_loss(*leaves, indices, target).backward()
        return torch.cuda.max_memory_allocated() - before

    assert scratch(20_000) < scratch(10_000) + 2**24 < 700e6
