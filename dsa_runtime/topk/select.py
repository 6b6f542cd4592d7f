"""`select_topk`: one selection in one process, called directly or as a torch operator."""

from typing import Any

import torch
from torch import Tensor

from dsa_runtime.errors import ArgumentError
from dsa_runtime.topk.base import Backend
from dsa_runtime.topk.registry import default_backend
from dsa_runtime.topk.request import (
    IndexMap,
    Selection,
    check_host_values,
    check_selection,
    prepare_output,
)

_REMEMBERED_LAYOUTS = 1024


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
        lengths: `[rows]` window lengths; zero or less is an empty row. None: to the row's end.
        k: from 1 to 8,192.
        row_starts: `[rows]` first column of each window. None: column 0.
        tie_break: "small" or "large", the position that wins among equal scores. None is
            "small" for the native backend and the library's own way for the others.
        backend: a registered name or, outside `torch.compile`, a backend instance.
        out: int32 `[rows, k]` to write into.
        keep_first: positions at the window's start that are always taken, within `k`.
        keep_last: the same, at the window's end.
        page_table: `[tables, pages]`; position p becomes
            `page_table[table_rows[r], p // page_size] * page_size + p % page_size` (PAGED).
        page_size: tokens in a page.
        table_rows: `[rows]` row of `page_table` that each row uses. None: its own.
        offsets: `[rows]`; position p becomes `p + offsets[r]` (RAGGED).

    Returns:
        int32 `[rows, k]`: the best `min(length, k)` positions counted from the window's start,
        ascending, then mapped, then -1.

    Raises:
        DSAError: an argument is wrong. A window that leaves its row or page table is refused on
            the CPU; on a GPU, where a check would stall the stream, it is cut to fit.
    """
    mapping = IndexMap(page_table, page_size, table_rows, offsets)
    if torch.compiler.is_compiling():
        if not isinstance(backend, str):
            raise ArgumentError("under torch.compile, backend must be a registered name")
        given = (scores.detach(), lengths, k, row_starts, tie_break, backend, keep_first, keep_last)
        if out is None:
            out = torch.ops.dsa_runtime.select_topk(*given, *mapping)
        else:
            torch.ops.dsa_runtime.select_topk_into(out, *given, *mapping)
        return out
    request = Selection(scores, lengths, k, row_starts, tie_break, keep_first, keep_last, mapping)
    chosen = backend if isinstance(backend, Backend) else default_backend(backend)
    return run_selection(chosen, request, out)


def run_selection(backend: Backend, request: Selection, out: Tensor | None = None) -> Tensor:
    """Check `request` and `out`, and have `backend` select.

    An engine makes the same call in every layer. So on a GPU a layout that has passed the checks
    is remembered with its native launch, which saves about a third of the host's time.
    """
    scores, known = request.scores, backend._specialised
    layout = select = None
    try:
        if known is not None and scores.is_cuda:
            select = known.get(layout := _layout(request, out))
    except (AttributeError, TypeError, RuntimeError):
        layout = None  # the checks will name the argument
    if select is None:
        check_selection(request)
        out = prepare_output(out, scores.shape[0], request.k, scores.device)
        if out.shape[0] == 0:
            return out
        if known is None or layout is None:
            select = backend.select
            if scores.is_cpu:
                check_host_values(request)
        else:
            if len(known) >= _REMEMBERED_LAYOUTS:
                known.clear()
            select = known[layout] = backend._specialise(request, out)
    elif out is None:
        out = torch.empty(scores.shape[0], request.k, dtype=torch.int32, device=scores.device)
    select(request, out)
    return out


def _layout(request: Selection, out: Tensor | None) -> tuple[object, ...]:
    """All that the checks and a launch depend on, other than addresses."""
    scores, lengths, k, row_starts, tie_break, first, last, mapping = request
    table, page_size, table_rows, offsets = mapping
    # 8.0 and True equal integers, and are refused.
    types = (type(k), type(first), type(last), type(page_size))
    layout: list[object] = [k, tie_break, first, last, page_size, types, scores.data_ptr() & 15]
    for each in (scores, lengths, row_starts, table, table_rows, offsets, out):
        layout.append(
            None if each is None else (each.shape, each.stride(), each.dtype, each.device)
        )
    return tuple(layout)


# The operators that a compiled graph holds. Eager calls go around them, because torch's
# dispatcher would cost as much host time as the rest of the call.
_ARGUMENTS = (
    "Tensor scores, Tensor? lengths, SymInt k, Tensor? row_starts=None, str? tie_break=None, "
    "str backend='native', SymInt keep_first=0, SymInt keep_last=0, Tensor? page_table=None, "
    "SymInt page_size=64, Tensor? table_rows=None, Tensor? offsets=None"
)


def _into(out: Tensor, *arguments: Any) -> None:
    backend, request = _unpack(*arguments)
    run_selection(default_backend(backend), request, out)


def _returning(*arguments: Any) -> Tensor:
    backend, request = _unpack(*arguments)
    return run_selection(default_backend(backend), request)


def _shape_only(*arguments: Any) -> Tensor:
    _, request = _unpack(*arguments)
    check_selection(request)
    return prepare_output(None, request.scores.shape[0], request.k, request.scores.device)


def _unpack(
    scores: Tensor,
    lengths: Tensor | None,
    k: int,
    row_starts: Tensor | None = None,
    tie_break: str | None = None,
    backend: str = "native",
    keep_first: int = 0,
    keep_last: int = 0,
    *mapping: Any,
) -> tuple[str, Selection]:
    """The dispatcher leaves out trailing arguments that have their default."""
    forced = (keep_first, keep_last)
    return backend, Selection(
        scores, lengths, k, row_starts, tie_break, *forced, IndexMap(*mapping)
    )


torch.library.custom_op(
    "dsa_runtime::select_topk", _returning, mutates_args=(), schema=f"({_ARGUMENTS}) -> Tensor"
).register_fake(_shape_only)
torch.library.custom_op(
    "dsa_runtime::select_topk_into",
    _into,
    mutates_args=("out",),
    schema=f"(Tensor(a!) out, {_ARGUMENTS}) -> ()",
)
