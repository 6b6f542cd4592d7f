"""`LibraryBackend`: adds our windows, forced tokens and mapping to another library's top-k."""

from abc import abstractmethod
from typing import NamedTuple

import torch
from torch import Tensor

from dsa_runtime.config.settings import RuntimeConfig
from dsa_runtime.errors import UnavailableError
from dsa_runtime.topk.base import Backend
from dsa_runtime.topk.mapping import map_positions
from dsa_runtime.topk.request import IndexMap, Selection

_LONG_ROW = 1 << 17


class LibraryCall(NamedTuple):
    """A request as the libraries want it. Index tensors are contiguous int32 and in bounds."""

    scores: Tensor
    lengths: Tensor
    k: int
    starts: Tensor | None
    tie_break: str | None

    def starts_or_zeros(self) -> Tensor:
        return torch.zeros_like(self.lengths) if self.starts is None else self.starts

    def between(self, first: Tensor | int, end: Tensor | int) -> Tensor:
        """Return a `[rows, cols]` mask of each window's positions from `first` up to `end`."""
        columns = torch.arange(self.scores.shape[1], dtype=torch.int32, device=self.scores.device)
        starts = self.starts_or_zeros()
        return (columns >= (starts + first)[:, None]) & (columns < (starts + end)[:, None])


class LibraryBackend(Backend):
    """A backend that supplies `positions`, and `mapped` if its library has fused kernels."""

    def __init__(self, config: RuntimeConfig) -> None:
        super().__init__(config)
        self._library = self.load()

    @abstractmethod
    def positions(self, windows: LibraryCall) -> Tensor:
        """Return `[rows, k]` positions, counted from each window's start and padded with -1."""

    def mapped(self, windows: LibraryCall, mapping: IndexMap) -> Tensor | None:
        """Select and map in one fused kernel. Return None if the library has no such kernel."""
        return None

    def select(self, request: Selection, out: Tensor) -> None:
        self.capabilities.check(self.name, request.scores, request.k, request.tie_break)
        mapping, table = request.mapping, request.bounds.page_table
        if not request.scores.numel() or (table is not None and not table.numel()):
            out.fill_(-1)
            return
        with torch.cuda.device_of(out):
            windows = _cut_to_fit(request)
            if request.keep_first or request.keep_last:
                windows = _force(windows, request.keep_first, request.keep_last)
            fuse = self.config.fuse_topk and not mapping.is_identity
            if fuse and (indices := self.mapped(windows, mapping)) is not None:
                out.copy_(indices)
            else:
                out.copy_(self.positions(windows))
                map_positions(out, mapping, self.config.kernels)

    def prepare(self, device: torch.device) -> None:
        """Try the library on a short row and on a long one.

        A library may compile or load a kernel only at its first call, and the one for long rows
        may need more shared memory than this GPU has, as FlashInfer's does on sm_86 and sm_89.
        """
        if device.type != "cuda":
            return
        k, dtype = self.capabilities.k[0], self.capabilities.dtypes[0]
        try:
            for columns in (k + 1, _LONG_ROW):
                scores = torch.linspace(0, 1, columns, dtype=dtype, device=device)[None]
                self.select(Selection(scores, None, k), scores.new_empty(1, k, dtype=torch.int32))
        except Exception as error:  # a library that does not fit this GPU raises almost anything
            raise UnavailableError(
                f"backend {self.name!r} fails on {device} for a row of {columns} scores "
                f"({type(error).__name__}: {error}); use 'native'"
            ) from error


def as_int32(values: Tensor) -> Tensor:
    return values.to(torch.int32).contiguous()


def table_owners(mapping: IndexMap) -> Tensor | None:
    """Return `table_rows` clamped to the table. A row that was outside has an empty window."""
    if mapping.page_table is None or mapping.table_rows is None:
        return None
    return as_int32(mapping.table_rows.clamp(0, len(mapping.page_table) - 1))


def token_table(table: Tensor, page_size: int, tokens: int) -> Tensor:
    """Expand `table` to a page size of 1, as far as the first `tokens` positions need it."""
    pages = as_int32(table[:, : -(-tokens // page_size)])
    if page_size == 1:
        return pages
    within = torch.arange(min(page_size, tokens), dtype=torch.int32, device=table.device)
    return torch.add(within, pages[:, :, None], alpha=page_size).flatten(1)


def _cut_to_fit(request: Selection) -> LibraryCall:
    """Clamp the windows, because the libraries do not: some read a negative length as unsigned."""
    scores, lengths, starts = request.scores.detach(), request.lengths, request.row_starts
    rows, cols = scores.shape
    if lengths is None:
        lengths = torch.full((rows,), cols, dtype=torch.int32, device=scores.device)
    lengths = as_int32(request.bounds.cut(lengths.clamp(0, cols)))
    if starts is not None:
        starts = as_int32(starts.clamp(0, cols))
        lengths = torch.minimum(lengths, cols - starts)
    return LibraryCall(scores, lengths, request.k, starts, request.tie_break)


def _force(windows: LibraryCall, keep_first: int, keep_last: int) -> LibraryCall:
    """In a copy of the scores, set the forced positions to +inf and all others below that."""
    top = torch.finfo(windows.scores.dtype).max
    scores = windows.scores.nan_to_num(nan=top, posinf=top, neginf=-torch.inf)
    free = windows.between(keep_first, windows.lengths - keep_last)
    return windows._replace(scores=scores.masked_fill_(~free, torch.inf))
