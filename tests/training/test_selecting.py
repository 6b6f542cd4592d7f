"""`select_packed` selects what a rollout does, and `masked_topk` what the reference does."""

import itertools

import numpy as np
import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from dsa_runtime import DSAError, PagedKeyCache, Recording
from dsa_runtime.reference import reference_topk
from dsa_runtime.training import masked_topk, select_packed
from tests.indexer.cases import FP8, make_indexer, normal, queries_and_weights
from tests.models.ambient import STATES

LENGTHS = [70, 1, 150, 9]


def packed(lengths, heads, device, dtype=torch.bfloat16):
    """Queries, keys, weights, starts and ends of causal sequences. Many keys tie."""
    total, counts = sum(lengths), torch.tensor(lengths)
    queries, weights = queries_and_weights(0, total, heads, device, dtype)
    keys = normal(2, 40, 128, device=device)[torch.arange(total) % 40]
    starts = (counts.cumsum(0) - counts).repeat_interleave(counts)
    return queries, keys, weights, starts.to(device), torch.arange(1, total + 1, device=device)


def shifted(positions, start):
    return positions.where(positions < 0, positions + start)


@pytest.mark.parametrize(
    ("heads", "dtype", "of_cache", "of_indexer"),
    [
        (16, torch.bfloat16, {}, {}),
        (32, torch.float32, {"hadamard": True}, {"tie_break": "large", "memory_budget": 200_000}),
        (64, torch.float16, {"scale_format": "ue8m0"}, {"keep_first": 2, "keep_last": 3}),
        (16, FP8, {}, {"memory_budget": 40_000}),
    ],
)
def test_packed_sequences_select_what_their_rollouts_did(
    heads, dtype, of_cache, of_indexer, device
):
    queries, keys, weights, starts, ends = inputs = packed(LENGTHS, heads, device, dtype)
    indexer, expected = make_indexer(device, 12, **of_indexer), []
    cache = PagedKeyCache(8, device, **of_cache)
    for start, end in itertools.pairwise([0, *itertools.accumulate(LENGTHS)]):
        for step in (slice(start, end - 1), slice(end - 1, end)):  # a prefill, then a decode step
            windows = cache.append(start, keys[step])
            positions = indexer.select(queries[step], weights[step], cache, windows)
            expected.append(shifted(positions, start))
    keys.requires_grad_()
    for longest in (None, max(LENGTHS)):
        indices = select_packed(*inputs, 12, max_length=longest, **of_cache, **of_indexer)
        assert indices.dtype == torch.int32
        assert torch.equal(indices, torch.cat(expected))
    rows = torch.randperm(len(queries), generator=torch.Generator().manual_seed(0))[:30].to(device)
    some = (
        queries.view(torch.uint8)[rows].view(dtype),
        keys,
        weights[rows],
        starts[rows],
        ends[rows],
    )
    assert torch.equal(select_packed(*some, 12, **of_cache, **of_indexer), indices[rows])


@pytest.mark.parametrize("k", [1, 20, 400])
def test_any_window_selects_as_if_its_keys_were_alone(k, device):
    random, keys = np.random.default_rng(k), normal(0, 300, 128, device=device)
    keys[100] = torch.nan  # which must not reach the windows that share its page
    windows = [(0, 300), (101, 300), (64, 100), (299, 300), (300, 300), (9, 2), (-7, -7), (999, 0)]
    windows += np.sort(random.integers(301, size=(12, 2))).tolist()
    starts, ends = torch.tensor(windows, dtype=torch.int32, device=device).T
    queries, weights = queries_and_weights(1, len(windows), 16, device)
    indices = select_packed(queries, keys, weights, starts, ends, k)
    indexer, cache = make_indexer(device, k), PagedKeyCache(100, device)
    for row, (start, end) in enumerate(windows):
        if end <= start:
            assert indices[row].tolist() == [-1] * k
            continue
        cache.append(row, keys[start:end])
        alone = queries[row, None], weights[row, None], cache, cache.windows({row: 1})
        assert torch.equal(indices[row], shifted(indexer.select(*alone)[0], start))


def test_no_rows_or_no_keys_select_nothing(device):
    queries, keys, weights, starts, ends = packed([5], 16, device)
    assert select_packed(queries[:0], keys, weights[:0], starts[:0], ends[:0], 3).shape == (0, 3)
    assert select_packed(queries, keys[:0], weights, starts, starts, 3).tolist() == [[-1] * 3] * 5


@pytest.mark.parametrize(
    ("window", "longest", "cut", "message"),
    [
        ((-1, 20), None, (0, 20), r"starts\[0\] = -1 and ends\[0\] = 20 give a window outside"),
        ((5, 2**40), None, (5, 30), "outside the 30 keys"),
        ((5, 25), 19, (5, 24), "longer than max_length=19"),
    ],
)
def test_a_window_that_does_not_fit_is_refused_or_on_a_gpu_cut(
    window, longest, cut, message, device
):
    queries, keys, weights, _, _ = packed([30], 16, device)

    def select(window):
        starts, ends = torch.tensor([window], device=device).T
        return select_packed(queries[:1], keys, weights[:1], starts, ends, 4, max_length=longest)

    if device == "cpu":
        with pytest.raises(DSAError, match=message):
            select(window)
    else:
        assert torch.equal(select(window), select(cut))


