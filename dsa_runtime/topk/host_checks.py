"""Checks of the values inside CPU tensors. On a GPU, looking at them would stall the stream."""

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from dsa_runtime.errors import ArgumentError
from dsa_runtime.topk.request import IndexMap, Selection

_INT32_MAX = 2**31 - 1


def check_host_values(request: Selection) -> None:
    """Refuse windows that leave their row or page table."""
    # These checks use NumPy, whose calls on a few numbers cost a fraction of torch's.
    rows, cols = request.scores.shape
    plain = request.row_starts is None and request.bounds.is_identity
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
    check_host_mapping(request.bounds, lengths)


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


def check_inside(origin: str, positions: Tensor, lengths: Tensor) -> None:
    """Refuse `[rows, k]` positions that are neither in their row's window nor -1."""
    outside = (positions < -1) | (positions >= lengths.clamp(min=0)[:, None])
    if outside.any():
        row, column = outside.nonzero()[0].tolist()
        raise ArgumentError(
            f"{origin} {int(positions[row, column])} for row {row}, whose window has "
            f"{int(lengths[row])} positions; count from the window's start, and pad with -1"
        )


def pages_in_windows(
    table: Tensor,
    page_size: int,
    table_rows: Tensor | NDArray[np.int64] | None,
    lengths: Tensor | NDArray[np.int64],
) -> NDArray[np.bool_]:
    """Return a mask of the entries of a CPU page table that some row's window reaches."""
    (tables, pages), lengths = table.shape, _int64(lengths)
    owners = np.arange(len(lengths)) if table_rows is None else _int64(table_rows)
    reach, live = np.zeros(tables, np.int64), lengths > 0
    np.maximum.at(reach, owners[live], lengths[live])
    return np.arange(pages) * page_size < reach[:, None]


def _int64(values: Tensor | NDArray[np.int64]) -> NDArray[np.int64]:
    return np.asarray(values.numpy() if isinstance(values, Tensor) else values, np.int64)


def _first(mask: NDArray[np.bool_]) -> int | None:
    return int(mask.argmax()) if np.count_nonzero(mask) else None
