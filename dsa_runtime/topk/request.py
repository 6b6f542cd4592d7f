"""`Selection`: the arguments of a top-k call, and the checks of their types and shapes."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from dsa_runtime.arguments import INDEX_DTYPES, as_tensor, check_integer
from dsa_runtime.config.limits import MAX_COLUMNS, MAX_K, SCORE_DTYPES, TIE_BREAKS
from dsa_runtime.errors import ArgumentError
from dsa_runtime.topk.overlap import overlaps, overlaps_itself


class IndexMap(NamedTuple):
    """How positions become output indices: PAGED with `page_table`, RAGGED with `offsets`."""

    page_table: Tensor | None = None
    page_size: int = 64
    table_rows: Tensor | None = None
    offsets: Tensor | None = None

    @property
    def is_identity(self) -> bool:
        return self.page_table is None and self.offsets is None

    def take(self, rows: slice) -> "IndexMap":
        """The mapping of some rows, as views."""
        table, page_size, table_rows, offsets = self
        if table_rows is None:
            table = _take(table, rows)
        return IndexMap(table, page_size, _take(table_rows, rows), _take(offsets, rows))

    def cut(self, lengths: Tensor) -> Tensor:
        """Clamp `lengths` to what the page table covers. A row outside the table becomes empty."""
        table, page_size, table_rows, _ = self
        if table is None:
            return lengths
        lengths = lengths.clamp(max=min(table.shape[1] * page_size, torch.iinfo(lengths.dtype).max))
        if table_rows is None:
            return lengths
        return lengths.masked_fill_((table_rows < 0) | (table_rows >= len(table)), 0)

    def apart_from(self, out: Tensor) -> "IndexMap":
        """Return the mapping, as a copy if writing to `out` could change it."""
        table, page_size, table_rows, offsets = self
        if not overlaps(out, (table, table_rows, offsets)):
            return self
        table, table_rows, offsets = (
            None if each is None else each.clone() for each in (table, table_rows, offsets)
        )
        return IndexMap(table, page_size, table_rows, offsets)


UNMAPPED = IndexMap()
OUT_PLACE = 3
"""The index of `out` in `Selection.tensors`."""


class Rules(NamedTuple):
    """What decides a selection besides scores and windows. `select_topk` documents each field."""

    k: int
    tie_break: str | None
    keep_first: int
    keep_last: int

    @property
    def free(self) -> int:
        """How many of a long row's k positions are selected by score, and not forced."""
        return self.k - self.keep_first - self.keep_last

    def describe(self) -> str:
        keep = f"({self.keep_first}, {self.keep_last})"
        return f"tie_break={self.tie_break or 'small'}, keep={keep}"


class Selection(NamedTuple):
    """The arguments of one selection; `select_topk` documents each."""

    scores: Tensor
    lengths: Tensor | None
    k: int
    row_starts: Tensor | None = None
    tie_break: str | None = None
    keep_first: int = 0
    keep_last: int = 0
    mapping: IndexMap = UNMAPPED
    mapped_later: IndexMap = UNMAPPED
    """Set in place of `mapping` to write positions, yet keep windows inside this page table."""

    @classmethod
    def of(cls, tensors: Any, numbers: list[Any]) -> "Selection":
        """Rebuild a request from its `tensors` and `numbers`. It applies its mapping."""
        scores, lengths, row_starts, _, table, table_rows, offsets = tensors
        k, tie_break, first, last, page_size, *_ = numbers  # a memo may have appended to them
        mapping = UNMAPPED
        if table is not None or table_rows is not None or offsets is not None:
            mapping = IndexMap(table, page_size, table_rows, offsets)
        return cls(scores, lengths, k, row_starts, tie_break, first, last, mapping)

    @property
    def rules(self) -> Rules:
        return Rules(self.k, self.tie_break, self.keep_first, self.keep_last)

    @property
    def bounds(self) -> IndexMap:
        """The mapping whose page table a window may not leave."""
        return self.mapping if self.mapped_later is UNMAPPED else self.mapped_later

    def unmapped(self) -> "Selection":
        """The same request, but writing positions and leaving the mapping for later."""
        if self.mapping is UNMAPPED:
            return self
        return Selection(*self[:-2], UNMAPPED, self.mapping)

    def take(self, rows: slice) -> "Selection":
        """The request for some rows, as views. It has no `mapped_later`."""
        return self._replace(
            scores=self.scores[rows],
            lengths=_take(self.lengths, rows),
            row_starts=_take(self.row_starts, rows),
            mapping=self.mapping if self.mapping is UNMAPPED else self.mapping.take(rows),
        )

    def tensors(self, out: Tensor | None) -> tuple[Tensor | None, ...]:
        """Return every tensor that is read or written, in the order of `TopkTensors`."""
        scores, lengths, _, row_starts, _, _, _, mapping, later = self
        table, _, table_rows, _ = mapping if later is UNMAPPED else later
        return scores, lengths, row_starts, out, table, table_rows, mapping.offsets

    def numbers(self) -> list[Any]:
        """The other arguments, as `numbers_of` lists them."""
        _, _, k, _, tie_break, first, last, mapping, later = self
        maps = later is UNMAPPED
        return numbers_of(k, tie_break, first, last, (mapping if maps else later).page_size, maps)


def numbers_of(
    k: int, tie_break: object, first: int, last: int, page_size: int, maps: bool
) -> list[Any]:
    """The settings in a layout. 8.0 and True equal integers but are refused, so types count."""
    return [
        k,
        tie_break,
        first,
        last,
        page_size,
        maps,
        type(k),
        type(first),
        type(last),
        type(page_size),
    ]


