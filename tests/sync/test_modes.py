"""Every sync mode, and context parallelism, gives the reference's bytes on every rank."""

import itertools
import random

import pytest
import torch

from dsa_runtime import RuntimeConfig, TopKRuntime
from dsa_runtime.errors import ArgumentError
from tests.ranks import run_ranks
from tests.sync.inputs import assert_reference, batch, page_table

SYNCS = ("broadcast", "sharded", "replicated")
COLS, K = 300, 40


def _selections(rank, tp, dp):
    with TopKRuntime(RuntimeConfig(tp=tp, dp=dp, device="cpu")) as first:
        for sync, shared in itertools.product(SYNCS, (False, True)):
            config = RuntimeConfig(sync=sync, shared_page_table=shared)
            with TopKRuntime(config, first.group) as runtime:
                for rows in (0, 1, 2, 4, 7):
                    _every_option(runtime, rows, owner=first.group_index if shared else rank)
        return first.group_index, first.rank_in_group, first.is_leader, first.needs_scores


def _every_option(runtime, rows, owner):
    scores, lengths = batch(10 * runtime.group.ranks[0] + rows, rows, COLS)
    starts = (COLS - lengths.clamp(min=0)) // 2
    for options in (
        {},
        {"row_starts": starts, "tie_break": "large", "keep_first": 3, "keep_last": 5},
        {"page_table": page_table(owner, rows + 1, COLS)},
        {
            "page_table": page_table(owner, 2, COLS, 16),
            "page_size": 16,
            "table_rows": torch.arange(rows) // 4,
        },
        {"offsets": torch.arange(rows) * 1000 + owner},
    ):
        assert_reference(
            runtime.select(scores, lengths, K, **options), scores, lengths, K, **options
        )
        own = scores[runtime.own_rows(rows)].clone()
        out = torch.empty(K, 2 * rows, dtype=torch.int32).t()[::2]
        result = runtime.select(
            own if len(own) else None, lengths, K, rows=rows, out=out, **options
        )
        assert result is out
        assert_reference(out, scores, lengths, K, **options)
    with torch.inference_mode():
        assert_reference(runtime.select(scores.bfloat16(), None, K), scores, None, K)


def test_two_groups_each_get_their_own_leaders_selection():
    places = [(0, 0, True, True), (0, 1, False, False), (1, 0, True, True), (1, 1, False, False)]
    assert run_ranks(4, _selections, 4, 2) == places


def test_a_group_of_three_with_fewer_rows_than_ranks():
    assert [place[1] for place in run_ranks(3, _selections, 3, 1)] == [0, 1, 2]


def _independence(rank):
    with TopKRuntime(RuntimeConfig(tp=2, dp=2, device="cpu", timeout=20)) as runtime:
        rows = 3 if runtime.group_index else 0  # the first group is idle, and makes fewer calls
        scores, lengths = batch(0, rows, COLS)
        for _ in range(1 + rows):
            given = scores if runtime.is_leader else torch.empty(rows, 1, device="meta")
            assert_reference(runtime.select(given, lengths, K), scores, lengths, K)
        for dtype in (torch.int32, torch.bfloat16, torch.float8_e4m3fn):
            whole = torch.full((4, 6), rank).to(dtype)
            runtime.broadcast(whole[:, ::2])
            assert whole.float()[2].tolist() == [runtime.group.ranks[0], rank] * 3
        return runtime.describe()


def test_groups_are_independent_and_followers_read_no_scores():
    for description in run_ranks(4, _independence):
        assert "groups [0,1] [2,3]" in description
        assert "transport process-group (CPU tensors travel over gloo)" in description


def _shares(rank):
    with TopKRuntime(RuntimeConfig(tp=4, sync="sharded", device="cpu")) as runtime:
        return list(range(4099)[runtime.own_rows(4099)])


def test_sharding_balances_the_work_of_causal_rows():
    shares = run_ranks(4, _shares)
    assert sorted(itertools.chain(*shares)) == list(range(4099))
    work = [sum(row + 1 for row in share) for share in shares]
    assert max(work) - min(work) <= 4099


def _context_parallel(rank):
    specials = torch.tensor([float("nan"), float("inf"), -float("inf"), 0.0, -0.0, 1e-42])
    with TopKRuntime(RuntimeConfig(tp=3, device="cpu")) as runtime:
        for seed in range(120):
            dice = random.Random(seed)
            rows, cols, k = (
                dice.choice((0, 1, 5)),
                dice.choice((2, 50, 200)),
                dice.choice((1, 8, 64)),
            )
            scores, lengths = batch(seed, rows, cols)
            if seed % 3 == 0:
                scores = specials[scores.long() % 6]
            keep_first = dice.choice((0, 0, dice.randint(0, k)))
            options = {
                "row_starts": dice.choice((None, (cols - lengths.clamp(min=0)) // 2)),
                "tie_break": dice.choice((None, "large")),
                "keep_first": keep_first,
                "keep_last": dice.choice((0, dice.randint(0, k - keep_first), k - keep_first)),
                "page_table": dice.choice((None, page_table(rank, rows, cols))),
            }
            if seed % 2:
                block = dice.choice((1, 4, 64))
                columns, layout = torch.arange(cols) // block % 3 == rank, {"interleave": block}
            else:  # uneven, perhaps empty, and not in rank order
                cuts = [0, *sorted(dice.randint(0, cols) for _ in range(2)), cols]
                first, end = cuts[(rank + seed) % 3 :][:2]
                columns, layout = slice(first, end), {"first_column": first}
            mine = scores[:, columns].contiguous()
            merged = runtime.select_context_parallel(mine, lengths, k, **layout, **options)
            assert_reference(merged, scores, lengths, k, **options)


def test_context_parallel_equals_the_selection_over_whole_rows():
    run_ranks(3, _context_parallel)


@pytest.mark.parametrize("sync", SYNCS)
def test_a_group_of_one_needs_no_torchrun(sync, device):
    scores, lengths = batch(0, 4, COLS, device)
    table = page_table(0, 4, COLS, device=device)
    with TopKRuntime(RuntimeConfig(sync=sync, device=device)) as runtime:
        result = runtime.select(scores, lengths, K, page_table=table, phase="decode")
        assert_reference(runtime.broadcast(result), scores, lengths, K, page_table=table)
        merged = runtime.select_context_parallel(scores, lengths, K, first_column=0)
        assert_reference(merged, scores, lengths, K)
        assert "transport none" in runtime.describe()
        assert not torch.distributed.is_initialized()


def test_a_repeated_call_is_still_held_to_its_rows(device):
    scores, lengths = (each.to(device) for each in batch(0, 4, COLS))
    with TopKRuntime(RuntimeConfig(device=device)) as runtime:
        for options in ({}, {}, {"rows": 4}, {"backend": "native"}):
            result = runtime.select(scores, lengths, K, **options)
            assert_reference(result, scores.cpu(), lengths.cpu(), K)
        for rows, message in ((5, r"shape \[5, cols\]"), (4.0, "rows must be")):
            with pytest.raises(ArgumentError, match=message):
                runtime.select(scores, lengths, K, rows=rows)
