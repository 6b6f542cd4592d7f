"""`Selector`: chooses the columns for each indexer call of an attached transformers model.

Under `torch.compile` or a tracer, selecting, replaying and recording are one custom operator, so
that they run at every call. Our other calls with state must break the graph, but this one need not:
each layer needs the result of the layer before, which fixes the order of the calls. A model that
compiles with `fullgraph=True` therefore still does once it is attached.
"""

import functools
import itertools
import weakref
from collections.abc import Callable, Collection
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from dsa_runtime.adapters.trainers.blocks import Blocks
from dsa_runtime.adapters.trainers.layout import TokenLayout
from dsa_runtime.adapters.trainers.recomputation import LayerCall, lost_replay, may_be_checkpointed
from dsa_runtime.adapters.transformers.indexer_call import IndexerCall
from dsa_runtime.adapters.transformers.layout import (
    CountedLayout,
    MaskedLayout,
    check_separated,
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
    first_tokens: Tensor | None


class Selector:
    """`is_collective` says that `select` talks to other ranks."""

    def __init__(
        self,
        select: Select,
        is_collective: bool,
        model: ModelDescription,
        blocks: Blocks,
        pad_ids: Collection[int],
    ) -> None:
        self._select, self._is_collective = select, is_collective
        self._model, self._blocks, self._pad_ids = model, blocks, pad_ids
        self._number = next(_NUMBERS)
        _SELECTORS[self._number] = self

    def columns(
        self,
        call: IndexerCall,
        token_ids: Tensor | None,
        first_tokens: Tensor | None,
        scores: Tensor,
        k: int,
    ) -> Tensor:
        """`[..., k]` columns, in place of the `topk` of `scores`.

        `token_ids` and `first_tokens` are `[batch, queries]`, as in `ModelInputs`.
        """
        compiling, thread = torch.compiler.is_compiling(), self._blocks.thread
        # A graph is not told if it is checkpointed, but a step of generation never is.
        may_repeat = not call.is_generating if compiling else may_be_checkpointed()
        inputs = call.mask, call.counts, call.hidden, call.marker, token_ids, first_tokens
        scored = _Scored(call.layer, k, may_repeat, scores, *inputs)
        if not is_traced():
            return self._columns(scored)
        on_host = may_repeat or self._is_collective or thread.recording or thread.replaying
        operator = _columns_on_host if on_host else _columns_on_device
        plain = [
            each.detach() if compiling and isinstance(each, Tensor) else each for each in scored
        ]
        columns: Tensor = operator(self._number, *plain)
        return columns

    def _columns(self, scored: _Scored) -> Tensor:
        call = LayerCall(scored.layer, scored.marker, scored.scores, scored.hidden)
        may_repeat = scored.may_repeat and not torch.is_inference_mode_enabled()
        own, layout = functools.partial(self._own, scored), functools.partial(self._layout, scored)
        replays = self._blocks.replays_for(call, may_repeat)
        columns, *others = (
            _without_padding(scored, self._blocks.select(call, replay, own, layout), replay)
            for replay in replays
        )
        # If several forward calls look like this one, they must all have attended alike.
        if not all(torch.equal(columns, other) for other in others):
            raise lost_replay(call.layer)
        return torch.unflatten(columns, 0, scored.scores.shape[:-1])

    def _layout(self, call: _Scored) -> TokenLayout:
        layout: TokenLayout
        if call.counts is None:
            layout = MaskedLayout(call.scores, call.mask)
        else:
            layout = CountedLayout(call.scores, call.counts, self._model)
        # A multimodal wrapper may hand its text model other tokens than it was given.
        ids, first_tokens = (
            each.flatten().cpu()
            if each is not None and each.numel() == len(layout.owners)
            else None
            for each in (call.token_ids, call.first_tokens)
        )
        if first_tokens is not None:
            check_separated(layout, first_tokens)
        layout.token_ids, layout.pad_ids = ids, self._pad_ids
        layout.is_decode_step = call.scores.shape[-2] == 1
        return layout

    def _own(self, call: _Scored, rows: Tensor | None) -> Tensor:
        """The best columns: visible ones in ascending order, masked ones, then -1 up to our k."""
        scores, k = call.scores.flatten(0, -2), call.k
        visible = visible_keys(call.scores, call.mask).flatten(0, -2)
        if rows is not None:
            scores, visible = scores[rows], visible[rows]
        # A short batch asks for all of its keys, and a backend may have no k but the model's.
        asked = max(k, self._model.k) if k == scores.shape[1] else k
        phase = "decode" if call.scores.shape[-2] == 1 else "prefill"
        columns = self._select(scores, asked, phase)[:, :k].long()
        masked = ~visible.gather(1, columns)
        columns = columns.gather(1, masked.byte().argsort(dim=1, stable=True))
        return pad(columns, (0, self._model.k - k), value=-1) if k < self._model.k else columns


def _without_padding(call: _Scored, indices: Tensor, replay: object) -> Tensor:
    """`topk` returns no -1: a replayed row with fewer than k keys repeats a masked column."""
    columns = indices[:, : call.k].long().contiguous()
    if replay is not None and call.k and len(short := (columns[:, -1] < 0).nonzero()[:, 0]):
        masked = ~visible_keys(call.scores, call.mask).flatten(0, -2)[short]
        columns[short] = columns[short].where(columns[short] >= 0, masked.byte().argmax(1, True))
    return columns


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
        "Tensor? counts, Tensor hidden, Tensor marker, Tensor? token_ids, "
        "Tensor? first_tokens) -> Tensor"
    )
    torch.library.define(f"dsa_runtime::{name}", schema, tags=tags)
    torch.library.impl(f"dsa_runtime::{name}", "default", run)
    torch.library.register_fake(f"dsa_runtime::{name}", shape_only)
    operator: Callable[..., Tensor] = getattr(torch.ops.dsa_runtime, name).default
    return operator


_columns_on_device = _define("attached_columns", ())
# Replaying a CUDA graph runs no Python, so this operator must stay out of CUDA graphs.
# torch 2.6 has no tag for that.
_columns_on_host = _define(
    "attached_columns_on_host",
    (torch.Tag.cudagraph_unsafe,) if hasattr(torch.Tag, "cudagraph_unsafe") else (),
)