@pytest.mark.gpu
def test_a_captured_selection_follows_its_windows():
    *tensors, starts, ends = packed(LENGTHS, 16, "cuda")
    expected, moving = select_packed(*tensors, starts, ends, 12), torch.zeros_like(starts)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        indices = select_packed(*tensors, moving, ends, 12)
    moving.copy_(starts)
    graph.replay()
    assert torch.equal(indices, expected)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"queries": torch.ones(5, 3, 128)}, "queries must have .* heads, got 3"),
        ({"keys": torch.ones(5, 48)}, r"keys must have shape \[keys, 128\], got \[5, 48\]"),
        ({"weights": torch.ones(5, 16, 1)}, r"weights must have shape \[5, 16\]"),
        ({"starts": torch.zeros(5)}, "starts must be int32 or int64"),
        ({"ends": [1, 2, 3, 4, 5]}, "ends must be a tensor, got list"),
        ({"k": 8193}, "k must be from 1 to 8192"),
        ({"scale_format": "e4m3"}, "scale_format must be"),
        ({"memory_budget": 100}, "memory_budget is 100"),
    ],
)
def test_select_packed_names_a_wrong_argument(change, message):
    names = "queries", "keys", "weights", "starts", "ends"
    with pytest.raises(DSAError, match=message):
        select_packed(**dict(zip(names, packed([5], 16, "cpu"), strict=True), k=3) | change)


@pytest.mark.parametrize("state", STATES)
def test_ambient_state_changes_no_selection(state, device):
    inputs, logits = packed([40, 30], 16, device, torch.float32), masked((3, 50), device)
    expected = select_packed(*inputs, 8, hadamard=True), masked_topk(logits, 30)
    with STATES[state](device):
        found = select_packed(*inputs, 8, hadamard=True), masked_topk(logits, 30)
    assert all(map(torch.equal, found, expected))


def test_numpy_and_the_compiler_get_the_same_selections():
    inputs = [
        each.float() if each.is_floating_point() else each for each in packed([30], 16, "cpu")
    ]
    logits = masked((2, 3, 50), "cpu")
    for select, given in [(select_packed, inputs), (masked_topk, [logits])]:
        expected = select(*given, 25)
        assert torch.equal(select(*(each.numpy() for each in given), np.int64(25)), expected)
        assert torch.equal(torch.compile(select, backend="eager")(*given, 25), expected)
    traced = make_fx(lambda logits: masked_topk(logits, 25))(torch.zeros_like(logits))
    assert torch.equal(traced(logits), masked_topk(logits, 25))


def masked(shape, device, dtype=torch.float32):
    """Logits with ties, about half of them masked, and every special value."""
    values = [-torch.inf] * 7 + [torch.inf, torch.nan, -0.0, 0.0, 1.0, 2.0, torch.finfo(dtype).min]
    choices = torch.randint(len(values), shape, generator=torch.Generator().manual_seed(0))
    return torch.tensor(values, dtype=dtype)[choices].to(device)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("tie_break", [None, "large"])
def test_masked_topk_is_the_reference_without_the_masked_columns(dtype, tie_break, device):
    shapes = [(40,), (9, 1), (2, 3, 40), (2, 1, 2, 300), (0, 5), (3, 0), (2, 0, 4)]
    for shape, k in itertools.product(shapes, (1, 20, 64)):
        logits = masked(shape[::-1], device, dtype).permute(*reversed(range(len(shape))))
        indices = masked_topk(logits.requires_grad_(), k, tie_break=tie_break)
        assert (indices.shape, indices.dtype) == ((*shape[:-1], k), torch.int32)
        for place in np.ndindex(shape[:-1]):
            row = logits[place].detach().cpu()
            seen = (row != -torch.inf).nonzero()[:, 0].tolist()
            best = reference_topk(row[None, seen], None, k, None, tie_break)[0].tolist()
            assert indices[place].tolist() == [-1 if each < 0 else seen[each] for each in best]


@pytest.mark.parametrize(
    ("logits", "k", "message"),
    [
        (torch.tensor(1.0), 1, r"logits must have shape \[..., n\]"),
        (torch.ones(3, dtype=torch.int64), 1, "logits must be float32"),
        (torch.ones(1).expand(2**20, 2**24 + 1), 1, "last dimension of logits must be from 0 to"),
        (torch.ones(3, 0), 0, "k must be from 1 to 8192"),
    ],
)
def test_masked_topk_names_a_wrong_argument(logits, k, message):
    with pytest.raises(DSAError, match=message):
        masked_topk(logits, k)


def test_the_arithmetic_comes_from_a_recording_or_its_name(device):
    generator = torch.Generator().manual_seed(0)
    inputs = [torch.randn(90, *size, generator=generator) for size in [(16, 128), (128,), (16,)]]
    ends = torch.arange(1, 91)
    inputs = [each.to(device) for each in (*inputs, ends * 0, ends)]
    recording = Recording(torch.empty(0, 1, 8, dtype=torch.int32))
    with pytest.raises(DSAError, match="names no arithmetic"):
        select_packed(*inputs, 8, arithmetic=recording)
    recording.model = {"arithmetic": "sglang-unfused"}
    found = select_packed(*inputs, 8, arithmetic=recording)
    assert torch.equal(found, select_packed(*inputs, 8, arithmetic="sglang-unfused"))
    assert not torch.equal(found, select_packed(*inputs, 8, hadamard=True))
