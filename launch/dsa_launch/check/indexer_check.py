"""Checks one runtime's indexer, on a batch for each way in which ranks can divide its work."""

from functools import partial

import torch

from dsa_launch.check.collective import CheckedCall, on_every_rank
from dsa_launch.check.indexer_batch import IndexerBatch
from dsa_launch.check.plan import IndexerLoad
from dsa_launch.check.score_batch import PAGE_SIZE, compare_bytes
from dsa_runtime import Indexer, TopKRuntime, Windows
from dsa_runtime.reference import reference_topk

_K = 48
# Under `sharded`, these end in an all-gather of candidates, an all-reduce, and an all-gather of
# whole rows.
_LOADS = IndexerLoad(2, 4000, 2, 16), IndexerLoad(5, 600, 5, 16), IndexerLoad(9, 128, 58, 16)
_DISTINCT_PAGES = 5  # few, so that scores tie across the key ranges of different ranks


class IndexerCheck:
    """Keeps its batches and their right answers from one case to the next."""

    def __init__(self) -> None:
        self._batches: dict[IndexerLoad, _SolvedBatch] = {}

    def run(self, runtime: TopKRuntime, context_parallel: bool, captured: bool) -> None:
        """Raise `CheckFailed` unless every rank gets the reference's selection from its scores."""
        indexer = Indexer(runtime, _K, memory_budget=1 << 23, tie_break="small")
        for load in _LOADS[:2] if context_parallel else _LOADS:
            label = f"the indexer at {load.describe()}"
            on_every_rank(runtime, label, partial(self._make, indexer, load))
            batch = self._batches[load]
            select = batch.select_in_own_slice if context_parallel else batch.select
            to_positions = None if context_parallel else batch.pages.positions_of
            call = CheckedCall(runtime, partial(select, indexer), batch.out, to_positions)
            if captured:
                batch.windows.lengths.zero_()  # a graph that keeps these lengths must fail
                call.capture()
            for name, (lengths, expected) in batch.answers.items():
                batch.windows.lengths.copy_(lengths)
                call.verify(f"{label}, {name} lengths", partial(compare_bytes, expected))

    def _make(self, indexer: Indexer, load: IndexerLoad) -> None:
        if load not in self._batches:
            self._batches[load] = _SolvedBatch(indexer, load)


class _SolvedBatch(IndexerBatch):
    """A batch with two sets of lengths, and the reference's selection for each."""

    def __init__(self, indexer: Indexer, load: IndexerLoad) -> None:
        super().__init__(indexer.runtime, load, _DISTINCT_PAGES)
        scores = indexer.scores(self.queries, self.weights, self.cache, self.windows).cpu()
        even = self.windows.lengths.cpu().clone()
        sequence = torch.arange(load.rows) // load.query_rows
        skewed = torch.where(sequence == 1, even, even // 9 * (sequence % 3 != 2))
        self.answers = {
            name: (lengths, reference_topk(scores, lengths, _K))
            for name, lengths in (("even", even), ("skewed", skewed))
        }
        self.out = torch.empty(load.rows, _K, dtype=torch.int32, device=indexer.runtime.device)

    def select(self, indexer: Indexer) -> None:
        indexer.select(
            self.queries, self.weights, self.cache, self.windows, slots=True, out=self.out
        )

    def select_in_own_slice(self, indexer: Indexer) -> None:
        """Context parallelism: of n ranks, each reads every n-th page."""
        rank, size = indexer.runtime.rank_in_group, indexer.runtime.group.size
        whole, period = self.windows, size * PAGE_SIZE
        in_last_page = (whole.lengths % period - rank * PAGE_SIZE).clamp(0, PAGE_SIZE)
        own_lengths = whole.lengths // period * PAGE_SIZE + in_last_page
        own = Windows(whole.page_table[:, rank::size], own_lengths, whole.table_rows)
        indexer.select_context_parallel(
            self.queries, self.weights, self.cache, own, whole.lengths, PAGE_SIZE, out=self.out
        )
