import re
import sys
from types import SimpleNamespace

import pytest
import torch

from dsa_runtime import (
    DSAError,
    Indexer,
    KeyBlocks,
    PagedKeyCache,
    RuntimeConfig,
    TopKRuntime,
    Windows,
)
from dsa_runtime.cache.fp8 import quantise
from dsa_runtime.indexer.planner import Planner
from dsa_runtime.indexer.scorers import registry
from dsa_runtime.indexer.scorers.base import Scorer
from dsa_runtime.indexer.scorers.deep_gemm import import_deep_gemm
from dsa_runtime.indexer.stages.score import ScoringStage
from dsa_runtime.reference import reference_topk
from tests.indexer.cases import filled_cache, make_indexer, normal, queries_and_weights


def ragged(device, heads=32):
    cache = filled_cache([500, 70, 3, 200], device)
    windows = cache.windows({0: 20, 1: 10, 2: 3, 3: 1})
    return (*queries_and_weights(0, 34, heads, device), cache, windows)


@pytest.fixture
def scored(monkeypatch):
    """The scratch of each chunk that is scored."""
    calls, start = [], Planner.start

    def spy(self, request, mode):
        plan, frame = start(self, request, mode)
        layout, scratch = plan.work.scratch, frame.buffers.scratch
        if layout.compacted:
            calls.extend([scratch] * int(layout.chunk_table(scratch)[0].view(torch.int32)[0]))
        elif any(isinstance(stage, ScoringStage) for stage in plan.stages):
            calls.extend([scratch] * -(-len(frame.batch.queries) // layout.chunk_rows))
        return plan, frame

    monkeypatch.setattr(Planner, "start", spy)
    return calls


@pytest.mark.parametrize("rules", [{}, {"tie_break": "large", "keep_first": 4, "keep_last": 9}])
@pytest.mark.parametrize("heads", [16, 64])
def test_indices_are_the_reference_selection_of_the_scores(device, heads, rules):
    indexer, batch = make_indexer(device, **rules), ragged(device, heads)
    table, lengths, owners, _ = batch[3]
    lengths[5], lengths[6] = 0, -1
    scores = indexer.scores(*batch)
    assert torch.equal(indexer.select(*batch).cpu(), reference_topk(scores, lengths, 64, **rules))
    out = torch.full((34, 200), 7, dtype=torch.int32, device=device)[:, ::2]
    assert indexer.select(*batch, k=100, slots=True, out=out) is out
    slots = reference_topk(scores, lengths, 100, page_table=table, table_rows=owners, **rules)
    assert torch.equal(out.cpu(), slots)


@pytest.mark.parametrize("slots", [False, True])
@pytest.mark.parametrize("budget", [7_000, 20_000, 100_000])
def test_chunked_equals_unchunked_within_the_budget(device, scored, budget, slots):
    batch = ragged(device)
    expected = make_indexer(device).select(*batch, slots=slots)
    assert len(scored) == 1
    chunked = make_indexer(device, memory_budget=budget).select(*batch, slots=slots)
    assert torch.equal(chunked, expected)
    assert len(scored) > 3
    assert all(scratch.untyped_storage().nbytes() <= budget for scratch in scored[1:])


def test_scratch_comes_in_few_sizes_as_requests_grow(scored):
    indexer, cache = make_indexer("cpu", memory_budget=200_000), PagedKeyCache(20)
    for rows in range(12, 50):
        windows = cache.append(0, normal(rows, rows, 128))
        indexer.select(*queries_and_weights(0, rows, 16, "cpu"), cache, windows)
    assert {scratch.untyped_storage().nbytes() for scratch in scored} == {200_000}


class Allocations(torch.overrides.TorchFunctionMode):
    def __init__(self):
        self.sizes = set()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and not result._is_view():
            self.sizes.add(result.nbytes)
        return result


def test_the_cpu_never_widens_a_whole_chunk_of_queries():
    indexer, cache = make_indexer("cpu", k=8), filled_cache([20], "cpu", hadamard=True)
    queries, weights = queries_and_weights(0, 300, 64, "cpu")
    windows = Windows(cache.windows({0: 1}).page_table.expand(300, -1), torch.full((300,), 20))
    with Allocations() as made:
        indices = indexer.select(queries, weights, cache, windows)
    assert 2 * queries.nbytes not in made.sizes
    values, scales = quantise(queries, cache.quantisation.queries)
    assert torch.equal(indices, indexer.select(values, weights * scales, cache, windows))


def test_decode_selects_what_prefill_does_after_a_rejected_draft(device):
    indexer, keys = make_indexer(device, k=16), normal(0, 140, 128, device=device)
    queries, weights = queries_and_weights(1, 140, 32, device)
    cache = PagedKeyCache(8, device, hadamard=True)
    prefill = indexer.select(queries, weights, cache, cache.append("prefill", keys))
    cache.append("decode", keys[:120])
    for token in range(120, 140):
        cache.append("decode", normal(token, 3, 128, device=device))
        cache.truncate("decode", token)
        step = slice(token, token + 1)
        windows = cache.append("decode", keys[step])
        assert torch.equal(
            indexer.select(queries[step], weights[step], cache, windows), prefill[step]
        )


def test_windows_no_longer_than_k_need_no_scores(device, scored):
    cache = filled_cache([64], device)
    batch = *queries_and_weights(0, 64, 16, device), cache, cache.windows({0: 64})
    positions = torch.arange(64, dtype=torch.int32)
    expected = torch.where(positions <= positions[:, None], positions, -1)
    assert torch.equal(make_indexer(device).select(*batch).cpu(), expected)
    assert not scored


def test_another_backend_orders_even_a_short_window_by_its_scores(device):
    indexer = Indexer(TopKRuntime(RuntimeConfig(backend="torch", device=device)), 64)
    batch = ragged(device)
    expected = indexer.runtime.select(indexer.scores(*batch), batch[3].lengths, 64)
    assert torch.equal(indexer.select(*batch), expected)


def test_no_rows(device):
    cache = PagedKeyCache(1, device)
    batch = *queries_and_weights(0, 0, 16, device), cache, cache.windows({})
    assert make_indexer(device).select(*batch).shape == (0, 64)
    assert make_indexer(device).scores(*batch).shape == (0, 0)


def test_a_speculative_row_before_the_sequence_starts_is_empty():
    windows = Windows.speculative(torch.zeros(2, 1, dtype=torch.int32), torch.tensor([9, 1]), 3)
    assert windows.lengths.tolist() == [7, 8, 9, 0, 0, 1]
    assert windows.table_rows.tolist() == [0, 0, 0, 1, 1, 1]
    assert Windows.speculative(windows.page_table, torch.tensor([9, 1]), 3, 9).width == 9


def test_rows_keep_their_sequences_in_a_table_with_spare_rows():
    last = Windows(torch.arange(4)[:, None], torch.tensor([5, 6])).take(slice(-1, None))
    assert (last.page_table.tolist(), last.lengths.tolist()) == ([[1]], [6])


@pytest.mark.parametrize(
    ("argument", "spoil", "message"),
    [
        (0, lambda q: q.double(), "float64"),
        (0, lambda q: q[:, :24], "16, 32 or 64 heads, got 24"),
        (0, lambda q: q[..., :64], "[rows, heads, 128], got [34, 32, 64]"),
        (0, lambda q: None, "queries must be a tensor"),
        (1, lambda w: w.int(), "weights must be bfloat16 or float16 or float32, got torch.int32"),
        (1, lambda w: w[:3], "weights must have shape [34, 32], got [3, 32]"),
        (2, lambda c: c.data, "PagedKeyCache.wrap"),
        (3, tuple, "windows must be a Windows"),
        (3, lambda w: w._replace(lengths=w.lengths[1:]), "lengths must have shape [34]"),
        (3, lambda w: w._replace(lengths=w.lengths.float()), "lengths must be int32 or int64"),
        (3, lambda w: w._replace(lengths=w.lengths + 64), "runs past page_table"),
        (3, lambda w: w._replace(max_length=499), "lengths[19] = 500 is over max_length=499"),
        (3, lambda w: w._replace(page_table=w.page_table + 19), "but the cache has 19 pages"),
        (3, lambda w: w._replace(page_table=w.page_table - 1), "page_table[0, 0] = -1"),
        (3, lambda w: w._replace(table_rows=w.table_rows + 1), "table_rows[33] = 4"),
        (3, lambda w: w._replace(table_rows=None), "pass table_rows"),
    ],
)
def test_a_wrong_argument_is_named(argument, spoil, message):
    batch = list(ragged("cpu"))
    batch[argument] = spoil(batch[argument])
    with pytest.raises(DSAError, match=re.escape(message)):
        make_indexer("cpu").select(*batch)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"memory_budget": 1000}, "needs 6272 bytes, but memory_budget is 1000"),
        ({"scorer": "triton"}, "scorer must be 'native' or 'deep_gemm'"),
        ({"scorer": "deep_gemm"}, "needs a GPU"),
        ({"reuse": "FS"}, "reuse must be a LayerReuse"),
        ({"k": 0}, "k must be from 1 to 8192"),
    ],
)
def test_a_wrong_setting_is_named(options, message):
    with pytest.raises(DSAError, match=message):
        make_indexer("cpu", **options).select(*ragged("cpu"))


