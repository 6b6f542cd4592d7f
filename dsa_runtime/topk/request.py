"""What a caller asks for, and the checks that it passes before any backend sees it."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dsa_runtime.arguments import INDEX_DTYPES, check_integer
from dsa_runtime.errors import ArgumentError
from dsa_runtime.settings.limits import MAX_COLUMNS, MAX_K, SCORE_DTYPES, TIE_BREAKS

_INT32_MAX = 2**31 - 1


class IndexMap(NamedTuple):
    """How positions become output indices: PAGED with `page_table`, RAGGED with `offsets`."""

    page_table: Tensor | None = None
    page_size: int = 64
    table_rows: Tensor | None = None
    offsets: Tensor | None = None

    @property
    def is_identity(self) -> bool:
        return self.page_table is None and self.offsets is None


UNMAPPED = IndexMap()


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


def check_selection(request: Selection) -> None:
    """Refuse wrong types, shapes, dtypes, devices and numbers. Reads no tensor's values."""
    scores, lengths, k, row_starts, tie_break, keep_first, keep_last, mapping = request
    rows = _check_scores(scores)
    device = scores.device
    check_integer("k", k, 1, MAX_K)
    if lengths is not None:
        check_per_row("lengths", lengths, rows, device)
    if row_starts is not None:
        check_per_row("row_starts", row_starts, rows, device)
    if tie_break is not None and tie_break not in TIE_BREAKS:
        raise ArgumentError(f"tie_break must be 'small', 'large' or None, got {tie_break!r}")
    check_integer("keep_first", keep_first, 0, MAX_K)
    check_integer("keep_last", keep_last, 0, MAX_K)
    if keep_first + keep_last > k:
        raise ArgumentError(
            f"keep_first={keep_first} and keep_last={keep_last} count within k, but k={k}"
        )
    check_mapping(mapping, rows, device)


def check_mapping(mapping: IndexMap, rows: int, device: torch.device) -> None:
    """Refuse a mapping that does not fit `rows` rows on `device`. Reads no tensor's values."""
    table, page_size, table_rows, offsets = mapping
    check_integer("page_size", page_size, 1, MAX_COLUMNS)
    if offsets is not None:
        if table is not None:
            raise ArgumentError("page_table (PAGED) and offsets (RAGGED) exclude each other")
        check_per_row("offsets", offsets, rows, device)
    if table is None:
        if table_rows is not None:
            raise ArgumentError("table_rows picks rows of page_table, but page_table is None")
        return
    _check_indices("page_table", table, device)
    if table.dim() != 2:
        raise ArgumentError(f"page_table must have shape [tables, pages], got {list(table.shape)}")
    if table_rows is not None:
        check_per_row("table_rows", table_rows, rows, device)
    elif table.shape[0] < rows:
        raise ArgumentError(
            f"page_table has shape {list(table.shape)}, too few rows for {rows} rows of scores; "
            "pass table_rows if rows share a table"
        )


def prepare_output(out: Tensor | None, rows: int, k: int, device: torch.device) -> Tensor:
    """Return `out` once checked, or a new int32 `[rows, k]` tensor."""
    if out is None:
        return torch.empty(rows, k, dtype=torch.int32, device=device)
    _check_tensor("out", out, device)
    if out.dtype != torch.int32:
        raise ArgumentError(f"out must be int32, got {out.dtype}")
    if out.shape != (rows, k):
        raise ArgumentError(f"out must have shape [{rows}, {k}], got {list(out.shape)}")
    if not out.is_contiguous() and _overlaps_itself(out):
        raise ArgumentError(f"out has strides {out.stride()}, so its entries share memory")
    return out


def check_per_row(name: str, values: Tensor, rows: int, device: torch.device) -> None:
    _check_indices(name, values, device)
    if values.shape != (rows,):
        raise ArgumentError(
            f"{name} must have shape [{rows}], one entry a row, got {list(values.shape)}"
        )


