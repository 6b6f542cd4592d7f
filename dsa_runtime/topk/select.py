"""`select_topk`: one selection in one process."""

from torch import Tensor

from dsa_runtime.topk.base import Backend
from dsa_runtime.topk.operator import call_operator
from dsa_runtime.topk.registry import backends_of
from dsa_runtime.topk.request import UNMAPPED, IndexMap, Selection, numbers_of
from dsa_runtime.topk.run import repeat_selection, run_selection
from dsa_runtime.tracing import call_untraced, is_traced, mark_written


def select_topk(
    scores: Tensor,
    lengths: Tensor | None,
    k: int,
    row_starts: Tensor | None = None,
    tie_break: str | None = None,
    backend: str | Backend = "native",
    out: Tensor | None = None,
    keep_first: int = 0,
    keep_last: int = 0,
    page_table: Tensor | None = None,
    page_size: int = 64,
    table_rows: Tensor | None = None,
    offsets: Tensor | None = None,
) -> Tensor:
    """Select the `k` best positions of each row's window.

    Index tensors are int32 or int64, on the device of `scores`. On a GPU the call runs on the
    current stream, never waits for the device, and can be captured in a CUDA graph.

    Args:
        scores: `[rows, cols]`, float32, bfloat16 or float16, contiguous in the last dimension.
        lengths: `[rows]` window lengths; zero or less is an empty row. None runs to the row's end.
        k: from 1 to 8,192.
        row_starts: `[rows]` first column of each window. By default, column 0.
        tie_break: "small" or "large", the position that wins among equal scores. None is
            "small" for the native backend and the library's own way for the others.
        backend: a registered name, or a backend instance.
        out: int32 `[rows, k]` to write into. It may overlap an input.
        keep_first: positions at the window's start that are always taken, within `k`.
        keep_last: the same, at the window's end.
        page_table: `[tables, pages]`; position p becomes
            `page_table[table_rows[r], p // page_size] * page_size + p % page_size` (PAGED).
        page_size: tokens in a page.
        table_rows: `[rows]` row of `page_table` that each row uses. By default, row r uses row r.
        offsets: `[rows]`; position p becomes `p + offsets[r]` (RAGGED).

    Returns:
        int32 `[rows, k]`: the best `min(length, k)` positions counted from the window's start,
        ascending, then mapped, then -1.

    Raises:
        DSAError: an argument is wrong. A window that leaves its row or page table is refused on
            the CPU; on a GPU, where a check would stall the stream, it is cut to fit.
    """
    if not (traced := is_traced()):
        if type(backend) is str or not isinstance(backend, Backend):
            backend = backends_of(None).named(backend)
        tensors = scores, lengths, row_starts, out, page_table, table_rows, offsets
        numbers = numbers_of(k, tie_break, keep_first, keep_last, page_size, True)
        if (indices := repeat_selection(backend, tensors, numbers)) is not None:
            if out is not None:
                mark_written(indices)
            return indices
    mapping = IndexMap(page_table, page_size, table_rows, offsets)
    # torch 2.6 cannot compile a named tuple that is left to its defaults.
    request = Selection(
        scores, lengths, k, row_starts, tie_break, keep_first, keep_last, mapping, UNMAPPED
    )
    if not traced:
        return _select(backend, request, out)
    if isinstance(backend, str):
        return call_operator(backend, request, out)
    return call_untraced(_select, (backend, request, out), {})


def _select(backend: str | Backend, request: Selection, out: Tensor | None) -> Tensor:
    if not isinstance(backend, Backend):
        backend = backends_of(None).named(backend)
    indices = run_selection(backend, request, out)
    if out is not None:
        mark_written(indices)
    return indices