def test_wrong_rules_are_refused_at_start_up():
    with pytest.raises(DSAError, match="count within k"):
        make_indexer("cpu", keep_last=65)
    with pytest.raises(DSAError, match="tie_break must be"):
        make_indexer("cpu", tie_break="first")


def test_forced_tokens_can_be_set_for_one_call(device):
    batch, indexer = ragged(device), make_indexer(device, keep_first=1)
    expected = make_indexer(device, keep_first=0, keep_last=9).select(*batch)
    assert torch.equal(indexer.select(*batch, keep_first=0, keep_last=9), expected)
    assert not torch.equal(indexer.select(*batch), expected)


def test_a_scorer_is_one_class_and_one_entry(monkeypatch):
    class Newest(Scorer):
        name = "newest"

        def __call__(self, request, scratch):
            return scratch.copy_(torch.arange(scratch.shape[1]))

    monkeypatch.setattr(registry, "SCORERS", [*registry.SCORERS, Newest])
    assert make_indexer("cpu", 2, scorer="newest").select(*ragged("cpu"))[-1].tolist() == [198, 199]


def test_deep_gemm_is_asked_for_what_all_its_releases_have(monkeypatch):
    library = SimpleNamespace(__version__="0.2.5", get_num_sms=0, get_paged_mqa_logits_metadata=0)
    monkeypatch.setitem(sys.modules, "deep_gemm", library)
    with pytest.raises(DSAError, match=r"0\.2\.5 lacks fp8_fp4_paged_mqa_logits.*sgl-deep-gemm"):
        import_deep_gemm()


