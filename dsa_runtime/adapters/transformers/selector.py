"""`Selector`: chooses the columns for each indexer call of an attached model.

It selects, replaces the result while a replay block is open, and keeps it while a record block is.
Under `torch.compile` or a tracer all of that is one operator, so it runs at every call. Unlike our
other calls with state, it can stay in the graph: each layer needs the one before, which fixes their
order, and a model that compiles with `fullgraph=True` still does once it is attached.
"""

import itertools
import weakref
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from dsa_runtime.adapters.trainers.recomputation import (
    ForwardCalls,
    Replayed,
    in_backward,
    lost_replay,
    may_be_checkpointed,
)
from dsa_runtime.adapters.transformers import replaying
from dsa_runtime.adapters.transformers.batch_recorder import BatchRecorder
from dsa_runtime.adapters.transformers.indexer_call import IndexerCall
from dsa_runtime.adapters.transformers.token_positions import (
    CountedRows,
    MaskedRows,
    QueryRows,
    visible_keys,
)
from dsa_runtime.errors import ArgumentError
from dsa_runtime.models.description import ModelDescription
from dsa_runtime.tracing import is_traced

Select = Callable[[Tensor, int, str], Tensor]
"""From `[rows, keys]` scores, k and the phase to `[rows, k]` columns."""

# An operator takes no objects, so a compiled graph names its selector by number.
_SELECTORS: "weakref.WeakValueDictionary[int, Selector]" = weakref.WeakValueDictionary()
_NUMBERS = itertools.count()


class _Scored(NamedTuple):
    """An indexer call as it reaches `topk`, in types that an operator takes."""

    layer: int
    k: int
    may_repeat: bool
    """Whether backward may run this call again."""
    scores: Tensor
    mask: Tensor | None
    counts: Tensor | None
    hidden: Tensor
    marker: Tensor
    token_ids: Tensor | None


class Selector:
    """`collective` says that `select` talks to other ranks."""

    def __init__(self, select: Select, model: ModelDescription, collective: bool) -> None:
        self._select, self._model = select, model
        self._collective, self.calls = collective, ForwardCalls()
        self._number = next(_NUMBERS)
        _SELECTORS[self._number] = self
        self.recorder: BatchRecorder | None = None
        self.replayed: Replayed = None
        # Compiled code reads these two and not the two above, or each block would recompile it.
        self.recording = self.replaying = False
        self.token_ids: Tensor | None = None
        """`[batch, queries]`, during a forward pass that is recorded or replayed."""

    def columns(self, call: IndexerCall, scores: Tensor, k: int) -> Tensor:
        """`[..., k]` columns, in place of the `topk` of `scores`."""
        compiling = torch.compiler.is_compiling()
        # A graph is not told if it is checkpointed, but a step of generation never is.
        may_repeat = not call.is_generating if compiling else may_be_checkpointed()
        inputs = call.mask, call.counts, call.hidden, call.marker
        scored = _Scored(call.layer, k, may_repeat, scores, *inputs, self.token_ids)
        if not is_traced():
            return self._columns(scored)
        on_host = may_repeat or self._collective or self.recording or self.replaying
        operator = _columns_on_host if on_host else _columns_on_device
        plain = [
            each.detach() if compiling and isinstance(each, Tensor) else each for each in scored
        ]
        columns: Tensor = operator(self._number, *plain)
        return columns

    def _columns(self, call: _Scored) -> Tensor:
        if in_backward():
            return self._repeat(call)
        columns, replayed = self._own_columns(call), self.replayed
        if replayed is not None or self.recorder is not None:
            rows, ids = self._rows(call), call.token_ids
            # A wrapper may hand its text model other tokens than it was given.
            ids = ids.flatten().cpu() if ids is not None and ids.numel() == len(columns) else None
            if replayed is not None:
                self.calls.has_replayed = True
                if ids is not None:
                    replaying.check_tokens(replayed, rows, ids)
                columns = replaying.replay(replayed, call.layer, rows, columns)
            if self.recorder is not None:
                self.recorder.write(call.layer, rows, columns, call.hidden.flatten(0, 1), ids)
        if call.may_repeat and not torch.is_inference_mode_enabled():
            self.calls.note(call.layer, call.scores, call.marker, call.hidden, replayed)
        return torch.unflatten(columns, 0, call.scores.shape[:-1])

    def _repeat(self, call: _Scored) -> Tensor:
        """If several forward calls look like this one, they must all have attended alike."""
        own = self._own_columns(call)
        first, *others = (
            own
            if replayed is None
            else replaying.replay(replayed, call.layer, self._rows(call), own)
            for replayed in self.calls.recall(call.layer, call.scores, call.marker, self.replayed)
        )
        if not all(torch.equal(first, other) for other in others):
            raise lost_replay(call.layer)
        return torch.unflatten(first, 0, call.scores.shape[:-1])

    def _rows(self, call: _Scored) -> QueryRows:
        if call.counts is None:
            return MaskedRows(call.scores, call.mask)
        return CountedRows(call.scores, call.counts, self._model)

    def _own_columns(self, call: _Scored) -> Tensor:
        """`[rows, k]` columns of the masked scores: the visible ones first, ascending."""
        flat, k = call.scores.flatten(0, -2), call.k
        # A short batch asks for all of its keys, and a backend may have no k but the model's.
        asked = max(k, self._model.k) if k == flat.shape[1] else k
        phase = "decode" if call.scores.shape[-2] == 1 else "prefill"
        columns = self._select(flat, asked, phase)[:, :k].long()
        masked = ~visible_keys(call.scores, call.mask).flatten(0, -2).gather(1, columns)
        return columns.gather(1, masked.byte().argsort(dim=1, stable=True))


def _define(name: str, tags: tuple[torch.Tag, ...]) -> Callable[..., Tensor]:
    def run(selector: int, *call: object) -> Tensor:
        if (found := _SELECTORS.get(selector)) is None:
            raise ArgumentError(
                "this graph was traced from an attached model whose attachment is gone; "
                "attach the model and trace it again"
            )
        return found._columns(_Scored._make(call))

    def shape_only(selector: int, *call: object) -> Tensor:
        scored = _Scored._make(call)
        return scored.scores.new_empty(*scored.scores.shape[:-1], scored.k, dtype=torch.int64)

    schema = (
        "(SymInt selector, SymInt layer, SymInt k, bool may_repeat, Tensor scores, Tensor? mask, "
        "Tensor? counts, Tensor hidden, Tensor marker, Tensor? token_ids) -> Tensor"
    )
    torch.library.define(f"dsa_runtime::{name}", schema, tags=tags)
    torch.library.impl(f"dsa_runtime::{name}", "default", run)
    torch.library.register_fake(f"dsa_runtime::{name}", shape_only)
    operator: Callable[..., Tensor] = getattr(torch.ops.dsa_runtime, name).default
    return operator


_columns_on_device = _define("attached_columns", ())
# Replaying a CUDA graph runs no Python, so this one stays out of them. torch 2.6 has no such tag.
_columns_on_host = _define(
    "attached_columns_on_host",
    (torch.Tag.cudagraph_unsafe,) if hasattr(torch.Tag, "cudagraph_unsafe") else (),
)
