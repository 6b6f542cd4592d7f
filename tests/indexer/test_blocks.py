"""Selection in two levels: a layer publishes its best blocks, and later ones stay within them."""

import pytest
import torch

from dsa_runtime import (
    DSAError,
    Grouping,
    Indexer,
    KeyBlocks,
    PagedKeyCache,
    RuntimeConfig,
    TopKRuntime,
)
from dsa_runtime.kernels.blocks.launcher import BLOCK_MAXIMA, COLLECT_KEYS
from dsa_runtime.reference import reference_topk
from tests.cache.formats import FORMATS
from tests.indexer.cases import make_indexer
from tests.indexer.test_formats import inputs
from tests.indexer.tied_batches import TiedBatch
from tests.jit.nvrtc import needs_nvrtc
from tests.ranks import run_ranks

K = 12


def best_blocks(scores, lengths, count, size, tie_break="small"):
    padded = torch.nn.functional.pad(scores, (0, -scores.shape[1] % size), value=-torch.inf)
    maxima, blocks = padded.unflatten(1, (-1, size)).amax(2), (lengths + size - 1) // size
    return reference_topk(maxima, blocks, count, tie_break=tie_break, keep_last=1)


def best_within(scores, lengths, within, k, tie_break="small"):
    rows, size = [], within.size
    for own, length, blocks in zip(
        scores.cpu(), lengths.tolist(), within.blocks.cpu(), strict=True
    ):
        keys = (blocks[blocks >= 0, None] * size + torch.arange(size)).flatten()
        keys = keys[keys < length].flip(0) if tie_break == "large" else keys[keys < length]
        best = keys[own[keys].argsort(descending=True, stable=True)[:k]].sort().values
        rows.append(best.tolist() + [-1] * (k - len(best)))
    return rows


def check_two_layers(indexer, batch, count, size, tie_break="small"):
    """The second layer has other queries on the same keys, as in V4.1."""
    queries, weights, cache, windows = batch
    k, lengths = indexer.k, indexer.grouping.key_windows(windows).lengths
    blocks = KeyBlocks.empty(len(queries), count, size, cache.device)
    first, scores = indexer.select(*batch, publish=blocks), indexer.scores(*batch)
    assert torch.equal(first.cpu(), reference_topk(scores, lengths, k, tie_break=tie_break))
    assert torch.equal(blocks.blocks.cpu(), best_blocks(scores, lengths, count, size, tie_break))
    later = queries.roll(1, 2), weights, cache, windows
    inside = indexer.select(*later, within=blocks)
    assert inside.tolist() == best_within(indexer.scores(*later), lengths, blocks, k, tie_break)
    return inside, indexer.select(*later)


@pytest.mark.parametrize("name", ["fp8", "mxfp4", "bf16-256"])
@pytest.mark.parametrize(
    ("lengths", "counts", "count", "size"),
    [
        ([1500, 3, 129, 700], [2, 3, 1, 1], 9, 8),  # the blocks' keys are copied together
        ([301], [40], 5, 8),  # many rows share few keys, so all of those are scored
        ([900, 64], [1, 1], 3, 64),
        ([500], [2], 30, 1),
    ],
)
def test_both_levels_match_plain_torch(device, name, lengths, counts, count, size):
    batch = inputs(lengths, counts, 32, device, FORMATS[name])
    batch[-1].lengths[1] = 0
    inside, anywhere = check_two_layers(make_indexer(device, K), batch, count, size)
    assert not torch.equal(inside, anywhere)


@pytest.mark.parametrize("tie_break", ["small", "large"])
@pytest.mark.parametrize("rows", [2, 30])
def test_ties_and_a_small_budget_change_nothing(device, tie_break, rows):
    queries, weights, cache, windows = inputs([400], [rows], 32, device, FORMATS["mxfp4"])
    weights[::2] = 0
    indexer = make_indexer(device, K, tie_break=tie_break, memory_budget=40_000)
    check_two_layers(indexer, (queries, weights, cache, windows), 7, 8, tie_break)