@pytest.mark.parametrize("spoilt", ["queries", "weights"])
def test_a_repeated_layout_may_come_unaligned(device, spoilt):
    indexer, (queries, weights, cache, windows) = make_indexer(device), ragged(device)
    values, scales = quantise(queries, cache.quantisation.queries)
    given = {"queries": values, "weights": weights * scales}
    expected = indexer.select(**given, cache=cache, windows=windows)
    aligned = given[spoilt]
    given[spoilt] = aligned.new_empty(aligned.numel() + 1)[1:].view_as(aligned).copy_(aligned)
    assert torch.equal(indexer.select(**given, cache=cache, windows=windows), expected)


@pytest.mark.parametrize("blocks", [None, "publish", "within"])
def test_the_budget_that_an_error_asks_for_is_enough(blocks):
    batch, options = ragged("cpu"), {blocks: KeyBlocks.empty(34, 40, 8)} if blocks else {}
    with pytest.raises(DSAError, match="but memory_budget is 1000;") as refusal:
        make_indexer("cpu", memory_budget=1000).select(*batch, **options)
    needed = int(re.search(r"needs (\d+) bytes", str(refusal.value))[1])
    found = make_indexer("cpu", memory_budget=needed).select(*batch, **options)
    assert torch.equal(found, make_indexer("cpu").select(*batch, **options))
