"""Checks and times one runtime's selection from given scores."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch

from dsa_launch.check.collective import CheckedCall
from dsa_launch.check.plan import Plan
from dsa_launch.check.score_batch import Guarantee, ScoreBatch, ShuffledPages
from dsa_runtime import TopKRuntime


def check_topk(
    runtime: TopKRuntime,
    plan: Plan,
    batches: Mapping[ScoreBatch, Guarantee],
    context_parallel: bool,
    captured: bool,
) -> float:
    """Return the slowest rank's median microseconds for a call, or raise `CheckFailed`."""
    # A rank is given only the scores that it should read, so the rest must come from its peers.
    device, held = runtime.device, (runtime.own_rows(plan.rows), slice(None))
    if context_parallel:
        held = slice(None), slice(runtime.rank_in_group, None, runtime.group.size)
    scores = torch.zeros(plan.rows, plan.cols)[held].contiguous().to(device)
    lengths = torch.zeros(plan.rows, dtype=torch.int32, device=device)
    out = torch.empty(plan.rows, plan.k, dtype=torch.int32, device=device)
    pages = ShuffledPages(plan.rows, plan.cols, runtime.rank)

    def select(**options: Any) -> None:
        if context_parallel:
            runtime.select_context_parallel(scores, lengths, plan.k, interleave=1, **options)
        else:
            own = scores if len(scores) else None
            runtime.select(own, lengths, plan.k, rows=plan.rows, **options)

    paged = partial(select, out=out, page_table=pages.table.to(device))
    for note, call in (
        (", paged", CheckedCall(runtime, paged, out, pages.positions_of)),
        ("", CheckedCall(runtime, partial(select, out=out), out)),
    ):
        if captured:
            lengths.zero_()  # a graph that keeps the lengths it was captured with must fail
            call.capture()
        for batch, guarantee in batches.items():
            scores.copy_(batch.scores[held])
            lengths.copy_(batch.lengths)
            label = f"{'tied' if batch.tied else 'ordinary'} scores{note}"
            call.verify(label, partial(batch.find_error, guarantee))
    return call.microseconds(plan.repeats, call.host_seconds)
