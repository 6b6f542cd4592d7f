"""One case of a check, on one rank: select, judge, compare with the group, and time."""

import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from dsa_launch.check.plan import Plan
from dsa_launch.check.problem import PAGE_SIZE, OwnPages, Problem, Promise, digest
from dsa_launch.check.together import Mismatch, agree_on, capture, on_every_rank
from dsa_runtime import TopKRuntime

_UNWRITTEN = -7


class Trial:
    """Holds the buffers of one runtime's calls, so that a graph can replay on fresh data."""

    def __init__(self, runtime: TopKRuntime, plan: Plan, context_parallel: bool) -> None:
        self._runtime, self._plan = runtime, plan
        self._pages = OwnPages(plan, runtime.rank)
        self._context_parallel = context_parallel
        device, everything = runtime.device, slice(None)
        # A rank is given only what it should read, so the rest must really have travelled.
        self._held = runtime.own_rows(plan.rows), everything
        if context_parallel:
            self._held = everything, slice(runtime.rank_in_group, None, runtime.group.size)
        self._scores = torch.zeros(plan.rows, plan.cols)[self._held].contiguous().to(device)
        self._lengths = torch.zeros(plan.rows, dtype=torch.int32, device=device)
        self._table = self._pages.table.to(device)
        self._out = torch.empty(plan.rows, plan.k, dtype=torch.int32, device=device)

    def run(self, problems: Sequence[tuple[Problem, Promise]], captured: bool) -> float:
        """Return the slowest rank's median microseconds, or raise `Mismatch`."""
        for paged in (True, False):
            step: Callable[[], None] = partial(self._select, paged)
            if captured:
                self._lengths.zero_()  # so a graph that keeps what it saw at capture fails
                step = capture(self._runtime, step)
            for problem, promise in problems:
                label = f"{problem.name} scores{', paged' if paged else ''}"
                solve = partial(self._solve, step, problem, promise, paged)
                agree_on(self._runtime, label, solve)
        return float(max(on_every_rank(self._runtime, "timing", partial(self._time, step))))

    def _select(self, paged: bool) -> None:
        runtime, plan = self._runtime, self._plan
        options: dict[str, Any] = {"out": self._out}
        if paged:
            options.update(page_table=self._table, page_size=PAGE_SIZE)
        if self._context_parallel:
            select = partial(runtime.select_context_parallel, interleave=1)
            select(self._scores, self._lengths, plan.k, **options)
        else:
            scores = self._scores if len(self._scores) else None
            runtime.select(scores, self._lengths, plan.k, rows=plan.rows, **options)

    def _solve(
        self, step: Callable[[], None], problem: Problem, promise: Promise, paged: bool
    ) -> str:
        self._scores.copy_(problem.scores[self._held])
        self._lengths.copy_(problem.lengths)
        self._out.fill_(_UNWRITTEN)
        step()
        self._runtime.synchronize()
        positions = self._pages.positions_of(self._out.cpu()) if paged else self._out.cpu()
        if fault := problem.fault_in(positions, promise):
            raise Mismatch(fault)
        return digest(positions)

    def _time(self, step: Callable[[], None]) -> float:
        seconds = []
        for _ in range(self._plan.repeats):
            started = time.perf_counter()
            step()
            self._runtime.synchronize()
            seconds.append(time.perf_counter() - started)
        return statistics.median(seconds) * 1e6
