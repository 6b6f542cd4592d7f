"""However the keys are divided, every rank gets one process's bytes; and the division is even.

The ranks run one after another in this process. test_divided_groups.py has real groups.
"""

import itertools
import random
from functools import partial

import pytest
import torch

from bench.collectives.lone_rank import deliver, lone_ranks
from dsa_runtime import Grouping, Indexer, RuntimeConfig, Windows, select_topk
from dsa_runtime.config import KernelConfig
from dsa_runtime.indexer.division.balance import KeyRanges, assign_rows, divide_keys
from dsa_runtime.kernels.division.launcher import DivisionSettings, launch_division
from dsa_runtime.kernels.division.shapes import AssignmentShape, division_shape
from dsa_runtime.reference import reference_topk
from dsa_runtime.topk.request import Rules
from tests.cache.formats import each_format
from tests.indexer.cases import FP8, make_indexer
from tests.indexer.test_formats import inputs
from tests.indexer.tied_batches import TiedBatch, draw_case
from tests.sync.inputs import assert_noticed

K = 1024
RANKS = (2, 3, 4, 8)


def divided(arguments, device, portable=False, method="select", call=None, **options):
    """Each rank's result, where rank r passes `arguments[r]`."""
    config = RuntimeConfig(device=device, kernels=KernelConfig(portable=portable))
    runtimes = lone_ranks(len(arguments), config)
    calls = [
        partial(getattr(Indexer(runtime, **options), method), *own, **(call or {}))
        for runtime, own in zip(runtimes, arguments, strict=True)
    ]
    deliver(runtimes, calls)
    return (each() for each in calls)


def assert_undivided_bytes(arguments, device, rules, portable=False, **options):
    """Each rank's slots are the selection from the scores that one process computes."""
    scores = make_indexer(device, portable=portable).scores(*arguments[0])
    lengths = arguments[0][3].lengths
    select = reference_topk if scores.numel() < 1 << 20 else select_topk  # sorting takes long
    positions = select(scores, lengths, **rules).to(device).long()
    results = divided(arguments, device, portable, call={"slots": True}, **rules, **options)
    for (*_, windows), slots in zip(arguments, results, strict=True):
        pages = windows.page_table[windows.owners()[:, None], positions.clamp(min=0) // 64]
        assert torch.equal(slots, torch.where(positions < 0, -1, pages * 64 + positions % 64).int())
        if device == "cpu":
            break  # there every rank merges alike, and a second run of each would take long


def check_drawn_case(seed, device, scale=1, portable=False):
    batch, rules = draw_case(seed, device, scale)
    arguments = [batch.on_rank(rank) for rank in range(RANKS[seed % len(RANKS)])]
    if seed % 3 == 0:
        arguments = [(queries.to(FP8), *rest) for queries, *rest in arguments]
    if seed % 7 == 0:
        arguments = [(*rest, _strided_int64(windows)) for *rest, windows in arguments]
    # Room for a few rows of scores.
    tight = {
        "memory_budget": 14 * arguments[0][3].width + 3000 * (1 + seed % 2 * len(batch.owners))
    }
    assert_undivided_bytes(arguments, device, rules, portable, **(tight if seed % 5 < 2 else {}))


def _strided_int64(windows):
    table = windows.page_table.long().T.contiguous().T
    return Windows(table, windows.lengths.long().repeat_interleave(2)[::2], windows.owners().long())


def test_any_division_gives_one_processs_bytes(device):
    for seed in range(32 if device == "cpu" else 120):
        check_drawn_case(seed, device)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("scale", "portable"), [(16, False), (64, False), (1, True), (16, True), (64, True)]
)
def test_long_rows_and_large_k(scale, portable):
    for seed in range(200, 224):
        check_drawn_case(seed, "cuda", scale, portable)