def test_blocks_count_pooled_keys_and_slots_are_the_caches(device):
    queries, weights, cache, windows = inputs([600, 90], [3, 2], 32, device, FORMATS["mxfp4"])
    windows = windows._replace(lengths=2 * windows.lengths + 1, max_length=None)
    indexer, batch = (
        make_indexer(device, K, grouping=Grouping(2)),
        (queries, weights, cache, windows),
    )
    check_two_layers(indexer, batch, 4, 8)
    blocks = KeyBlocks.empty(5, 4, 8, device)
    indexer.select(*batch, publish=blocks)
    positions = indexer.select(*batch, within=blocks)
    slots = windows.page_table[windows.table_rows[:, None], positions // 64] * 64 + positions % 64
    assert torch.equal(indexer.select(*batch, within=blocks, slots=True), slots)


def _in_a_group(rank):
    batch, alone = inputs([700, 100], [3, 2], 32, "cpu", FORMATS["mxfp4"]), []
    with TopKRuntime(RuntimeConfig(tp=2, device="cpu", timeout=20)) as job:
        for sync in ("replicated", "broadcast", "sharded"):
            with TopKRuntime(RuntimeConfig(sync=sync, device="cpu"), job.group) as runtime:
                indexer, blocks = Indexer(runtime, K), KeyBlocks.empty(5, 6, 8)
                inside, _ = check_two_layers(indexer, batch, 6, 8)
                own = batch if runtime.needs_scores else [None] * 4
                indexer.select(*own, rows=5, publish=blocks)
                alone.append((inside.tolist(), blocks.blocks.tolist()))
    return alone


def test_every_sync_mode_leaves_the_blocks_on_every_rank():
    first, second = run_ranks(2, _in_a_group)
    assert first == second == [first[0]] * 3


def test_mistakes_are_named():
    batch, indexer = inputs([900], [2], 4, "cpu", {}), make_indexer("cpu", K)
    blocks, tight = KeyBlocks.empty(2, 3, 8), make_indexer("cpu", K, memory_budget=5000)
    unordered = KeyBlocks(torch.tensor([[0, 1, 2], [4, 2, -1]], dtype=torch.int32), 8)
    for call, message in [
        (lambda: KeyBlocks.empty(2, 3, 6), "size must be a power of two"),
        (lambda: indexer.select(*batch, publish=blocks, within=blocks), "not both"),
        (lambda: indexer.select(*batch, within=blocks.blocks), "within must be a KeyBlocks"),
        (lambda: indexer.select(*batch, publish=KeyBlocks.empty(3, 3, 8)), r"shape \[2, count\]"),
        (lambda: indexer.select(*batch, within=unordered), r"blocks\[1, 1\] is 2; .* must ascend"),
        (lambda: tight.select(*batch, within=blocks), "memory_budget is 5000"),
    ]:
        with pytest.raises(DSAError, match=message):
            call()
    assert (indexer.select(*batch, within=blocks) == -1).all()  # nothing has been published


@needs_nvrtc
@pytest.mark.parametrize("source", [BLOCK_MAXIMA, COLLECT_KEYS], ids=["maxima", "collect"])
def test_the_kernels_compile(source, tmp_path):
    layout = PagedKeyCache(1, key_format="mxfp4").key_format
    defines = {**layout.defines(), "DSA_BLOCK_KEYS": 8, "DSA_HOPPER": False}
    assert source.compile("sm_80", defines, tmp_path).startswith(b"\x7fELF")


@pytest.mark.gpu
@pytest.mark.parametrize("counts", [[1, 2, 1], [40, 1, 30]])
def test_v41s_sizes_in_a_graph(counts):
    batch = inputs([100_000, 700, 40_001], counts, 32, "cuda", FORMATS["mxfp4"])
    indexer, blocks = make_indexer("cuda", 512), KeyBlocks.empty(sum(counts), 2048, 8, "cuda")
    check_two_layers(indexer, batch, 2048, 8)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        indexer.select(*batch, publish=blocks)
        inside = indexer.select(batch[0].roll(1, 2), *batch[1:], within=blocks)
    batch[-1].lengths.sub_(333)
    graph.replay()
    assert torch.equal(inside, check_two_layers(indexer, batch, 2048, 8)[0])


def test_blocks_ascend_under_a_backend_whose_rows_do_not(device):
    own, found = TiedBatch(0, [(100, 2)], device, distinct=3000).on_rank(0), []
    for backend in ("native", "torch"):
        indexer = Indexer(TopKRuntime(RuntimeConfig(device=device, backend=backend)), 32)
        indexer.select(*own, publish=(blocks := KeyBlocks.empty(2, 8, 8, device)))
        found.append(torch.cat([blocks.blocks, indexer.select(*own, within=blocks).sort()[0]], 1))
    assert torch.equal(*found)
