"""Ranks that divide a call, but were not given the same call, get empty rows and an error."""

from functools import partial

import pytest
import torch

from bench.collectives.lone_rank import deliver, lone_ranks
from dsa_runtime import (
    Grouping,
    Indexer,
    KeyBlocks,
    PeerError,
    Recorder,
    RuntimeConfig,
    TopKRuntime,
)
from dsa_runtime.sync import elias_fano
from dsa_runtime.sync.gathered_rows import CodedBroadcast, coded_if_large
from tests.indexer.tied_batches import TiedBatch
from tests.ranks import run_ranks
from tests.sync.inputs import assert_noticed, assert_reference, batch, page_table

K, RANKS = 16, 3
# Keys in an all-gather, keys in an all-reduce, and whole rows.
BATCHES = {"few": [(700, 2)], "some": [(300, 20), (500, 12)], "many": [(280, 260), (270, 255)]}


def shorter(windows, row=-1, by=1):
    lengths = windows.lengths.clone()
    lengths[row] -= by
    return windows._replace(lengths=lengths)


def indexer_calls(device, size, odd_rank, spoil, config=None, blocks=False, **options):
    """Each rank's call. `spoil` changes the odd rank's windows and keywords."""
    tied = TiedBatch(0, BATCHES[size], device)
    runtimes = lone_ranks(RANKS, config or RuntimeConfig(device=device))
    width = options.get("grouping", Grouping()).result_width(K)
    out, calls = torch.zeros(len(tied.lengths), width, dtype=torch.int32, device=device), []
    for rank, runtime in enumerate(runtimes):
        *rest, windows = tied.on_rank(rank)
        keywords = {"publish": KeyBlocks.empty(len(out), 4, 8, device)} if blocks else {}
        if rank == odd_rank:
            windows, more = spoil(windows)
            keywords |= more
        select = Indexer(runtime, K, **options).select
        calls.append(partial(select, *rest, windows, out=out, **keywords))
    return runtimes, calls, out


@pytest.mark.parametrize("size", BATCHES)
@pytest.mark.parametrize(
    ("odd_rank", "spoil"),
    [
        (0, lambda windows: (shorter(windows), {})),
        (2, lambda windows: (shorter(windows, 0, 200), {})),
        (1, lambda windows: (windows, {"keep_first": 1})),
        (2, lambda windows: (windows, {"keep_last": 3})),
    ],
)
def test_an_indexer_notices_other_lengths_and_rules(device, size, odd_rank, spoil):
    assert_noticed(*indexer_calls(device, size, odd_rank, spoil))


def test_a_cache_with_another_arithmetic_is_noticed(device):
    runtimes, calls, out = indexer_calls(device, "few", None, None)
    cache = calls[1].args[2]
    cache.quantisation = cache.quantisation.with_rotation(not cache.quantisation.rotates)
    assert_noticed(runtimes, calls, out)


def test_other_sequences_for_the_same_rows_are_noticed(device):
    def spoil(windows):
        return windows._replace(table_rows=torch.ones_like(windows.table_rows)), {}

    assert_noticed(*indexer_calls(device, "some", 1, spoil))


@pytest.mark.parametrize(
    "path",
    [
        {"blocks": True},
        {"backend": "torch"},
        {"grouping": Grouping(4, "groups and tail")},
        {"grouping": Grouping(4, "groups and tail"), "backend": "torch"},
    ],
    ids=str,
)
@pytest.mark.parametrize("size", ["few", "many"])
def test_every_path_notices_one_token_less(device, path, size):
    """Pooled rows then see the same keys and differ only in their tails. The last rank has no row
    of the small batch."""
    config = RuntimeConfig(device=device, backend=path.get("backend", "native"))
    options = {name: value for name, value in path.items() if name != "backend"}
    spoil = lambda windows: (shorter(windows, -2), {})  # noqa: E731
    runtimes, calls, _ = indexer_calls(device, size, 2, spoil, config, **options)
    deliver(runtimes, calls)
    for runtime, call in zip(runtimes, calls, strict=True):
        with pytest.raises(PeerError, match="ranks 0 and 2 passed different"):  # noqa: PT012
            call()
            if device == "cuda":
                torch.cuda.synchronize()
                runtime.check()


def score_calls(device, method, keywords_of):
    scores, lengths = (each.to(device) for each in batch(0, 5, 300))
    runtimes, out = lone_ranks(RANKS, RuntimeConfig(device=device)), lengths.new_zeros(5, K).int()
    given = {"lengths": lengths.clamp(max=250), "row_starts": torch.zeros_like(lengths), "k": K}
    calls = []
    for rank, runtime in enumerate(runtimes):
        own = {"scores": scores}
        if method == "select_context_parallel":
            own = {"scores": scores[:, 100 * rank :][:, :100], "first_column": 100 * rank}
        own = given | own
        calls.append(partial(getattr(runtime, method), **own | keywords_of(rank, own), out=out))
    return runtimes, calls, out