@pytest.mark.gpu
@pytest.mark.parametrize("distinct", [5, 3000])
def test_batches_of_an_engine(distinct):
    for ranks, sequences in (
        (8, [(1024 * K, 1)]),
        (8, [(6 * K, 1)] * 40 + [(512 * K, 1)] * 2 + [(0, 1)] * 22),
        (8, [(128 * K - 5 * i, 4) for i in range(13)]),
        (2, [(3 * K + 7 * i, 1) for i in range(510)] + [(300 * K, 2)]),
        (16, [(700 * K, 1), (20 * K, 8)]),
        (4, [(40 * K, 700), (3 * K, 2100), (9 * K, 1), (0, 3), (20 * K, 2000)]),
    ):
        width = 1024 * K if len(sequences) != 5 else None
        batch = TiedBatch(ranks, sequences, "cuda", width, distinct, heads=64)
        arguments = [batch.on_rank(rank) for rank in range(ranks)]
        results = divided(arguments, "cuda", call={"slots": True}, k=2048)
        for own, slots in zip(arguments, results, strict=True):
            assert torch.equal(slots, make_indexer("cuda", 2048).select(*own, slots=True))


@each_format
def test_every_key_format_is_divided(device, options):
    for counts, heads in (([2, 1], 8), ([9, 20], 8), ([1, 3], 16)):
        arguments = [inputs([1100, 300], counts, heads, device, options)] * 3
        assert_undivided_bytes(arguments, device, {"k": 40})


@pytest.mark.parametrize("expansion", ["none", "groups and tail"])
def test_pooled_keys_are_divided_and_then_expanded(device, expansion):
    for seed in range(400, 404):
        batch, rules = draw_case(seed, device)
        batch.lengths = 4 * batch.lengths + seed % 4
        rules["grouping"] = Grouping(4, expansion)
        arguments = [batch.on_rank(rank) for rank in range(RANKS[seed % len(RANKS)])]
        results = divided(arguments, device, **rules)
        assert torch.equal(next(results), make_indexer(device, **rules).select(*arguments[0]))


@pytest.mark.parametrize("ranks", [3, 8])
def test_many_rows_go_to_the_ranks_whole(ranks, device):
    batch = TiedBatch(ranks, [(330, 300), (0, 2), (90, 1), (260, 211), (-1, 1)], device)
    arguments = [batch.on_rank(rank) for rank in range(ranks)]
    if ranks == 3:
        arguments = [(q.to(FP8), w.T.contiguous().T, *rest) for q, w, *rest in arguments]
    rules = {"k": 70, "tie_break": "large", "keep_first": 2, "keep_last": 3}
    assert_undivided_bytes(arguments, device, rules)


def test_slices_of_the_keys_give_one_processs_bytes(device):
    for seed in range(300, 308 if device == "cpu" else 340):
        batch, rules = draw_case(seed, device, 16 if device == "cuda" and seed % 2 else 1)
        ranks, interleave = RANKS[seed % len(RANKS)], (64, 1, 256, 48, 64)[seed % 5]
        arguments = [(*batch.slice_of(r, ranks, interleave), interleave) for r in range(ranks)]
        budget = 14 * arguments[0][3].width + 3000 if seed % 3 else 1 << 26
        method = "select_context_parallel"
        results = divided(arguments, device, method=method, memory_budget=budget, **rules)
        assert torch.equal(next(results), make_indexer(device, **rules).select(*batch.on_rank(0)))


