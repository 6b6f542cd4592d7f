"""Proves the indexer in one case of a check, on a batch for each way in which it is divided."""

from collections.abc import Callable
from functools import partial

import torch

from dsa_launch.check.plan import IndexerLoad
from dsa_launch.check.problem import Promise, digest, name_wrong_rows
from dsa_launch.check.together import Mismatch, agree_on, capture, on_every_rank
from dsa_launch.check.workload import Workload
from dsa_runtime import Indexer, TopKRuntime, Windows
from dsa_runtime.cache.key_format import PAGE_TOKENS
from dsa_runtime.reference import reference_topk

_K = 48
# Under `sharded` their collectives are an all-gather of candidates, an all-reduce, and an
# all-gather of whole rows.
_LOADS = IndexerLoad(2, 4000, 2, 16), IndexerLoad(5, 600, 5, 16), IndexerLoad(9, 128, 58, 16)
_DISTINCT_PAGES = 5  # so scores tie across every cut


class IndexerTrial:
    """Keeps its batches and their answers from one case to the next."""

    def __init__(self) -> None:
        self._batches: dict[IndexerLoad, _KnownBatch] = {}

    def run(self, runtime: TopKRuntime, context_parallel: bool, captured: bool) -> None:
        """Raise `Mismatch` unless every rank gets the reference's selection from its scores."""
        indexer = Indexer(runtime, _K, memory_budget=1 << 23, tie_break="small")
        for load in _LOADS[:2] if context_parallel else _LOADS:
            label = f"the indexer at {load.describe()}"
            on_every_rank(runtime, label, partial(self._make, indexer, load))
            batch = self._batches[load]
            step: Callable[[], None] = partial(batch.select, indexer, context_parallel)
            if captured:
                batch.work.windows.lengths.zero_()  # so a graph that keeps its first plan fails
                step = capture(runtime, step)
            for name in batch.answers:
                solve = partial(batch.solve, runtime, step, name, not context_parallel)
                agree_on(runtime, f"{label}, {name} lengths", solve)

    def _make(self, indexer: Indexer, load: IndexerLoad) -> None:
        if load not in self._batches:
            self._batches[load] = _KnownBatch(indexer, load)


class _KnownBatch:
    def __init__(self, indexer: Indexer, load: IndexerLoad) -> None:
        self.work = work = Workload(indexer.runtime, load, _DISTINCT_PAGES)
        scores, even = indexer.scores(*work.arguments).cpu(), work.windows.lengths.cpu().clone()
        owners = work.windows.owners().cpu()
        skewed = torch.where(owners == 1, even, even // 9 * (owners % 3 != 2))
        self.answers = {
            name: (lengths, reference_topk(scores, lengths, _K))
            for name, lengths in (("even", even), ("skewed", skewed))
        }
        self._out = torch.empty(load.rows, _K, dtype=torch.int32, device=indexer.runtime.device)

    def select(self, indexer: Indexer, context_parallel: bool) -> None:
        if not context_parallel:
            indexer.select(*self.work.arguments, slots=True, out=self._out)
            return
        group, (table, lengths, owners, _) = indexer.runtime.group, self.work.windows
        rank, period = group.rank_in_group, group.size * PAGE_TOKENS
        rest = (lengths % period - rank * PAGE_TOKENS).clamp(0, PAGE_TOKENS)
        mine = Windows(table[:, rank :: group.size], lengths // period * PAGE_TOKENS + rest, owners)
        indexer.select_context_parallel(
            *self.work.arguments[:3], mine, lengths, PAGE_TOKENS, out=self._out
        )

    def solve(self, runtime: TopKRuntime, step: Callable[[], None], name: str, paged: bool) -> str:
        lengths, expected = self.answers[name]
        self.work.windows.lengths.copy_(lengths)
        self._out.fill_(-2)
        step()
        runtime.synchronize()
        positions = self.work.positions_of(self._out) if paged else self._out.cpu()
        if fault := name_wrong_rows(positions != expected, Promise.BYTES.value):
            raise Mismatch(fault)
        return digest(positions)
