"""The indexer's step: scores this rank's rows in chunks, and selects from each."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from dsa_runtime.arguments import check_integer, count_rows
from dsa_runtime.cache.paged import PagedKeyCache
from dsa_runtime.cache.windows import Windows, check_windows
from dsa_runtime.errors import ArgumentError
from dsa_runtime.indexer.batch import check_batch
from dsa_runtime.indexer.chunks import Chunks
from dsa_runtime.settings.limits import MAX_K, MAX_ROWS
from dsa_runtime.sync.step import RowShare, Step
from dsa_runtime.topk.overlap import overlaps
from dsa_runtime.topk.request import UNMAPPED, IndexMap, Selection
from dsa_runtime.topk.run import run_selection


class Rules(NamedTuple):
    """As `select_topk`'s arguments of the same names."""

    k: int
    tie_break: str | None
    keep_first: int
    keep_last: int


@dataclass(slots=True)
class IndexerStep(Step):
    """`Indexer.select` documents the arguments."""

    chunks: Chunks
    queries: Tensor | None
    weights: Tensor | None
    cache: PagedKeyCache | None
    windows: Windows | None
    rules: Rules
    rows: int | None
    slots: bool
    phase: str | None = None

    def result_shape(self, out: Tensor | None) -> tuple[int, int]:
        rows = self.rows
        if rows is None:
            lengths = self.windows.lengths if isinstance(self.windows, Windows) else None
            rows = count_rows((lengths, 1), (self.queries, 3), (out, 2))
        if rows is None:
            raise ArgumentError(
                "pass windows (a Windows with lengths of shape [rows]), "
                "or rows if nothing is scored here"
            )
        return check_integer("rows", rows, 0, MAX_ROWS), check_integer("k", self.rules.k, 1, MAX_K)

    def check_mapping(self, rows: int, device: torch.device) -> IndexMap:
        return check_windows(self.windows, rows, device, None).mapping if self.slots else UNMAPPED

    def fill(self, share: RowShare, out: Tensor) -> None:
        if not out.shape[0]:
            self.check_mapping(share.rows, out.device)
            return
        batch = check_batch(self.queries, self.weights, self.cache, self.windows, out.device)
        if len(batch.queries) != share.rows:
            raise ArgumentError(f"rows is {share.rows}, but queries has {len(batch.queries)}")
        # An early chunk's indices must not overwrite a later one's inputs.
        target = torch.empty_like(out) if overlaps(out, batch.tensors()) else out
        _, tie_break, first, last = self.rules
        backend, k = share.backend, out.shape[1]
        skip_up_to = k if backend.takes_short_windows_unread else 0
        for rows, windows, scores in self.chunks.score(batch.take(share.own), skip_up_to):
            request = Selection(
                scores, windows.lengths, k, None, tie_break, first, last, windows.mapping
            )
            mapped = self.slots and share.mapped
            run_selection(backend, request if mapped else request.unmapped(), target[rows])
        if target is not out:
            out.copy_(target)
