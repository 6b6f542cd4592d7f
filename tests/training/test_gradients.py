"""`selected_scores` and `indexer_loss` against autograd on the dense formula, in float64."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from dsa_runtime import DSAError
from dsa_runtime.training import indexer_loss, selected_keys, selected_scores
from tests.indexer.cases import normal
from tests.models.ambient import STATES
from tests.test_docs import snippets


def problem(device, rows=23, keys=31, heads=3, size=10, k=7, dtype=torch.float32):
    """Queries, keys and weights; indices with repeats and with -1 anywhere; a target with zeros."""
    shapes = (rows, heads, size), (keys, size), (rows, heads)
    tensors = [normal(n, *each, device=device, dtype=dtype) for n, each in enumerate(shapes)]
    tensors[2] /= heads * size**0.5
    generator = torch.Generator().manual_seed(3)
    indices = torch.randint(-keys // 4, keys, (rows, k), generator=generator).clamp(min=-1)
    indices[1::5] = -1
    target = normal(4, rows, k, dtype=torch.float32).add(1).relu() * (indices >= 0)
    target /= target.sum(1, keepdim=True).clamp(min=1e-9)
    return tensors, indices.to(device), target.to(device)


def dense_scores(queries, keys, weights, indices):
    scores = torch.einsum("th,ths->ts", weights, (queries @ keys.T).relu())
    return scores.gather(1, indices.clamp(min=0)).masked_fill(indices < 0, -torch.inf)


def dense_loss(queries, keys, weights, indices, target):
    rows = (indices >= 0).any(1)
    logs = dense_scores(queries, keys, weights, indices)[rows].log_softmax(1)
    logs = logs.masked_fill(indices[rows] < 0, 0)
    wanted = torch.nn.functional.normalize(target[rows].double(), p=1)
    return torch.nn.functional.kl_div(logs, wanted, reduction="batchmean")


def run(function, tensors, *others, wanted=(True, True, True)):
    """The result, and the wanted gradients of a weighted sum of it."""
    leaves = [each.detach().requires_grad_(on) for each, on in zip(tensors, wanted, strict=True)]
    result = function(*leaves, *others)
    factors = normal(5, *result.shape, device=result.device).to(result)
    result.backward(factors.masked_fill(result.isinf(), torch.nan))
    return [result.detach(), *(each.grad for each in leaves if each.requires_grad)]


def both(tensors, indices, target, **options):
    scores = run(selected_scores, tensors, indices, **options)
    return scores + run(indexer_loss, tensors, indices, target, **options)


@pytest.mark.parametrize(
    ("sizes", "dtype"),
    [
        ({}, torch.float32),
        ({"rows": 1, "keys": 1, "heads": 1, "size": 1, "k": 9}, torch.float32),
        ({"rows": 9, "keys": 200, "heads": 64, "size": 128, "k": 64}, torch.float32),
        ({"heads": 16, "size": 32}, torch.bfloat16),
        ({"keys": 5}, torch.float16),
    ],
)
@pytest.mark.parametrize("scratch", [2**21, 1500])
def test_values_and_gradients_match_the_dense_formula(sizes, dtype, scratch, device, monkeypatch):
    for name in ("_CPU_SCRATCH", "_GPU_SCRATCH"):
        monkeypatch.setattr(selected_keys, name, scratch)
    tensors, indices, target = problem(device, **sizes, dtype=dtype)
    target[::3] *= 0.5  # such rows are scaled to add up to 1
    exact = [each.double() for each in tensors]
    expected = run(dense_scores, exact, indices) + run(dense_loss, exact, indices, target)
    found = both(tensors, indices.int(), target)
    assert [each.dtype for each in found] == [torch.float32, dtype, dtype, dtype] * 2
    for ours, wanted in zip(found, expected, strict=True):
        slack = 1e-5 * wanted.nan_to_num(neginf=0).abs().max().item() + 1e-7
        rounding = torch.finfo(ours.dtype).eps
        torch.testing.assert_close(ours.double(), wanted, rtol=rounding, atol=slack)


@pytest.mark.parametrize("scale", [1e-40, 1, 300])
def test_dense_attention_at_the_indices_is_scaled_to_a_distribution(scale, device):
    tensors, indices, _ = problem(device)
    dense = normal(6, len(indices), len(tensors[1]), device=device).double().softmax(1)
    target = dense.gather(1, indices.clamp(min=0)).masked_fill(indices < 0, 0)
    expected = run(dense_loss, [each.double() for each in tensors], indices, target)
    found = run(indexer_loss, tensors, indices, (target * scale).float())
    assert found[0] > 0
    torch.testing.assert_close(found, expected, check_dtype=False, atol=1e-3, rtol=1e-2)


def test_a_target_whose_sum_overflows_is_scaled_like_any_other(device):
    tensors, indices, target = problem(device)
    huge = target.add(1).mul(2.0**126)
    assert huge.sum(1).isinf().all()
    found, expected = (run(indexer_loss, tensors, indices, each) for each in (huge, target + 1))
    assert all(map(torch.equal, found, expected))


def test_gradients_repeat_bit_for_bit_where_many_rows_share_a_key(device):
    inputs = problem(device, rows=300, keys=12, heads=4, size=32, k=64)
    first, threads = both(*inputs), torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        runs = [both(*inputs) for _ in range(3)]
    finally:
        torch.set_num_threads(threads)
    assert all(all(map(torch.equal, first, again)) for again in runs)


def test_what_is_not_selected_may_hold_anything(device):
    (queries, keys, weights), indices, target = problem(device)
    indices[(indices == 0) | (indices == 30)] = -1
    expected = both((queries, keys, weights), indices, target)
    queries[1], weights[6], keys[0], keys[30] = torch.nan, torch.inf, torch.nan, torch.nan
    for junk in (torch.nan, -1.0):
        found = both((queries, keys, weights), indices, target.masked_fill(indices < 0, junk))
        assert all(map(torch.equal, found, expected))


def test_an_overflow_reaches_the_loss_and_the_gradients(device):
    (queries, keys, weights), indices, target = problem(device)
    queries[0] = torch.nan
    results = run(indexer_loss, (queries, keys, weights), indices, target)
    assert all(each.isnan().any() for each in results)


@pytest.mark.parametrize("sizes", [{}, {"rows": 0}, {"k": 0}, {"keys": 0}])
def test_without_an_index_the_loss_and_its_gradients_are_zero(sizes, device):
    (queries, keys, weights), indices, target = problem(device)
    rows, count, k = (sizes.get(name) for name in ("rows", "keys", "k"))
    tensors = queries[:rows], keys[:count], weights[:rows]
    scores, *others = both(tensors, indices[:rows, :k].fill_(-1), target[:rows, :k])
    assert scores.isneginf().all()
    assert not any(each.any() for each in others)


@pytest.mark.parametrize("only", range(3))
def test_one_gradient_alone_is_the_same(only, device):
    inputs = problem(device)
    every, alone = both(*inputs), both(*inputs, wanted=[n == only for n in range(3)])
    assert all(map(torch.equal, alone, [every[n] for n in (0, 1 + only, 4, 5 + only)]))


def test_no_tensor_grows_with_rows_times_keys(device, monkeypatch):
    class Largest(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            self.size = max(self.size, result.numel() if torch.is_tensor(result) else 0)
            return result

    for name in ("_CPU_SCRATCH", "_GPU_SCRATCH"):
        monkeypatch.setattr(selected_keys, name, 2**15)
    inputs = problem(device, rows=500, keys=500, heads=4, size=16, k=16)
    with Largest() as largest:
        both(*inputs)
    assert largest.size == 500 * 4 * 16  # the queries' gradient


@pytest.mark.parametrize("state", [name for name in STATES if "default" in name or "cast" in name])
def test_autocast_and_defaults_change_no_bit(state, device):
    tensors, indices, target = problem(device)

    def step():
        leaves = [each.detach().requires_grad_() for each in tensors]
        loss = indexer_loss(*leaves, indices, target)
        total = loss + selected_scores(*leaves, indices).clamp(min=0).sum()
        return [total, *torch.autograd.grad(total, leaves)]

    with STATES[state](device):
        found = step()
    assert all(map(torch.equal, found, step()))


def test_recomputing_compiling_and_other_strides_change_no_bit(device):
    tensors, indices, target = problem(device)
    expected = run(indexer_loss, tensors, indices, target.requires_grad_())
    for loss in (
        lambda *inputs: checkpoint(indexer_loss, *inputs, use_reentrant=True),
        lambda *inputs: checkpoint(indexer_loss, *inputs, use_reentrant=False),
        lambda *inputs: indexer_loss(*(each.mT.contiguous().mT for each in inputs)),
        torch.compile(indexer_loss, backend="eager"),
    ):
        assert all(map(torch.equal, run(loss, tensors, indices, target), expected))
    assert target.grad is None


def test_a_second_derivative_and_a_changed_input_are_refused():
    (queries, keys, weights), indices, target = problem("cpu")
    loss = indexer_loss(queries.requires_grad_(), keys.numpy(), weights, indices, target.numpy())
    with pytest.raises(DSAError, match="no second derivative"):
        torch.autograd.grad(loss, queries, create_graph=True)
    indices.fill_(0)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"queries": torch.ones(23, 3, 10).double()}, "queries must be bfloat16 or"),
        ({"keys": torch.ones(31, 9)}, r"keys must have shape \[keys, 10\]"),
        ({"weights": torch.ones(23, 4)}, r"weights must have shape \[23, 3\]"),
        (
            {"indices": torch.full((23, 7), 31)},
            r"indices\[0, 0\] = 31 is neither -1 nor one of the",
        ),
        ({"indices": torch.full((23, 7), -2)}, r"indices\[0, 0\] = -2"),
        ({"target": torch.ones(23, 31)}, r"target must have shape \[23, 7\]"),
        ({"target": torch.full((23, 7), -0.5)}, r"target\[0, \d\] = -0.5 is no probability"),
        ({"target": torch.full((23, 7), torch.inf)}, r"target\[0, \d\] = inf is no probability"),
    ],
)
def test_a_wrong_argument_is_named(change, message):
    (queries, keys, weights), indices, target = problem("cpu")
    given = {"queries": queries, "keys": keys, "weights": weights, "indices": indices}
    with pytest.raises(DSAError, match=message):
        indexer_loss(**given | {"target": target} | change)


@pytest.mark.gpu
def test_on_a_gpu_an_index_outside_the_keys_is_padding():
    tensors, indices, target = problem("cuda")
    outside = indices.masked_fill(indices < 0, 31)
    assert all(map(torch.equal, both(tensors, outside, target), both(tensors, indices, target)))


def test_the_snippet_in_the_docs_gives_every_gradient():
    (snippet,), names = snippets("docs/training.md", "python"), {}
    exec(snippet, names)
    assert all(0 < names[name].grad.norm() < torch.inf for name in ("queries", "keys", "weights"))