@pytest.mark.parametrize("method", ["select", "select_context_parallel"])
@pytest.mark.parametrize(
    "change",
    [
        lambda own: {"lengths": own["lengths"] // 2},
        lambda own: {"row_starts": own["row_starts"] + 1},
        lambda own: {"tie_break": "large"},
        lambda own: {"keep_first": 2},
    ],
)
def test_a_selection_from_scores_notices_other_windows_and_rules(device, method, change):
    assert_noticed(*score_calls(device, method, lambda rank, own: change(own) if rank == 1 else {}))


@pytest.mark.gpu
@pytest.mark.parametrize("starts", [(0, 90, 200), (0, 100, 100), (1, 101, 201), (0, 100, 201)])
def test_a_gpu_notices_slices_that_do_not_cover_the_row(starts):
    change = lambda rank, _: {"first_column": starts[rank]}  # noqa: E731
    calls = score_calls("cuda", "select_context_parallel", change)
    assert_noticed(*calls, message="did not cover each column once")


def test_other_ways_to_say_the_same_call_are_no_mismatch(device):
    scores = batch(0, 2, 300)[0].to(device)
    runtimes = lone_ranks(4, RuntimeConfig(device=device))
    whole = torch.tensor([300, 300], device=device)
    calls = [
        partial(runtimes[0].select, scores, None, K),
        partial(runtimes[1].select, scores[1:], whole.int(), K, rows=2, tie_break="small"),
        partial(runtimes[2].select, None, whole, K, rows=2, row_starts=whole * 0),
        partial(runtimes[3].select, None, None, K, rows=2),
    ]
    deliver(runtimes, calls)
    for runtime, call in zip(runtimes, calls, strict=True):
        assert_reference(call(), scores.cpu(), None, K)
        runtime.check()


def _following(rank, coded):
    """Under the default `broadcast`. With `coded`, even these few rows are compressed."""
    if coded:
        elias_fano._MIN_CODED_INDICES = 1  # in this rank's own process
    tied, scores = TiedBatch(0, [(900, 4)], "cpu"), batch(0, 4, 900)[0]
    (*rest, windows), k = tied.on_rank(0), 256
    rows = len(windows.lengths)
    scores, table = scores.nan_to_num(), page_table(0, rows, 900)
    config = RuntimeConfig(tp=2, device="cpu", audit_every=1, max_length=1024)
    with TopKRuntime(config) as runtime:
        mode = coded_if_large(runtime.context.mode, rows, k, runtime.context.position_bound)
        assert isinstance(mode, CodedBroadcast) == coded
        select, blocks = Indexer(runtime, k).select, KeyBlocks.empty(rows, 4, 8)
        pooled = Indexer(runtime, k, grouping=Grouping(2, "groups and tail")).select
        for call in (
            lambda own: runtime.select(scores, own.lengths, k),
            lambda own: runtime.select(scores, own.lengths, k, page_table=table),
            lambda own: select(*rest, own),
            lambda own: select(*rest, own, slots=True),
            lambda own: select(*rest, own, publish=blocks),
            lambda own: pooled(*rest, own),
        ):
            if rank:
                with pytest.raises(PeerError, match=f"leader selected .* row {rows - 1}, but"):
                    call(shorter(windows, by=800))
            else:
                call(windows)
            result = call(windows)
            runtime.broadcast(leaders := result.clone())
            assert torch.equal(result, leaders)


@pytest.mark.parametrize("coded", [False, True])
def test_a_follower_refuses_positions_past_its_own_windows(coded):
    run_ranks(2, _following, coded)


def _named(rank, sync):
    """With `check_calls`, every path names what differs, on every rank."""
    odd, tied = rank == 1, TiedBatch(0, BATCHES["few"], "cpu")
    *rest, windows = own = tied.on_rank(0)
    scores, lengths = batch(0, 5, 200)
    config = RuntimeConfig(tp=2, sync=sync, device="cpu", check_calls=True, shared_page_table=True)
    with TopKRuntime(config) as runtime:
        select, blocks = Indexer(runtime, K).select, KeyBlocks.empty(2, 4, 8)
        select(*own, publish=blocks)
        other_blocks = KeyBlocks(torch.arange(4).int().repeat(2, 1) + odd, 8)
        mine = shorter(windows, by=300 * odd)
        cases = [
            ("tokens in lengths", lambda: select(*rest, mine, publish=blocks)),
            ("tokens in lengths", lambda: select(*rest, mine, within=blocks)),
            ("tokens in lengths", lambda: runtime.select(scores, lengths // (1 + odd), K)),
        ]
        if sync != "broadcast":  # there only the leader's rules count
            cases += [
                ("within.blocks", lambda: select(*own, within=other_blocks)),
                (r"keep=\(1, 0\)", lambda: select(*own, keep_first=int(odd))),
                (
                    "tie_break=large",
                    lambda: runtime.select(scores, None, K, tie_break=("small", "large")[odd]),
                ),
            ]
        if sync != "replicated":  # the ranks have promised to share a page table
            table = page_table(rank, 5, 200)
            cases += [
                ("page table", lambda: runtime.select(scores, lengths, K, page_table=table)),
                (
                    "mapped indices",
                    lambda: runtime.select(
                        scores, lengths, K, offsets=lengths.abs() if odd else None
                    ),
                ),
            ]
        for message, call in cases:
            with pytest.raises(PeerError, match=f"different calls.*({message}|offsets)"):
                call()
        select(*own)


@pytest.mark.parametrize("sync", ["broadcast", "sharded", "replicated"])
def test_check_calls_compares_all_that_the_result_depends_on(sync):
    run_ranks(2, _named, sync)


def _only_the_leader_records(rank):
    own = TiedBatch(0, BATCHES["few"], "cpu").on_rank(0)
    with TopKRuntime(RuntimeConfig(tp=2, device="cpu", shared_page_table=True)) as runtime:
        indexer = Indexer(runtime, K)
        expected = indexer.select(*own, slots=True)
        with indexer.recording(Recorder(2, 1, K)) if rank == 0 else torch.no_grad():
            return torch.equal(indexer.select(*own, layer=0, slots=True), expected)


def test_a_rank_that_records_sends_what_the_others_expect():
    assert run_ranks(2, _only_the_leader_records) == [True, True]