def check_mistaken_lengths(seed, device):
    dice, ranks = random.Random(seed), RANKS[seed % len(RANKS)]
    rows, longest = dice.choice((3, 30, 30, 520)), 1500 if device == "cpu" else 30_000
    k = 32 if device == "cpu" else dice.choice((32, 2048))
    longest //= 1 + rows // 100
    batch = TiedBatch(seed, [(longest, rows // 3), (longest, rows - rows // 3)], device)
    arguments = []
    for rank in range(ranks):
        batch.lengths = torch.randint(-9, longest, (rows,), generator=batch.generator).int()
        batch.lengths[dice.randrange(rows) :] //= dice.choice((1, 50))
        arguments.append(batch.on_rank(rank))
    out = torch.zeros(rows, k, dtype=torch.int32, device=device)
    runtimes = lone_ranks(ranks, RuntimeConfig(device=device))
    selects = (Indexer(runtime, k).select for runtime in runtimes)
    calls = [partial(each, *own, out=out) for each, own in zip(selects, arguments, strict=True)]
    assert_noticed(runtimes, calls, out)


def test_lengths_that_differ_by_mistake_give_empty_rows_and_an_error(device):
    for seed in range(6 if device == "cpu" else 24):
        check_mistaken_lengths(seed, device)


def _key_ranges(sequences, ranks, k=2048):
    batch = TiedBatch(0, sequences, "cpu", distinct=1)
    shape = division_shape(len(batch.lengths), k, ranks)
    windows, rules = Windows(batch.table, batch.lengths, batch.owners), Rules(k, None, 0, 0)
    return [KeyRanges(*divide_keys(shape, r, windows, rules)[0].T) for r in range(ranks)], batch


@pytest.mark.parametrize("ranks", RANKS)
def test_each_rank_reads_an_equal_share_and_draft_rows_read_once(ranks):
    for sequences in (
        [(1024 * K, 1)],
        [(1024 * K, 8)],
        [(128 * K, 1)] * 12,
        [(128 * K, 4)] * 16,
        [(100 * K, 6)] * 5,
        [(2100, 1)] * 40 + [(1024 * K, 1)] + [(2100, 1)] * 23,
        [(6 * K, 1), (0, 1)] * 31 + [(512 * K, 1)] * 2,
    ):
        everyones, batch = _key_ranges(sequences, ranks)
        by_sequence = torch.zeros(len(sequences), dtype=torch.int32)
        read = torch.stack(
            [
                by_sequence.scatter_reduce(0, batch.owners.long(), p.tokens, "amax")
                for p in everyones
            ]
        )
        lengths = torch.tensor(sequences)[:, 0]
        assert read.sum(0).tolist() == lengths.tolist()
        assert read.sum(1).max() <= 1.02 * lengths.sum() / ranks + 2 * 2048
        assert (read.count_nonzero(0)[lengths < 4096] <= 1).all()


@pytest.mark.parametrize("ranks", RANKS)
def test_the_ranks_rows_have_equal_total_lengths(ranks):
    prompts = (3 * K, 56), (128 * K, 640), (12 * K, 900), (48 * K, 1400), (0, 9), (96 * K, 2000)
    for lengths in (
        torch.cat([torch.arange(end - rows, end) for end, rows in prompts]),
        torch.arange(32 * K),
        torch.full((4096,), 32 * K),
        torch.tensor([64 * K] * 4 + [3 * K] * (4 * ranks - 4)).repeat(256),
    ):
        shape = AssignmentShape(len(lengths), 2048, ranks)
        places = assign_rows(shape, lengths).long()
        assert len(places.unique()) == len(places)
        scored = lengths * (lengths > 2048)
        loads = torch.zeros(ranks, dtype=torch.int64).index_add_(
            0, places // shape.rows_each, scored
        )
        assert loads.max() <= 1.03 * scored.sum() / ranks


def test_the_buffer_is_at_most_three_times_the_result():
    for rows, k, ranks in itertools.product((64, 65, 100, 512), (63, 512, 2048), (*RANKS, 16, 32)):
        shape = division_shape(rows, k, ranks)
        assert not shape.gathers
        assert 4 * shape.part_vectors <= 3 * rows * k
    for rows, ranks in itertools.product((513, 4096, 4097, 100_000), RANKS):
        assert rows <= ranks * AssignmentShape(rows, 2048, ranks).rows_each <= 1.07 * rows


@pytest.mark.gpu
def test_the_kernels_plan_as_the_cpu_does():
    for seed in range(60):
        batch, rules = draw_case(seed, "cuda", 16)
        rules, ranks, windows = Rules(**rules), RANKS[seed % 4], batch.on_rank(0)[3]
        shape, rank = division_shape(len(batch.lengths), rules.k, ranks), seed // 4 % ranks
        expected = divide_keys(
            shape, rank, Windows(batch.table, batch.lengths, batch.owners), rules
        )
        plan, part = expected.cuda().zero_(), torch.ones(4 * shape.part_vectors).int().cuda()
        call = DivisionSettings(rank, windows.width, 64, *rules[2:], False, 0, KernelConfig())
        launch_division((*windows[1:3], None, *plan, part, windows.page_table), (shape, call))
        plan[0, :, KeyRanges._fields.index("entry")] = -1
        assert torch.equal(plan.cpu(), expected)
        assert part.nonzero().tolist() == [[4 * (rank % shape.headers) + 3]]  # only the digest
