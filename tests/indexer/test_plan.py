"""The plan of each kind of call. Planning takes no tensors, so none of this needs a GPU."""

from pathlib import Path

import pytest
import torch

from dsa_runtime.cache.fp8 import FP8_KEYS, FP8_KEYS_WITH_BYTE_SCALES
from dsa_runtime.indexer.layout import BatchLayout, BlockLayout, Layout, Setup
from dsa_runtime.indexer.plan import choose_mode, plan_call
from dsa_runtime.indexer.request import OutputForm
from dsa_runtime.jit.gpu import Gpu
from dsa_runtime.sync.context_parallel import ContextParallel
from dsa_runtime.sync.gathered_rows import Sharded
from dsa_runtime.sync.modes import Broadcast, Replicated

K, M = 1024, 1024 * 1024
BUDGET = 512_000_000
HOPPER = Gpu(0, "sm_90", 132, 232_448, True, Path(), 0)
AMPERE = Gpu(0, "sm_80", 108, 166_912, False, Path(), 0)
SLOTS, TOKENS = OutputForm.SLOTS, OutputForm.TOKENS
ALONE, LEADER, FOLLOWER, SHARD = Replicated(1, 0), Broadcast(8, 0), Broadcast(8, 1), Sharded(8, 3)
BLOCKS = BlockLayout(2048, 8)


def plan(rows=16, width=128 * K, mode=ALONE, gpu=HOPPER, **changes):
    """FP8 queries with 64 heads and k = 2048. Each keyword goes to the record that has it."""

    def changed(record):
        return record._replace(**{key: changes[key] for key in record._fields if key in changes})

    batch = changed(BatchLayout(FP8_KEYS, 64, torch.float8_e4m3fn, width, rows))
    layout = changed(Layout(rows, 2048, batch if mode.needs_scores else None))
    setup = changed(Setup(gpu, BUDGET, maps_while_selecting=not mode.communicates))
    divisible = setup.native_topk and not layout.has_blocks
    return plan_call(layout, setup, choose_mode(mode, rows, layout.k, divisible, None))


def listed(plan):
    """The stages, with the mode's name where its collective is, and `+` on those that map."""
    names = [type(each).__name__ + "+" * getattr(each, "maps", False) for each in plan.stages]
    if plan.mode.communicates:
        before = len(plan.work.once + plan.work.each_chunk)
        names.insert(before, f"<{type(plan.mode).__name__}>")
    return " ".join(names)


@pytest.mark.parametrize(
    ("call", "stages"),
    [
        ({}, "Score Select"),
        ({"form": SLOTS}, "Score Select+"),
        ({"query_dtype": torch.bfloat16}, "Quantise Score Select"),
        ({"contiguous": False}, "CopyQueries Score Select"),
        ({"width": 2048}, "Select"),
        ({"width": 2048, "native_topk": False, "skips_short_windows": False}, "Score CallBackend"),
        ({"native_scorer": False}, "CallScorer Select"),
        ({"gpu": None, "query_dtype": torch.float32}, "QuantiseOnCpu CallScorer CallBackend"),
        ({"form": SLOTS, "keeps_positions": True}, "Score Select MapToSlots"),
        ({"has_out": True, "out_overlaps": True}, "Score Select CopyToOut"),
        # A page table that is too wide for the scratch.
        ({"rows": 4096, "width": M, "form": SLOTS}, "PlanChunks Score Select+ LaterChunks"),
        ({"rows": 8192, "width": 202_752}, "PlanChunks Score Select LaterChunks"),
        ({"rows": 8192, "width": 202_752, "has_max_length": True}, "Score Select"),
        ({"rows": 4096, "width": M, "gpu": AMPERE}, "Score Select"),
        ({"rows": 4096, "width": M, "heads": 8}, "Score Select"),
        # Pooled keys.
        ({"form": TOKENS}, "Score SelectAndExpand"),
        ({"form": TOKENS, "gpu": None}, "CallScorer CallBackend Expand"),
        ({"form": TOKENS, "rows": 8192, "width": 32 * K}, "Score Select Expand"),
        ({"form": TOKENS, "rows": 256, "width": M}, "PlanChunks Score Select LaterChunks Expand"),
        # Candidate blocks.
        ({"publish": BLOCKS}, "Score Select SelectBlocks PublishBlocks CopyPositions"),
        ({"within": BLOCKS, "form": SLOTS}, "CollectKeys Score SelectWithin MapToSlots"),
        ({"within": BLOCKS, "width": 16 * K}, "Score PickScores SelectWithin"),
        ({"within": BLOCKS, "width": 0}, "SelectNothing"),
        # Groups of ranks.
        ({"mode": LEADER, "form": SLOTS}, "Score Select <Broadcast> MapToSlots"),
        ({"mode": FOLLOWER, "form": SLOTS}, "<Broadcast> MapToSlots"),
        ({"mode": FOLLOWER, "form": SLOTS, "maps_while_selecting": True}, "<Broadcast>"),
        ({"mode": SHARD, "form": SLOTS}, "DivideAndScore SelectInRanges <DividedKeys> Merge+"),
        (
            {"mode": SHARD, "form": SLOTS, "audits": True, "gpu": AMPERE},
            "DivideKeys ScoreRanges SelectInRanges <DividedKeys> Merge MapToSlots",
        ),
        (
            {"mode": SHARD, "gpu": None},
            "DivideKeysOnCpu ShiftPageTable CallScorer SelectInRangesOnCpu <DividedKeys> Merge",
        ),
        (
            {"mode": SHARD, "key_format": FP8_KEYS_WITH_BYTE_SCALES},
            "DivideAndScore SelectInRanges <DividedKeys> Merge",
        ),
        ({"mode": SHARD, "width": 2048}, "DivideKeys <DividedKeys> Merge"),
        (
            {"mode": SHARD, "rows": 4096, "form": SLOTS},
            "AssignRows Score Select <DividedRows> Reorder+",
        ),
        (
            {"mode": SHARD, "native_topk": False},
            "WriteHeader CopyQueries Score CallBackend <Sharded> Reorder",
        ),
        (
            {"mode": ContextParallel(8, 3, None, 64)},
            "FindSlices Score SelectInSlices <ContextParallel> Merge",
        ),
    ],
)
def test_the_stages_of_each_kind_of_call(call, stages):
    assert listed(plan(**call)) == stages


@pytest.mark.parametrize("budget", [600_000, 5_000_000, BUDGET])
@pytest.mark.parametrize("rows", [1, 7, 96, 5000])
@pytest.mark.parametrize(
    "changes", [{}, {"query_dtype": torch.bfloat16}, {"within": BlockLayout(8, 8)}]
)
def test_a_chunk_fits_the_scratch_and_the_scratch_fits_the_budget(budget, rows, changes):
    room = plan(rows, gpu=AMPERE, memory_budget=budget, **changes).work.scratch
    queries = 64 * 33 if "query_dtype" in changes else 0
    assert 1 <= room.chunk_rows <= rows
    assert room.scores_at + room.chunk_rows * room.columns <= room.queries_at
    assert room.queries_at + room.chunk_rows * queries <= room.size <= budget // 4
