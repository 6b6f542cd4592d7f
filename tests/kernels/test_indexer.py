"""Tests of the indexer that only its CUDA kernels could fail."""

import importlib.util
import random

import pytest
import torch

from dsa_runtime import DSAError, PagedKeyCache, Recorder, Windows
from dsa_runtime.cache.fp8 import FP8_KEYS, FP8_KEYS_WITH_BYTE_SCALES
from dsa_runtime.kernels.chunks import launcher as chunks
from dsa_runtime.kernels.quantise import launcher as quantise
from dsa_runtime.kernels.scoring import launcher as scoring
from dsa_runtime.kernels.scoring.plan import choose_variant
from dsa_runtime.reference import reference_topk
from tests.indexer.cases import FP8, filled_cache, make_indexer, normal, queries_and_weights
from tests.jit.nvrtc import needs_nvrtc


def needs(module):
    return pytest.mark.skipif(importlib.util.find_spec(module) is None, reason=f"needs {module}")


@needs_nvrtc
@pytest.mark.parametrize("arch", ["sm_80", "sm_90", "sm_100"])
def test_the_kernels_compile(arch, tmp_path):
    builds = [(scoring.PORTABLE_SCORER, arch, scoring.portable_defines(FP8_KEYS, 32))]
    one_row = scoring.portable_defines(FP8_KEYS_WITH_BYTE_SCALES, 64, True)
    builds.append((scoring.PORTABLE_SCORER, arch, one_row))
    kernels = quantise.STORE_KEYS, quantise.QUANTISE_QUERIES, quantise.STORE_KEYS
    for kernel, dtype in zip(kernels, (torch.bfloat16, torch.float16, torch.float32), strict=True):
        builds.append((kernel, arch, quantise.defines(FP8_KEYS, dtype)))
    if arch == "sm_90":
        variants = {choose_variant(FP8_KEYS, h, n) for h in (16, 32, 64) for n in range(10)}
        variants.add(sharing := choose_variant(FP8_KEYS, 32, 1, may_share=True))
        builds.append((scoring.HOPPER_SCORER, "sm_90a", sharing.defines(compacted=True)))
        builds.append((chunks.PLAN_CHUNKS, arch, scoring.portable_defines(FP8_KEYS, 0)))
        prefill = choose_variant(FP8_KEYS_WITH_BYTE_SCALES, 64, 0)
        builds.append((chunks.LATER_CHUNKS, "sm_90a", chunks.later_defines(prefill)))
        assert all(variant.shared_bytes < 226 * 1024 for variant in variants)
        builds += [(scoring.HOPPER_SCORER, "sm_90a", variant.defines()) for variant in variants]
    for source, target, defines in builds:
        defines = {**defines, "DSA_HOPPER": arch != "sm_80"}
        assert source.compile(target, defines, tmp_path).startswith(b"\x7fELF")


