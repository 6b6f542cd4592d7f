"""Keys that stand for several tokens: what a row sees, and how its selection expands."""

import pytest
import torch

from dsa_runtime import (
    DSAError,
    Grouping,
    Indexer,
    LayerReuse,
    PagedKeyCache,
    Recorder,
    Replay,
    RuntimeConfig,
    TopKRuntime,
    Windows,
)
from dsa_runtime.kernels.expansion.launcher import EXPAND_POOLED_KEYS, SELECT_POOLED_KEYS
from dsa_runtime.kernels.topk.plan import SHORT, Form
from dsa_runtime.reference import reference_topk
from tests.indexer.cases import filled_cache, make_indexer, normal, queries_and_weights
from tests.jit.nvrtc import needs_nvrtc
from tests.kernels.sanitizing import kernel_names
from tests.kernels.test_engine_tables import random_cache
from tests.models.configs import random_front_end, tokens
from tests.ranks import run_ranks

K = 7
WITH_TAIL = Grouping(4, "groups and tail")
GROUPINGS = {
    "v4": Grouping(4),
    "glm-flash": WITH_TAIL,
    "no-tail": Grouping(3, "groups"),
    "odd": Grouping(5, "groups and tail"),
    "hy4-flash": Grouping(4, "groups and tail", sees_own_group=False),
    "one": Grouping(1, "groups and tail", sees_own_group=False),
}
each_grouping = pytest.mark.parametrize("grouping", GROUPINGS.values(), ids=GROUPINGS)


def batch_of(grouping, device, keys=150):
    """Two sequences, with padding rows, short rows and the last tokens of each."""
    cache, size = filled_cache([keys, 70], device), grouping.tokens_per_key
    lengths = [-3, *range(10), *range(keys * size - 5, keys * size + size), 70 * size, 41]
    owners = [0] * (len(lengths) - 2) + [1, 1]
    table = cache.windows({0: 1, 1: 1}).page_table
    windows = Windows(table, *(torch.tensor(x, device=device).int() for x in (lengths, owners)))
    return *queries_and_weights(0, len(lengths), 16, device), cache, windows