def check_selection(request: Selection) -> Selection:
    """Refuse wrong types, shapes, dtypes and devices. Return plain tensors and integers."""
    scores, lengths, k, row_starts, tie_break, first, last, mapping, later = request
    scores = _check_scores(scores)
    rows, device = scores.shape[0], scores.device
    k, first, last = check_rules(k, tie_break, first, last)
    if lengths is not None:
        lengths = check_per_row("lengths", lengths, rows, device)
    if row_starts is not None:
        row_starts = check_per_row("row_starts", row_starts, rows, device)
    if mapping is not UNMAPPED:
        mapping = check_mapping(mapping, rows, device)
    if later is not UNMAPPED:
        later = check_mapping(later, rows, device)
    return Selection(scores, lengths, k, row_starts, tie_break, first, last, mapping, later)


def check_rules(k: int, tie_break: object, keep_first: int, keep_last: int) -> tuple[int, int, int]:
    """Refuse wrong rules, and return `k`, `keep_first` and `keep_last` as plain integers."""
    k = check_integer("k", k, 1, MAX_K)
    if tie_break is not None and tie_break not in TIE_BREAKS:
        raise ArgumentError(f"tie_break must be 'small', 'large' or None, got {tie_break!r}")
    first = check_integer("keep_first", keep_first, 0, MAX_K)
    last = check_integer("keep_last", keep_last, 0, MAX_K)
    if first + last > k:
        raise ArgumentError(f"keep_first={first} and keep_last={last} count within k, but k={k}")
    return k, first, last


def check_mapping(mapping: IndexMap, rows: int, device: torch.device) -> IndexMap:
    """Refuse a mapping that does not fit `rows` rows on `device`. No tensor's values are read."""
    table, page_size, table_rows, offsets = mapping
    page_size = check_integer("page_size", page_size, 1, MAX_COLUMNS)
    if offsets is not None:
        if table is not None:
            raise ArgumentError("page_table (PAGED) and offsets (RAGGED) exclude each other")
        offsets = check_per_row("offsets", offsets, rows, device)
    if table is None:
        if table_rows is not None:
            raise ArgumentError("table_rows picks rows of page_table, but page_table is None")
        return IndexMap(None, page_size, None, offsets)
    table = _check_indices("page_table", table, device)
    if table.dim() != 2:
        raise ArgumentError(f"page_table must have shape [tables, pages], got {list(table.shape)}")
    if table_rows is not None:
        table_rows = check_per_row("table_rows", table_rows, rows, device)
    elif table.shape[0] < rows:
        raise ArgumentError(
            f"page_table has shape {list(table.shape)}, too few rows for {rows} rows of scores; "
            "pass table_rows if rows share a table"
        )
    return IndexMap(table, page_size, table_rows)


def prepare_output(out: Tensor | None, rows: int, k: int, device: torch.device) -> Tensor:
    """Return `out` once checked, or a new int32 `[rows, k]` tensor."""
    if out is None:
        return torch.empty(rows, k, dtype=torch.int32, device=device)
    out = _check_on("out", as_tensor("out", out, written=True), device)
    if out.dtype != torch.int32:
        raise ArgumentError(f"out must be int32, got {out.dtype}")
    if out.shape != (rows, k):
        raise ArgumentError(f"out must have shape [{rows}, {k}], got {list(out.shape)}")
    if not out.is_contiguous() and overlaps_itself(out):
        raise ArgumentError(f"out has strides {out.stride()}, so its entries share memory")
    return out


def check_per_row(name: str, given: Tensor, rows: int, device: torch.device) -> Tensor:
    values = _check_indices(name, given, device)
    if values.shape != (rows,):
        raise ArgumentError(
            f"{name} must have shape [{rows}], one entry a row, got {list(values.shape)}"
        )
    return values


def _check_scores(given: Tensor) -> Tensor:
    scores = as_tensor("scores", given)
    if scores.dim() != 2:
        raise ArgumentError(f"scores must have shape [rows, cols], got {list(scores.shape)}")
    if scores.dtype not in SCORE_DTYPES:
        raise ArgumentError(f"scores must be float32, bfloat16 or float16, got {scores.dtype}")
    if not (scores.is_cuda or scores.is_cpu):
        raise ArgumentError(f"scores must be on the CPU or a CUDA device, got {scores.device}")
    rows, cols = scores.shape
    if cols > MAX_COLUMNS:
        raise ArgumentError(f"scores may have at most {MAX_COLUMNS} columns, got {cols}")
    if scores.stride()[1] != 1 and cols > 1 and rows > 0:
        raise ArgumentError(
            f"scores must be contiguous in its last dimension, got strides {scores.stride()}; "
            "call .contiguous()"
        )
    return scores


def _check_on(name: str, values: Tensor, device: torch.device) -> Tensor:
    if values.device != device:
        raise ArgumentError(f"{name} is on {values.device}, but the selection runs on {device}")
    return values


def _check_indices(name: str, given: Tensor, device: torch.device) -> Tensor:
    values = _check_on(name, as_tensor(name, given), device)
    if values.dtype not in INDEX_DTYPES:
        raise ArgumentError(f"{name} must be int32 or int64, got {values.dtype}")
    return values


def _take(values: Tensor | None, rows: slice) -> Tensor | None:
    return None if values is None else values[rows]
