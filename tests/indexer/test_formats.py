"""Scores and selections from every key format, for every number of heads."""

import pytest
import torch

from dsa_runtime import DSAError, PagedKeyCache, Windows
from dsa_runtime.kernels.bf16_scoring import launcher as bf16_scoring
from dsa_runtime.kernels.quantise import launcher as quantise
from dsa_runtime.reference import reference_topk
from tests.cache.formats import FORMATS, each_format, hard_keys, stored_values
from tests.indexer.cases import make_indexer, normal, same_bits
from tests.jit.nvrtc import needs_nvrtc

HEADS = [4, 8, 16, 32, 64]
each_scorer = pytest.mark.parametrize(
    ("device", "portable"),
    [
        ("cpu", False),
        *(pytest.param("cuda", each, marks=pytest.mark.gpu) for each in (False, True)),
    ],
)


def inputs(lengths, counts, heads, device, options, spread=3):
    """Sequence i has `lengths[i]` keys and `counts[i]` rows. Unused bytes are NaN."""
    cache = PagedKeyCache(sum(n // 64 + 2 for n in lengths), device, **options)
    cache.data.fill_(0xFF)
    size, rows = cache.key_format.head_size, sum(counts)
    for part in range(2):  # so that the sequences' pages interleave
        for i, length in enumerate(lengths):
            keys = hard_keys(i, length, size, torch.bfloat16, spread).tensor_split(2)[part]
            cache.append(i, keys.to(device))
    queries = hard_keys(99, rows * heads, size, torch.bfloat16, spread).view(rows, heads, size)
    weights = normal(1, rows, heads, device=device, dtype=torch.float32)
    return queries.to(device), weights, cache, cache.windows(dict(enumerate(counts)))


def exact_scores(queries, weights, cache, windows, options):
    """In float64, with queries stored and read back as keys; and the size of the terms."""
    vectors, device = queries.flatten(0, 1), cache.device
    stored = PagedKeyCache(len(vectors) // 64 + 1, device, **options)
    stored.store(vectors, slots := torch.arange(len(vectors), device=device))
    queries = stored_values(stored, slots).view(queries.shape)
    scores = queries.new_full((len(queries), windows.width), -torch.inf)
    sizes = torch.zeros_like(scores)
    for row, length in enumerate(windows.lengths.tolist()):
        positions = torch.arange(length, device=device)
        pages = windows.page_table[windows.table_rows[row], positions // 64]
        keys, w = stored_values(cache, pages * 64 + positions % 64), weights[row].double()
        scores[row, :length] = w @ (queries[row] @ keys.T).relu()
        sizes[row, :length] = w.abs() @ (queries[row].abs() @ keys.abs().T)
    return scores, sizes


@each_format
@pytest.mark.parametrize("heads", HEADS)
@each_scorer
def test_scores_match_float64_and_select_follows_them(device, portable, options, heads):
    options = {**options, "hadamard": heads in (8, 64)}
    spread = 3 if options.get("key_format", "fp8") == "fp8" else 25
    batch = inputs([2100, 1, 64, 97], [1, 1, 3, 6], heads, device, options, spread)
    indexer, windows = make_indexer(device, portable=portable), batch[-1]
    scores, (exact, sizes) = indexer.scores(*batch), exact_scores(*batch, options)
    inside = exact.isfinite()
    assert torch.equal(scores.isfinite(), inside)
    # Hopper's FP8 tensor cores add with fewer bits than float32 has.
    coarse = device == "cuda" and heads in batch[2].key_format.head_counts
    assert ((scores - exact).abs() <= sizes * (5e-4 if coarse else 2e-6))[inside].all()
    assert (exact[inside] < 0).any()
    assert torch.equal(indexer.select(*batch).cpu(), reference_topk(scores, windows.lengths, 64))


@each_format
@pytest.mark.parametrize("heads", [4, 32])
def test_a_score_depends_on_nothing_but_its_query_weights_and_key(device, options, heads):
    lengths = [150, 70] if device == "cpu" else [30_000, 70]
    queries, weights, cache, prefill = inputs(lengths, [37, 37], heads, device, options, spread=25)
    indexer, ends = make_indexer(device), torch.tensor(lengths, device=device)
    expected = indexer.scores(queries, weights, cache, prefill)
    for each in (1, 2, 3):
        rows = torch.arange(74, device=device).view(2, 37)[:, -each:].flatten()
        decode = Windows.speculative(prefill.page_table, ends, each, prefill.width)
        scores = indexer.scores(queries[rows], weights[rows], cache, decode)
        assert same_bits(scores, expected[rows]), each
    # The same keys at other places, alone and then beside others.
    keys = hard_keys(1, 70, cache.key_format.head_size, torch.bfloat16, 25).to(device)
    for first, last in ((69, 70), (3, 70)):
        other = PagedKeyCache(2, device, **options)
        other.append(0, keys[first:last])
        scores = indexer.scores(queries[-1:], weights[-1:], other, other.windows({0: 1}))
        assert same_bits(scores[0], expected[-1, first:last])


@pytest.mark.parametrize("heads", [8, 16, 32, 64])
@each_scorer
def test_scales_as_bytes_give_the_bits_of_the_same_float32_scales(device, portable, heads):
    """Every byte occurs as a scale, beside three bytes that are ignored."""
    lengths = [300, 70] if device == "cpu" else [9000, 2100]
    queries, weights, floats, _ = inputs(
        lengths, [37, 37], heads, device, {"scale_format": "ue8m0"}
    )
    stored = torch.arange(floats.pages * 256).mul(77).add(3).remainder(257).byte()
    exponents = stored[::4].double()
    assert len(exponents.unique()) == 256
    as_bytes = PagedKeyCache.wrap(floats.data.clone(), scale_format="ue8m0-bytes")
    as_bytes.data[:, 8192:] = stored.view(-1, 256)
    scales = (exponents - 127).exp2().masked_fill(exponents == 255, torch.nan)
    floats.data[:, 8192:] = scales.float().view(torch.uint8).view(-1, 256)
    # So small a budget makes Hopper compact the scores, and score the later chunks in one kernel.
    indexer = make_indexer(device, portable=portable, memory_budget=1 << 20)
    for each in (1, 3, 37):
        batch, windows = (
            (queries[: 2 * each], weights[: 2 * each]),
            floats.windows({0: each, 1: each}),
        )
        scores = indexer.scores(*batch, floats, windows)
        assert same_bits(indexer.scores(*batch, as_bytes, windows), scores)
        expected = reference_topk(scores, windows.lengths, 64)
        assert torch.equal(indexer.select(*batch, as_bytes, windows).cpu(), expected)


@pytest.mark.parametrize("name", ["mxfp4", "bf16"])
def test_the_cpu_loses_no_small_term_to_large_ones_that_cancel(name):
    """Only an exact sum gets this right in any order, and so at any shape."""
    cache, keys, queries = PagedKeyCache(1, **FORMATS[name]), *torch.zeros(2, 4, 128)
    keys[:, [0, 64, 127]] = torch.tensor([2.0**40, 3.0, -(2.0**40)])
    queries[:, [0, 64, 127]] = torch.tensor([2.0**40, 1.5, 2.0**40])
    cache.append(0, keys)
    scores = make_indexer("cpu").scores(queries[None], None, cache, cache.windows({0: 1}))
    assert scores.tolist() == [[4 * 4.5] * 4]


@each_format
def test_without_weights_every_head_counts_once(device, options):
    queries, weights, cache, windows = inputs([200], [5], 4, device, options)
    indexer, ones = make_indexer(device), torch.ones_like(weights)
    for call in (indexer.scores, indexer.select):
        assert same_bits(call(queries, None, cache, windows), call(queries, ones, cache, windows))


@each_format
@pytest.mark.parametrize("heads", [4, 8])
def test_a_nan_spoils_only_its_own_key_or_row(device, options, heads):
    cache = PagedKeyCache(2, device, **options)
    size, indexer = cache.key_format.head_size, make_indexer(device)
    keys, queries = normal(0, 100, size, device=device), normal(1, 4, heads, size, device=device)
    cache.append("clean", keys)
    clean = indexer.scores(queries, None, cache, cache.windows({"clean": 4}))[:, :97]
    cache.free("clean")
    keys[7, 5] = queries[2, 1, 0] = torch.nan
    cache.append(0, keys)
    scores = indexer.scores(queries, None, cache, cache.windows({0: 4}))[:, :97]
    spoilt = ((torch.arange(4) == 2)[:, None] | (torch.arange(97) == 7)).to(device)
    assert torch.equal(scores.isnan(), spoilt)
    assert same_bits(scores[~spoilt], clean[~spoilt])


def test_mxfp4_values_are_quantised_to_themselves():
    """So an engine's quantised queries can be passed as floats."""
    cache, slots = PagedKeyCache(1, key_format="mxfp4"), torch.arange(64)
    keys = hard_keys(0, 64)
    keys[0, :32] = torch.linspace(-1, 3.1, 32)  # the largest rounds down, to half of the range
    cache.store(keys, slots)
    values = stored_values(cache, slots)
    cache.store(values.bfloat16(), slots)
    assert torch.equal(stored_values(cache, slots), values)


def test_fp8_queries_are_refused_beside_other_keys():
    queries, weights, cache, windows = inputs([9], [1], 4, "cpu", FORMATS["mxfp4"])
    with pytest.raises(DSAError, match=r"queries must be .*, got torch\.float8_e4m3fn"):
        make_indexer("cpu").select(queries.to(torch.float8_e4m3fn), weights, cache, windows)


@needs_nvrtc
@pytest.mark.parametrize(
    ("name", "heads", "arch"),
    [("fp8-bytes", 8, "sm_100"), ("mxfp4", 64, "sm_90a"), ("bf16-256", 4, "sm_80")],
)
def test_the_kernels_compile(name, heads, arch, tmp_path):
    layout = PagedKeyCache(1, **FORMATS[name]).key_format
    for source, defines in [
        (bf16_scoring.BF16_SCORER, bf16_scoring.defines(layout, heads, arch == "sm_90a")),
        (quantise.STORE_KEYS, quantise.defines(layout, torch.bfloat16)),
    ]:
        cubin = source.compile(arch, {**defines, "DSA_HOPPER": arch != "sm_80"}, tmp_path)
        assert cubin.startswith(b"\x7fELF")


@pytest.mark.gpu
@each_format
@pytest.mark.parametrize("heads", [4, 8])
def test_a_ragged_batch_matches_the_cpu_in_chunks_and_in_a_graph(options, heads):
    counts = [700, 1, 0, 33, 2, 5] * 3
    lengths = [9000, 1, 70, 4097, 64, 333] * 3
    queries, weights, cache, windows = batch = inputs(lengths, counts, heads, "cuda", options)
    windows.lengths[::7] = 0
    indexer = make_indexer("cuda", memory_budget=1 << 23)
    scores = indexer.scores(*batch)
    on_cpu = inputs(lengths, counts, heads, "cpu", options)
    on_cpu[-1].lengths[::7] = 0
    torch.testing.assert_close(
        scores.cpu(), make_indexer("cpu").scores(*on_cpu), rtol=1e-5, atol=0.05
    )
    indexer.select(*batch)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        indices = indexer.select(queries, weights, cache, windows)
    graph.replay()
    assert torch.equal(indices.cpu(), reference_topk(scores, windows.lengths, 64))


@pytest.mark.gpu
@pytest.mark.parametrize("portable", [False, True])
def test_an_mxfp4_score_does_not_depend_on_its_neighbours_scales(portable):
    """Half a page whose scales are all small is widened in fewer steps."""
    queries, weights, cache, windows = batch = inputs([256], [2], 32, "cuda", FORMATS["mxfp4"])
    scales = cache.data[:, 4096:].view(-1, 64, 4)
    scales.copy_(torch.arange(scales.numel()).view(scales.shape) % 129)
    indexer = make_indexer("cuda", portable=portable)
    before = indexer.scores(queries, weights, cache, windows)
    scales[:, ::32] = 129
    others = torch.arange(before.shape[1], device="cuda") % 32 > 0
    assert same_bits(indexer.scores(*batch)[:, others], before[:, others])
    assert before[:, others].count_nonzero() > 400


@pytest.mark.gpu
@each_format
def test_wild_windows_read_nothing_out_of_bounds(options):
    queries, weights, cache, good = inputs([256], [5], 4, "cuda", options)
    table = torch.cat([good.page_table, good.page_table * 0 - 5, good.page_table + 2**30])
    lengths = torch.tensor([256, 256, 256, 256, 2**31 - 1], dtype=torch.int32, device="cuda")
    owners = torch.tensor([1, 2, -7, 2**30, 0], dtype=torch.int32, device="cuda")
    indexer = make_indexer("cuda")
    indices = indexer.select(queries, weights, cache, Windows(table, lengths, owners))
    assert indices[:2].tolist() == [list(range(64))] * 2  # missing pages score zero
    assert (indices[2:4] == -1).all()  # rows that name no sequence are empty
    assert torch.equal(indices[4], indexer.select(queries, weights, cache, good)[4])
