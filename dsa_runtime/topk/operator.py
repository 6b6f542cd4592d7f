"""The operators `dsa_runtime::select_topk` and `select_topk_into`, which traced graphs hold."""

from typing import Any

import torch
from torch import Tensor

from dsa_runtime.arguments import as_tensor
from dsa_runtime.topk.registry import backends_of
from dsa_runtime.topk.request import IndexMap, Selection, check_selection, prepare_output
from dsa_runtime.topk.run import run_selection

_ARGUMENTS = (
    "Tensor scores, Tensor? lengths, SymInt k, Tensor? row_starts=None, str? tie_break=None, "
    "str backend='native', SymInt keep_first=0, SymInt keep_last=0, Tensor? page_table=None, "
    "SymInt page_size=64, Tensor? table_rows=None, Tensor? offsets=None"
)


def call_operator(backend: str, request: Selection, out: Tensor | None) -> Tensor:
    scores, lengths, k, row_starts, tie_break, first, last, mapping, _ = request
    table, page_size, table_rows, offsets = mapping
    arguments = (
        *(as_tensor("scores", scores).detach(), _optional("lengths", lengths), k),
        *(_optional("row_starts", row_starts), tie_break, backend, first, last),
        *(_optional("page_table", table), page_size),
        *(_optional("table_rows", table_rows), _optional("offsets", offsets)),
    )
    if out is None:
        indices: Tensor = torch.ops.dsa_runtime.select_topk(*arguments)
        return indices
    out = as_tensor("out", out, written=True)
    torch.ops.dsa_runtime.select_topk_into(out, *arguments)
    return out


def _optional(name: str, values: Tensor | None) -> Tensor | None:
    return None if values is None else as_tensor(name, values)


def _into(out: Tensor, *arguments: Any) -> None:
    backend, request = _unpack(*arguments)
    run_selection(backends_of(None).named(backend), request, out)


def _returning(*arguments: Any) -> Tensor:
    backend, request = _unpack(*arguments)
    return run_selection(backends_of(None).named(backend), request)


def _shape_only(*arguments: Any) -> Tensor:
    request = check_selection(_unpack(*arguments)[1])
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
    """Rebuild the request. It has defaults because torch's dispatcher omits trailing ones."""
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
