"""The indexer's step: scores this rank's rows in chunks, and selects from each."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from dsa_runtime.arguments import check_integer, count_rows
from dsa_runtime.cache.grouping import Grouping
from dsa_runtime.cache.paged import PagedKeyCache
from dsa_runtime.cache.windows import Windows, check_windows
from dsa_runtime.config.limits import MAX_K, MAX_ROWS
from dsa_runtime.errors import ArgumentError
from dsa_runtime.indexer.batch import Batch, Rules, check_batch
from dsa_runtime.indexer.chunks import Chunks
from dsa_runtime.indexer.native_launches import NativeLaunches, Outputs
from dsa_runtime.kernels.expansion.launcher import Expanding
from dsa_runtime.sync.candidates import MergeRules
from dsa_runtime.sync.step import DivisibleStep, RowShare, WholeRows
from dsa_runtime.topk.backends.native import NativeBackend
from dsa_runtime.topk.overlap import overlaps
from dsa_runtime.topk.request import UNMAPPED, IndexMap, check_per_row, check_rules
from dsa_runtime.topk.run import run_selection


@dataclass(slots=True)
class IndexerStep(DivisibleStep):
    """`Indexer.select` documents the arguments."""

    chunks: Chunks
    launches: NativeLaunches | None
    """None unless the scorer is ours, on a GPU."""
    queries: Tensor | None
    weights: Tensor | None
    cache: PagedKeyCache | None
    windows: Windows | None
    rules: Rules
    rows: int | None
    slots: bool
    phase: str | None = None
    whole_lengths: Tensor | None = None
    """If the cache and the windows are this rank's slice of the keys."""
    grouping: Grouping | None = None
    """The indexer's, by which the windows have been brought to keys."""
    expanding: Expanding | None = None
    """What follows the selection. Our launches do it too if they fill every row, and clear this."""
    _held: Batch = field(init=False, repr=False)

    def result_shape(self, out: Tensor | None) -> tuple[int, int]:
        rows = self.rows
        if rows is None:
            lengths = self.windows.lengths if isinstance(self.windows, Windows) else None
            rows = count_rows((self.whole_lengths, 1), (lengths, 1), (self.queries, 3), (out, 2))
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
        backend, maps, launches = share.backend, self.slots and share.mapped, self.launches
        native = backend if isinstance(backend, NativeBackend) and backend.is_plain else None
        given: Any = self.queries, self.weights, self.cache, self.windows
        whole = out.shape[0] == share.rows
        outputs = Outputs(out, maps, self.expanding if whole else None)
        if (
            launches
            and native
            and whole
            and launches.repeat(Batch(*given), self.rules, native, outputs)
        ):
            self.expanding = None
            return
        batch = self.check_batch(share.rows, out.device)
        # An early chunk's indices must not overwrite a later one's inputs.
        target = torch.empty_like(out) if overlaps(out, batch.tensors()) else out
        batch, k, outputs = batch.take(share.own), out.shape[1], outputs._replace(out=target)
        if launches and native and launches.select(batch, self.rules, native, outputs):
            self.expanding = None if whole else self.expanding
        else:
            skip_up_to = k if backend.takes_short_windows_unread else 0
            for rows, windows, scores in self.chunks.score(batch, skip_up_to):
                run_selection(backend, self.rules.selection(scores, windows, k, maps), target[rows])
        if target is not out:
            out.copy_(target)

    def check_batch(self, rows: int, device: torch.device) -> Batch:
        batch = check_batch(self.queries, self.weights, self.cache, self.windows, device)
        if self.grouping is not None:
            self.grouping.check_cache(batch.cache)
        if (given := batch.queries.shape[0]) != rows:
            origin = "rows is" if self.whole_lengths is None else "lengths has"
            raise ArgumentError(f"{origin} {rows}, but queries has {given}")
        return batch

    def check_lengths(self, rows: int, device: torch.device) -> Tensor | None:
        """Those of the whole rows, if the caller gave any."""
        if self.whole_lengths is not None:
            return check_per_row("lengths", self.whole_lengths, rows, device)
        if self.windows is None:
            return None
        return check_windows(self.windows, rows, device, None).lengths

    def check_rules(self) -> MergeRules:
        k, first, last = check_rules(*self.rules)
        return MergeRules(k, self.rules.tie_break, first, last)

    def check_rows(self, rows: int, device: torch.device) -> WholeRows:
        given: Any = self.whole_lengths
        lengths = check_per_row("lengths", given, rows, device)
        self._held = self.check_batch(rows, device)
        windows = self._held.windows
        held = (
            windows.lengths if windows.table_rows is None else windows.mapping.cut(windows.lengths)
        )
        return WholeRows(lengths, None, self.check_rules(), windows.width, held)

    def held_scores(self) -> Iterator[tuple[slice, Tensor]]:
        return ((rows, scores) for rows, _, scores in self.chunks.score(self._held, 0))