@pytest.mark.gpu
@pytest.mark.parametrize("heads", [16, 32, 64])
def test_random_ragged_batches_match_the_portable_kernel(heads):
    chance, ours, portable = (
        random.Random(heads),
        make_indexer("cuda"),
        make_indexer("cuda", 64, True),
    )
    lengths = [chance.choice([70, 700, 7000]) + chance.randrange(64) for _ in range(40)]
    cache = filled_cache(lengths, "cuda")
    for most in (1, 2, 5, 60, 7000):
        counts = {
            i: chance.randint(0, min(most, n)) for i, n in enumerate(lengths[: 4 + 99 // most])
        }
        windows = cache.windows(counts)
        windows.lengths[:: chance.randint(3, 9)] = 0
        batch = *queries_and_weights(most, len(windows.lengths), heads, "cuda"), cache, windows
        torch.full((1 << 27,), torch.nan, device="cuda")  # what the scratch will start as
        scores = ours.scores(*batch)
        torch.testing.assert_close(scores, portable.scores(*batch), rtol=0, atol=0.02)
        rows = slice(0, None, 1 + len(scores) // 50)
        expected = reference_topk(scores[rows], windows.lengths[rows], 64)
        assert torch.equal(ours.select(*batch)[rows].cpu(), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("heads", [16, 32, 64])
def test_scores_repeat_under_full_load(heads):
    """A stage of the ring that is released too early corrupts only a few scores in a million."""
    indexer, cache = make_indexer("cuda"), filled_cache([32_768], "cuda")
    batch = *queries_and_weights(0, 4096, heads, "cuda", FP8), cache, cache.windows({0: 4096})
    first = indexer.scores(*batch)
    assert all(torch.equal(indexer.scores(*batch), first) for _ in range(30))


@pytest.mark.gpu
@pytest.mark.parametrize("rows_each", [1, 2, 3])
def test_a_decode_step_replays_as_one_graph_while_lengths_change(rows_each):
    indexer, rows = make_indexer("cuda", 2048), 3 * rows_each
    cache = filled_cache([50_000] * 3, "cuda", hadamard=True)
    table = cache.windows(dict.fromkeys(range(3), 1)).page_table
    ends = torch.full((3,), 50_000, dtype=torch.int32, device="cuda")
    keys, (queries, weights) = normal(0, rows, 128).cuda(), queries_and_weights(0, rows, 64, "cuda")
    recorder = Recorder(4 * rows, 1, 2048, "cuda")

    def step():
        windows = Windows.speculative(table, ends, rows_each)
        last = windows.lengths - 1
        cache.store(
            keys, torch.where(last < 0, -1, table[windows.table_rows, last // 64] * 64 + last % 64)
        )
        with indexer.recording(recorder):
            return windows, indexer.select(queries, weights, cache, windows, layer=0, slots=True)

    step()
    recorder.clear()
    graph, expected = torch.cuda.CUDAGraph(), []
    with torch.cuda.graph(graph):
        windows, slots = step()
    for seed, lengths in enumerate([[50_000, 9, 3000], [5, 0, 2048], [2049, 50_000, 40_001]]):
        ends.copy_(torch.tensor(lengths))
        keys.copy_(normal(seed, rows, 128) * 3)
        queries.copy_(normal(seed + 9, rows, 64, 128))
        graph.replay()
        scores = indexer.scores(queries, weights, cache, windows)
        mapping = {"page_table": table, "table_rows": windows.table_rows}
        assert torch.equal(slots.cpu(), reference_topk(scores, windows.lengths, 2048, **mapping))
        expected.append(reference_topk(scores, windows.lengths, 2048))
    assert torch.equal(recorder.take().indices[:, 0], torch.cat(expected))


@pytest.mark.gpu
def test_selecting_and_recording_never_wait_for_the_device():
    indexer, cache = make_indexer("cuda"), filled_cache([500], "cuda")
    keys, batch = normal(0, 5, 128, device="cuda"), queries_and_weights(0, 5, 32, "cuda")
    with indexer.recording(Recorder(10, 1, 64, "cuda")) as recorder:
        indexer.select(*batch, cache, cache.append(0, keys), layer=0)
        torch.cuda.synchronize()
        torch.cuda._sleep(1 << 29)
        indexer.select(*batch, cache, cache.append(0, keys), layer=0)
        assert not torch.cuda.current_stream().query()
    assert recorder.take().indices.shape == (10, 1, 64)


@pytest.mark.gpu
@pytest.mark.parametrize("portable", [False, True])
def test_wild_windows_read_and_write_nothing_out_of_bounds(portable):
    indexer, cache = make_indexer("cuda", 64, portable), filled_cache([256], "cuda")
    good = cache.windows({0: 1})
    table = torch.cat([good.page_table, good.page_table * 0 - 5, good.page_table + 2**30])
    lengths = torch.tensor([2**31 - 1, 256, 256, 256, 256], dtype=torch.int32, device="cuda")
    table_rows = torch.tensor([0, 1, 2, -7, 2**30], dtype=torch.int32, device="cuda")
    queries, weights = queries_and_weights(0, 5, 32, "cuda")
    before = cache.data.clone()
    cache.store(queries[:2, 0], torch.tensor([cache.pages * 64, 2**40], device="cuda"))
    indices = indexer.select(queries, weights, cache, Windows(table, lengths, table_rows))
    assert torch.equal(indices[:1], indexer.select(queries[:1], weights[:1], cache, good))
    assert indices[1:3].tolist() == [list(range(64))] * 2  # missing pages score zero
    assert (indices[3:] == -1).all()  # rows that name no sequence are empty
    assert torch.equal(cache.data, before)


@pytest.mark.gpu
def test_memory_stays_flat_as_prefills_grow():
    budget = 64 << 20
    indexer, cache = make_indexer("cuda", 2048, memory_budget=budget), PagedKeyCache(2048, "cuda")
    keys, batch = normal(0, 2048, 128, device="cuda"), queries_and_weights(0, 2048, 32, "cuda")
    out = indexer.select(*batch, cache, cache.append(0, keys))
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    for _ in range(63):
        indexer.select(*batch, cache, cache.append(0, keys), out=out)
    assert torch.cuda.memory_reserved() - before <= budget + (4 << 20)  # and a small-block pool


@pytest.mark.gpu
def test_an_append_is_refused_inside_a_capture():
    cache, keys = PagedKeyCache(1, "cuda"), normal(0, 1, 128, device="cuda")
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        doubled = keys * 2
        with pytest.raises(DSAError, match="reserve"):
            cache.append(0, doubled)
    assert not cache.sequences


@pytest.mark.gpu
@needs("deep_gemm")
@pytest.mark.parametrize("heads", [32, 64])
def test_scores_match_deep_gemm_on_the_same_bytes(heads):
    cache = filled_cache([5000, 70, 1300], "cuda")
    windows = cache.windows({0: 1100, 1: 1, 2: 3})
    windows.lengths[7] = 0
    batch = *queries_and_weights(0, 1104, heads, "cuda", FP8), cache, windows
    theirs = make_indexer("cuda", scorer="deep_gemm")
    scores = theirs.scores(*batch)
    torch.testing.assert_close(make_indexer("cuda").scores(*batch), scores, rtol=0, atol=1e-5)
    assert torch.equal(theirs.select(*batch).cpu(), reference_topk(scores, windows.lengths, 64))
