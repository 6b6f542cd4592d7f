import pytest
import torch

from dsa_runtime import PagedKeyCache, Windows
from dsa_runtime.cache.fp8 import quantise
from tests.indexer.cases import (
    FP8,
    exact_scores,
    filled_cache,
    make_indexer,
    normal,
    queries_and_weights,
    same_bits,
)

# As a share of the sum of a score's terms without their signs. Hopper's FP8 tensor cores add with
# fewer bits than float32 has.
TOLERANCE = {"cpu": 1e-6, "cuda": 5e-4, "portable": 1e-6}


@pytest.fixture(
    params=["cpu", *(pytest.param(kind, marks=pytest.mark.gpu) for kind in ("cuda", "portable"))]
)
def kind(request):
    return request.param


@pytest.fixture
def indexer(kind):
    return make_indexer("cpu" if kind == "cpu" else "cuda", portable=kind == "portable")


@pytest.mark.parametrize("heads", [16, 32, 64])
def test_scores_match_float64(indexer, kind, heads):
    device = indexer.runtime.device
    cache = filled_cache([2200, 1, 64, 65, 333], device)
    windows = cache.windows({0: 9, 1: 1, 2: 2, 3: 3, 4: 26})
    queries, weights = queries_and_weights(0, 41, heads, device, FP8)
    scores = indexer.scores(queries, weights, cache, windows)
    exact, sizes = exact_scores(queries, weights, cache, windows)
    inside = exact.isfinite()
    assert torch.equal(scores.isfinite(), inside)
    assert (exact[inside] < 0).any()
    assert ((scores - exact).abs() / sizes)[inside].max() < TOLERANCE[kind]


@pytest.mark.parametrize("heads", [16, 32, 64])
def test_a_score_does_not_depend_on_the_call(indexer, heads):
    device = indexer.runtime.device
    lengths = [700, 130, 257] if device.type == "cpu" else [40_000, 130, 9_001]
    cache = filled_cache(lengths, device)
    prefill = cache.windows(dict.fromkeys(range(3), 30))
    queries, weights = queries_and_weights(1, 90, heads, device)
    expected = indexer.scores(queries, weights, cache, prefill)
    ends = torch.tensor(lengths, device=device)
    for each in (1, 2, 3, 4, 5, 8):
        rows = torch.arange(90, device=device).view(3, 30)[:, -each:].flatten()
        decode = Windows.speculative(prefill.page_table, ends, each)
        scores = indexer.scores(queries[rows], weights[rows], cache, decode)
        assert same_bits(scores[:, : prefill.width], expected[rows]), each
    rows = torch.randperm(90, generator=torch.Generator().manual_seed(0)).to(device)
    table, windows, owners, longest = prefill
    for shuffled in (
        Windows(table, windows[rows], owners[rows], longest),
        Windows(table[owners[rows]].long(), windows[rows].long(), None, longest),
    ):
        scores = indexer.scores(queries[rows], weights[rows], cache, shuffled)
        assert same_bits(scores, expected[rows])


@pytest.mark.parametrize("options", [{}, {"hadamard": True, "scale_format": "ue8m0"}])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_float_queries_are_quantised_as_the_keys_are(device, options, dtype):
    indexer, cache = make_indexer(device), filled_cache([200], device, **options)
    queries, weights = queries_and_weights(2, 14, 32, device, dtype)
    queries, weights, windows = queries[::2], weights[::2], cache.windows({0: 7})
    values, scales = (t.to(device) for t in quantise(queries.cpu(), cache.quantisation.queries))
    assert same_bits(
        indexer.scores(queries, weights, cache, windows),
        indexer.scores(values, weights * scales, cache, windows),
    )


def test_a_nan_spoils_only_its_own_key_or_row(indexer):
    device = indexer.runtime.device
    keys, cache = normal(3, 100, 128, device=device), PagedKeyCache(2, device)
    queries, weights = queries_and_weights(3, 4, 32, device)
    keys[7, 5] = queries[2, 9, 0] = torch.nan
    cache.append(0, keys)
    spoilt = indexer.scores(queries, weights, cache, cache.windows({0: 4}))[:, :97].isnan().cpu()
    assert torch.equal(spoilt, (torch.arange(4) == 2)[:, None] | (torch.arange(97) == 7))


def test_pages_past_two_gigabytes_hold_the_right_keys(indexer):
    device = indexer.runtime.device
    last = (2**32 if device.type == "cuda" else 2**31) // 8448 + 2
    cache = PagedKeyCache(last + 1, device)  # on the CPU, only the pages touched take memory
    keys, small = normal(4, 192, 128, device=device), PagedKeyCache(3, device)
    table = torch.tensor([[last, 0, last - 1]], dtype=torch.int32, device=device)
    cache.store(keys, (table.T * 64 + torch.arange(64, dtype=torch.int32, device=device)).flatten())
    small.append(0, keys)
    assert torch.equal(cache.data[table[0]], small.data)
    queries, weights = queries_and_weights(4, 1, 32, device)
    windows = small.windows({0: 1})
    assert same_bits(
        indexer.scores(queries, weights, cache, windows._replace(page_table=table)),
        indexer.scores(queries, weights, small, windows),
    )