def check_host_values(request: Selection) -> None:
    """Refuse windows that leave their row or page table. For CPU tensors, where it is cheap."""
    # In NumPy, whose calls on a few numbers cost a fraction of torch's.
    rows, cols = request.scores.shape
    plain = request.row_starts is None and request.mapping.is_identity
    if plain and (request.lengths is None or request.lengths.numpy().max(initial=0) <= cols):
        return  # the usual request, for which the longest window decides
    starts = np.zeros(rows, np.int64) if request.row_starts is None else _int64(request.row_starts)
    lengths = cols - starts if request.lengths is None else _int64(request.lengths)
    live = (lengths > 0) | (request.lengths is None)
    if (row := _first(live & ((starts < 0) | (starts > cols)))) is not None:
        raise ArgumentError(
            f"row_starts[{row}] = {int(starts[row])} is outside scores' {cols} columns"
        )
    if (row := _first(live & (lengths > cols - starts))) is not None:
        raise ArgumentError(
            f"lengths[{row}] = {int(lengths[row])} from column {int(starts[row])} "
            f"runs past scores' {cols} columns"
        )
    check_host_mapping(request.mapping, lengths)


def check_host_mapping(mapping: IndexMap, lengths: Tensor | NDArray[np.int64]) -> None:
    """Refuse a CPU mapping that cannot give an int32 index for positions below `lengths`."""
    if mapping.is_identity:
        return
    table, page_size, table_rows, offsets = mapping
    lengths = _int64(lengths)
    live = lengths > 0
    if offsets is not None:
        outside = (_int64(offsets) < 0) | (_int64(offsets) > _INT32_MAX + 1 - lengths)
        if (row := _first(live & outside)) is not None:
            raise ArgumentError(
                f"offsets[{row}] = {int(offsets[row])} gives indices outside 0 to {_INT32_MAX}"
            )
    if table is None:
        return
    tables, pages = table.shape
    owners = np.arange(len(lengths)) if table_rows is None else _int64(table_rows)
    if (row := _first(live & ((owners < 0) | (owners >= tables)))) is not None:
        raise ArgumentError(
            f"table_rows[{row}] = {int(owners[row])} is outside page_table's {tables} rows"
        )
    if (row := _first(lengths > pages * page_size)) is not None:
        raise ArgumentError(
            f"lengths[{row}] = {int(lengths[row])} runs past page_table's {pages} pages "
            f"of page_size={page_size}"
        )
    # Engines leave anything in a table's unused tail, so only pages inside a window count.
    used = pages_in_windows(table, page_size, owners, lengths)
    entries = table.numpy()
    unusable = used & ((entries < 0) | (entries > (_INT32_MAX + 1) // page_size - 1))
    if (entry := _first(unusable.flatten())) is not None:
        owner, page = divmod(entry, pages)
        raise ArgumentError(
            f"page_table[{owner}, {page}] = {int(table[owner, page])} lies inside a window "
            f"and gives indices outside 0 to {_INT32_MAX}"
        )


def pages_in_windows(
    table: Tensor,
    page_size: int,
    table_rows: Tensor | NDArray[np.int64] | None,
    lengths: Tensor | NDArray[np.int64],
) -> NDArray[np.bool_]:
    """A mask of the entries of a CPU page table that some row's window reaches."""
    (tables, pages), lengths = table.shape, _int64(lengths)
    owners = np.arange(len(lengths)) if table_rows is None else _int64(table_rows)
    reach, live = np.zeros(tables, np.int64), lengths > 0
    np.maximum.at(reach, owners[live], lengths[live])
    return np.arange(pages) * page_size < reach[:, None]


def _check_scores(scores: Tensor) -> int:
    if not isinstance(scores, Tensor):
        raise ArgumentError(f"scores must be a tensor, got {type(scores).__name__}")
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
    return rows


def _check_tensor(name: str, values: Tensor, device: torch.device) -> None:
    if not isinstance(values, Tensor):
        raise ArgumentError(f"{name} must be a tensor, got {type(values).__name__}")
    if values.device != device:
        raise ArgumentError(f"{name} is on {values.device}, but the selection runs on {device}")


def _check_indices(name: str, values: Tensor, device: torch.device) -> None:
    _check_tensor(name, values, device)
    if values.dtype not in INDEX_DTYPES:
        raise ArgumentError(f"{name} must be int32 or int64, got {values.dtype}")


def _overlaps_itself(matrix: Tensor) -> bool:
    (rows, cols), (down, across) = matrix.shape, matrix.stride()
    if rows == 1 or cols == 1:
        return (down if cols == 1 else across) == 0
    return min(down, across) == 0 or (down < cols * across and across < rows * down)


def _int64(values: Tensor | NDArray[np.int64]) -> NDArray[np.int64]:
    return np.asarray(values.numpy() if isinstance(values, Tensor) else values, np.int64)


def _first(mask: NDArray[np.bool_]) -> int | None:
    return int(mask.argmax()) if np.count_nonzero(mask) else None