def expected_rows(grouping, batch, k=K):
    """From an indexer that knows only keys, with the rest in plain Python."""
    *inputs, windows = batch
    size, own, rows = grouping.tokens_per_key, grouping.sees_own_group, []
    lengths = windows.lengths.tolist()
    seen = [max(length - (not own), 0) // size for length in lengths]
    in_keys = windows._replace(lengths=torch.tensor(seen).to(windows.lengths))
    scores = make_indexer(windows.lengths.device.type).scores(*inputs, in_keys)
    entries = reference_topk(scores, in_keys.lengths, k)
    if grouping.expansion.value == "none":
        return entries.tolist()
    has_tail = grouping.expansion.value == "groups and tail"
    for row, length, count in zip(entries.tolist(), lengths, seen, strict=True):
        listed = [group * size + i for group in row if group >= 0 for i in range(size)]
        listed += range(count * size, length) if has_tail else []
        rows.append(listed + [-1] * (k * size + has_tail * (size - own) - len(listed)))
    return rows


def through(table, page_size, windows, rows):
    pages = table[windows.owners()].tolist()
    return [
        [-1 if p < 0 else own[p // page_size] * page_size + p % page_size for p in row]
        for own, row in zip(pages, rows, strict=True)
    ]


def attention_table(device, pages=200):
    order = torch.randperm(2 * pages, generator=torch.Generator().manual_seed(0))
    return order.view(2, pages).to(device)


@each_grouping
@pytest.mark.parametrize("k", [K, 300])
def test_positions_and_slots_follow_the_models_rule(device, grouping, k):
    batch = batch_of(grouping, device, 150 if k == K else 400)
    indexer, expected = (
        make_indexer(device, k, grouping=grouping),
        expected_rows(grouping, batch, k),
    )
    assert indexer.select(*batch).tolist() == expected
    out = torch.empty(len(expected), 2 * len(expected[0]), dtype=torch.int32, device=device)[:, ::2]
    for page_size in (12, 16):
        mapping = {"slot_table": (table := attention_table(device)), "slot_page_size": page_size}
        assert indexer.select(*batch, slots=True, out=out, **mapping) is out
        assert out.tolist() == through(table, page_size, batch[-1], expected)


def test_entries_map_through_the_windows_own_table(device):
    batch = batch_of(grouping := Grouping(4), device)
    expected = through(batch[-1].page_table, 64, batch[-1], expected_rows(grouping, batch))
    indexer = make_indexer(device, K, grouping=grouping)
    assert indexer.select(*batch, slots=True).tolist() == expected


@pytest.mark.parametrize("kind", ["deepseek_v4", "glm5_next"])
def test_draft_rows_and_a_rejected_draft_select_as_one_prefill(device, kind):
    front = random_front_end(kind).to(device)
    queries, keys, weights = front(*tokens(kind, 60, device=device))
    cache, indexer = front.new_cache(2), front.new_indexer(make_indexer(device).runtime)
    expected = indexer.select(queries, weights, cache, cache.append("prefill", keys))
    cache.append("draft", torch.cat([keys[:50], keys[:7]]))
    cache.truncate("draft", 50)
    table = cache.append("draft", keys[50:]).page_table
    drafts = Windows.speculative(table, torch.tensor([60], device=device), 10)
    assert torch.equal(indexer.select(queries[50:], weights[50:], cache, drafts), expected[50:])


def test_entries_are_what_is_reused_recorded_and_replayed(device):
    batch = batch_of(WITH_TAIL, device)
    indexer = make_indexer(device, K, grouping=WITH_TAIL, reuse=LayerReuse(pattern="FS"))
    expected, unscored = expected_rows(WITH_TAIL, batch), (None, None, None, batch[-1])
    with indexer.recording(Recorder(tokens=99, layers=2, k=K, device=device)) as recorder:
        with pytest.raises(DSAError, match="pass the attention's page table"):
            indexer.select(*batch, layer=0, slots=True)
        assert indexer.select(*batch, layer=0).tolist() == expected
        assert indexer.select(*unscored, layer=1).tolist() == expected
    recording = recorder.take()
    assert recording.indices[:, 1].tolist() == expected_rows(Grouping(4), batch)
    with indexer.replaying(Replay(recording, device)):
        with pytest.raises(DSAError, match="out must have shape"):
            indexer.select(*unscored, layer=0, out=recording.indices[:, 0].to(device))
        assert indexer.select(*unscored, layer=0).tolist() == expected
    with indexer.replaying(Replay(recording, device, overlap=True)) as replay:
        assert indexer.select(*batch, layer=0).tolist() == expected
    assert replay.report.overlap == 1


def _in_a_group(rank, expected):
    queries, weights, cache, windows = batch = batch_of(WITH_TAIL, "cpu")
    table = attention_table("cpu") + rank
    with TopKRuntime(RuntimeConfig(tp=2, device="cpu", timeout=20)) as job:
        for sync in ("broadcast", "sharded", "replicated"):
            with TopKRuntime(RuntimeConfig(sync=sync, device="cpu"), job.group) as runtime:
                indexer = Indexer(runtime, K, grouping=WITH_TAIL)
                own = batch if runtime.needs_scores else (None, None, None, windows)
                if rank:  # a mistake that concerns one rank leaves the other its answer
                    with pytest.raises(DSAError, match="slot_table is given"):
                        indexer.select(*own, slot_table=table)
                else:
                    assert indexer.select(*own).tolist() == expected
                slots = indexer.select(*own, slots=True, slot_table=table)
                assert slots.tolist() == through(table, 64, windows, expected)
        # Each rank stores every other key of the first sequence.
        mine, cache = torch.arange(rank, 150, 2), PagedKeyCache(2)
        pages = cache.append(0, normal(100, 150, 128)[mine]).page_table
        lengths = windows.lengths[:-2]
        held = Windows(pages, (mine < lengths[:, None] // 4).sum(1), windows.table_rows[:-2])
        indexer = Indexer(job, K, grouping=WITH_TAIL)
        whole = indexer.select_context_parallel(queries[:-2], weights[:-2], cache, held, lengths, 1)
    return whole.tolist() == expected[:-2]


def test_every_sync_mode_and_context_parallelism_expand_alike():
    expected = expected_rows(WITH_TAIL, batch_of(WITH_TAIL, "cpu"))
    assert run_ranks(2, _in_a_group, expected) == [True, True]


def test_mistakes_are_named():
    batch, indexer = batch_of(WITH_TAIL, "cpu"), make_indexer("cpu", K, grouping=WITH_TAIL)
    front = random_front_end("glm5_next")
    queries, keys, weights = front(*tokens("glm5_next", 9))
    pooling = front.new_cache(1)
    pooled = queries, weights, pooling, pooling.append(0, keys)
    short = attention_table("cpu", 2)
    for call, message in [
        (lambda: Grouping(0), "tokens_per_key must be from 1 to 64"),
        (lambda: Grouping(4, "tail"), "expansion must be 'none' or 'groups' or 'groups and tail'"),
        (lambda: make_indexer("cpu", grouping=4), "grouping must be a Grouping"),
        (lambda: make_indexer("cpu").select(*pooled), "the cache pools 3 tokens into a key"),
        (lambda: indexer.scores(*pooled), "grouping has tokens_per_key=4"),
        (lambda: indexer.select(*batch[:3], batch[3]._replace(lengths=[5])), "lengths must be a"),
        (lambda: indexer.select(*batch, slots=True, slot_table=short[0]), "slot_table and"),
        (lambda: indexer.select(*batch, slots=True, slot_table=short), "page_table"),
    ]:
        with pytest.raises(DSAError, match=message):
            call()


@needs_nvrtc
def test_the_kernels_compile(tmp_path):
    selecting = SHORT.defines(Form(torch.float32, any_arguments=False), hopper=False)
    for source, defines in [(EXPAND_POOLED_KEYS, {}), (SELECT_POOLED_KEYS, selecting)]:
        cubin = source.compile("sm_80", defines | {"DSA_HOPPER": False}, tmp_path)
        assert cubin.startswith(b"\x7fELF")


def expanding_batch(keys, rows, dtype=torch.int32):
    """Two long rows and an empty one among short ones, which each have a row of both tables."""
    lengths = [4 * keys + 3, 4 * keys - 6, 0, *range(2040, 2040 + 37 * rows, 37)][:rows]
    pages = -(-keys // 64)
    table = torch.randint(64, (rows, pages), device="cuda", dtype=dtype)
    windows = Windows(table, torch.tensor(lengths, device="cuda", dtype=dtype))
    slots = torch.randint(10**6, (rows, 4 * pages + 1), device="cuda", dtype=dtype)
    return (*queries_and_weights(0, rows, 32, "cuda"), random_cache(64), windows), slots


def check_fused(keys, rows, dtype=torch.int32, **options):
    batch, table = expanding_batch(keys, rows, dtype)
    indexer = make_indexer("cuda", 512, grouping=WITH_TAIL, **options)
    selected = make_indexer("cuda", 512, grouping=Grouping(4), **options).select(*batch).cpu()
    expected = WITH_TAIL.expand(selected, batch[-1].lengths.cpu()).tolist()
    for _ in range(2):  # the second call repeats prepared launches
        assert indexer.select(*batch).tolist() == expected
        slots = indexer.select(*batch, slots=True, slot_table=table)
        assert slots.tolist() == through(table, 64, batch[-1], expected)


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1, 3, 8, 40, 140, 300])
@pytest.mark.parametrize("keys", [8000, 15000, 100_000, 400_000])
def test_every_launch_expands_as_it_selects(keys, rows):
    check_fused(keys, rows)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "options",
    [
        {"dtype": torch.int64},
        {"keep_first": 3, "keep_last": 5, "tie_break": "large"},
        {"portable": True},
        {"memory_budget": 1_000_000},
    ],
    ids=str,
)
def test_expansion_with_other_arguments(options):
    check_fused(100_000, 8, **options)


@pytest.mark.gpu
def test_expansion_and_mapping_take_no_launch_of_their_own():
    batch, table = expanding_batch(30_000, 4)
    indexer = make_indexer("cuda", 512, grouping=WITH_TAIL)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        indexer.select(*batch, slots=True, slot_table=table)
        torch.cuda.synchronize()
    launched = {event.name for event in profile.events()}
    assert launched & set(kernel_names()) == {
        "quantise_queries",
        "score_pages",
        "select_pooled_keys",
    }


@pytest.mark.gpu
def test_a_graph_follows_the_lengths():
    batch = batch_of(WITH_TAIL, "cuda", 5000)
    indexer = make_indexer("cuda", 512, grouping=WITH_TAIL)
    indexer.select(*batch)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        indices = indexer.select(*batch)
    for shorter in (0, 3, 7001):
        batch[-1].lengths.sub_(shorter)
        graph.replay()
        assert indices.tolist() == expected_rows(WITH_TAIL, batch, 512)
