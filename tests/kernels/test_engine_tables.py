"""The indexer on page tables as engines keep them: wide, and with pages that sequences share."""

import random

import pytest
import torch

from dsa_runtime import PagedKeyCache, Windows, select_topk
from tests.indexer.cases import FP8, make_indexer, queries_and_weights, same_bits

pytestmark = pytest.mark.gpu
PAGES, TABLE_PAGES = 4096, 600


def random_cache(pages=PAGES):
    cache = PagedKeyCache(pages, "cuda")
    torch.manual_seed(0)
    cache.store(torch.randn(64 * pages, 128, device="cuda"), torch.arange(64 * pages).cuda())
    return cache


def shared_prefix_table(chance, sequences, prefix_groups, prefixes_only=True):
    """Each sequence copies the first pages of an earlier sequence in its prefix group."""
    table = torch.randint(PAGES, (sequences, TABLE_PAGES), dtype=torch.int32)
    for own in range(prefix_groups, sequences):
        source = chance.randrange(own % prefix_groups, own, prefix_groups)
        common = chance.choice([TABLE_PAGES, 590, chance.randint(300, TABLE_PAGES), 140])
        table[own, :common] = table[source, :common]
        if not prefixes_only:
            table[own, chance.randrange(common)] = chance.randrange(PAGES)
    return table[torch.randperm(sequences)]


def scores_one_by_one(indexer, queries, weights, cache, windows):
    rows = (slice(row, row + 1) for row in range(len(queries)))
    return torch.cat([indexer.scores(queries[r], weights[r], cache, windows.take(r)) for r in rows])


@pytest.mark.parametrize("heads", [16, 32, 64])
@pytest.mark.parametrize(("sequences", "rows_each"), [(64, 1), (37, 2), (21, 3), (500, 1)])
def test_one_graph_stays_right_as_sharing_comes_and_goes(heads, sequences, rows_each):
    chance, indexer, cache = random.Random(sequences), make_indexer("cuda", 512), random_cache()
    table = torch.zeros(sequences, TABLE_PAGES, dtype=torch.int32, device="cuda")
    windows = Windows.speculative(table, table[:, 0], rows_each)
    batch = *queries_and_weights(0, sequences * rows_each, heads, "cuda", FP8), cache, windows
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        scores, indices = indexer.scores(*batch), indexer.select(*batch)
    for prefix_groups, prefixes_only in ((1, True), (sequences, True), (5, True), (2, False)):
        table.copy_(shared_prefix_table(chance, sequences, prefix_groups, prefixes_only))
        ends = [chance.choice([38_400, 38_001, chance.randrange(38_400)]) for _ in range(sequences)]
        windows.lengths.copy_(Windows.speculative(table, torch.tensor(ends), rows_each).lengths)
        graph.replay()
        expected = scores_one_by_one(indexer, *batch)
        assert same_bits(scores, expected), (prefix_groups, prefixes_only)
        assert torch.equal(indices, select_topk(expected, windows.lengths, 512))


@pytest.mark.parametrize("portable", [False, True])
@pytest.mark.parametrize("rows_each", [1, 2, 3, 4, 5, 6, 11, 40])
def test_scores_do_not_depend_on_the_rows_beside_them(portable, rows_each):
    indexer, cache = make_indexer("cuda", 64, portable), random_cache()
    table = torch.randint(PAGES, (9, TABLE_PAGES), dtype=torch.int32, device="cuda")
    ends = torch.randint(38_400, (6,), device="cuda")
    for heads, rows in ((16, 6), (32, 9), (64, 6)):  # spare table rows hide how rows are grouped
        windows = Windows.speculative(table[:rows], ends, rows_each)
        batch = *queries_and_weights(0, 6 * rows_each, heads, "cuda", FP8), cache, windows
        assert same_bits(indexer.scores(*batch), scores_one_by_one(indexer, *batch))


@pytest.mark.parametrize("portable", [False, True])
@pytest.mark.parametrize("dtype", [FP8, torch.bfloat16])
@pytest.mark.parametrize(
    ("sequences", "rows_each"), [(3, 1), (90, 1), (70, 4), (40, 6), (2, 700), (2, 2048)]
)
def test_chunks_follow_the_lengths_in_one_graph(portable, dtype, sequences, rows_each):
    rows, cache = sequences * rows_each, random_cache()
    budget = 4 * 64 * TABLE_PAGES * (1 + rows // 11) + 5000 * rows
    indexer = make_indexer("cuda", 512, portable, memory_budget=budget, keep_last=3 * portable)
    table = torch.randint(PAGES, (sequences, TABLE_PAGES), dtype=torch.int32, device="cuda")
    windows = Windows.speculative(table, table[:, 0] * 0, rows_each)
    batch = *queries_and_weights(0, rows, 32, "cuda", dtype), cache, windows
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        slots = indexer.select(*batch, slots=True)
    for longest in (900, 38_400, 0, 9000, 20_000, 2**31 - 1):
        ends = torch.randint(longest // 2, longest + 1, (sequences,))
        windows.lengths.copy_(Windows.speculative(table, ends, rows_each).lengths)
        slots.fill_(-7)
        graph.replay()
        options = {"keep_last": 3 * portable, **windows.mapping._asdict()}
        expected = select_topk(indexer.scores(*batch), windows.lengths, 512, **options)
        assert torch.equal(slots, expected), longest


@pytest.mark.parametrize("budget", [2_000_000, 512_000_000], ids=["compacted", "whole"])
@pytest.mark.parametrize("wide", ["page_table", "lengths", "table_rows"])
def test_any_int64_window_tensor_selects_as_int32_does(wide, budget):
    indexer, cache = make_indexer("cuda", 512, memory_budget=budget), random_cache()
    table = torch.randint(PAGES, (9, TABLE_PAGES), dtype=torch.int32, device="cuda")
    windows = Windows.speculative(table, torch.randint(38_400, (9,)).int().cuda(), 6)
    batch = *queries_and_weights(0, 54, 32, "cuda", FP8), cache
    widened = windows._replace(**{wide: getattr(windows, wide).long()})
    assert torch.equal(indexer.select(*batch, widened), indexer.select(*batch, windows))


def test_a_repeated_call_follows_its_arguments():
    """Layers differ only in addresses, so later layers reuse the first one's launches."""
    indexer, table = make_indexer("cuda", 64), torch.arange(40, device="cuda").int().view(2, 20)
    for layer, options in enumerate([{}, {}, {"keep_first": 5}, {"slots": True}, {"k": 9}, {}]):
        cache = PagedKeyCache(40 + layer % 2, "cuda", hadamard=layer == 5)
        cache.store(torch.randn(2560, 128, device="cuda"), torch.arange(2560, device="cuda"))
        windows = Windows(table.flip(1), torch.randint(1280, (2,), device="cuda").int())
        batch = *queries_and_weights(layer, 2, 16, "cuda"), cache, windows
        same = {"k": 64, **options, **(windows.mapping._asdict() if "slots" in options else {})}
        same.pop("slots", None)
        expected = select_topk(indexer.scores(*batch), windows.lengths, **same)
        assert torch.equal(indexer.select(*batch, **options), expected), layer
