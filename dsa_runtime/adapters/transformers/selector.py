"""`Selector`: chooses the columns for each indexer call of an attached transformers model.

Under `torch.compile` or a tracer, selecting, replaying and recording are one custom operator, so
that they run at every call. Our other calls with state must break the graph, but this one need not:
each layer needs the result of the layer before, which fixes the order of the calls. A model that
compiles with `fullgraph=True` therefore still does once it is attached.
"""

import contextlib
import functools
import itertools
import weakref
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from dsa_runtime.adapters.trainers.blocks import Blocks
from dsa_runtime.adapters.trainers.layer_replay import LayerReplay
from dsa_runtime.adapters.trainers.layout import TokenLayout
from dsa_runtime.adapters.trainers.recomputation import LayerCall, lost_replay, may_be_checkpointed
from dsa_runtime.adapters.transformers.indexer_call import IndexerCall
from dsa_runtime.adapters.transformers.layout import (
    CountedLayout,
    MaskedLayout,
    check_separated,
    visible_keys,
)
from dsa_runtime.adapters.transformers.partial_scoring import PartialScoring
from dsa_runtime.errors import ArgumentError
from dsa_runtime.models.description import ModelDescription
from dsa_runtime.tracing import is_traced

Select = Callable[[Tensor, int, str], Tensor]
"""From `[rows, keys]` scores, k and the phase to `[rows, k]` columns."""

# An operator takes no objects, so a compiled graph names its selector by number.
_SELECTORS: "weakref.WeakValueDictionary[int, Selector]" = weakref.WeakValueDictionary()
_NUMBERS = itertools.count()


class _Inputs(NamedTuple):
    """What we read of an indexer call, in types that an operator takes."""

    layer: int
    may_repeat: bool
    """Whether backward may run this call again."""
    has_new_cache: bool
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
        pad_ids: Mapping[int, bool],
    ) -> None:
        self._select, self._is_collective = select, is_collective
        self._model, self._blocks, self._pad_ids = model, blocks, pad_ids
        self._number = next(_NUMBERS)
        _SELECTORS[self._number] = self

    def run(
        self,
        call: IndexerCall,
        forward: Callable[..., Any],
        token_ids: Tensor | None,
        first_tokens: Tensor | None,
    ) -> Any:
        """Call an indexer's `forward`, with our columns in place of its `topk`.

        `token_ids` and `first_tokens` are `[batch, queries]`, as in `ModelInputs`.
        """
        # A graph is not told if it is checkpointed, but a step of generation never is.
        compiling = torch.compiler.is_compiling()
        may_repeat = not call.is_generating if compiling else may_be_checkpointed()
        given = call.mask, call.counts, call.hidden, call.marker, token_ids, first_tokens
        inputs = _Inputs(call.layer, may_repeat, call.has_new_cache, *given)
        if is_traced():
            return call.run(forward, functools.partial(self._traced_columns, inputs))
        replays, layout = self._replays(inputs), None
        scoring: Any = contextlib.nullcontext()
        has_mask = inputs.counts is not None or inputs.mask is not None
        if len(replays) == 1 and replays[0] is not None and has_mask:
            layout = self._layout(inputs, None)
            if (rows := replays[0].rows_to_score(layout)) is not None and not rows.all():
                scoring = PartialScoring(rows.view(inputs.hidden.shape[:2]))

        def partial_forward(*args: Any, **kwargs: Any) -> Any:
            with scoring:
                return forward(*args, **kwargs)

        return call.run(partial_forward, functools.partial(self._columns, inputs, replays, layout))

    def _traced_columns(self, inputs: _Inputs, scores: Tensor, k: int) -> Tensor:
        compiling, thread = torch.compiler.is_compiling(), self._blocks.thread
        on_host = inputs.may_repeat or self._is_collective or thread.recording or thread.replaying
        operator = _columns_on_host if on_host else _columns_on_device
        plain = [
            each.detach() if compiling and isinstance(each, Tensor) else each for each in inputs
        ]
        columns: Tensor = operator(self._number, scores, k, *plain)
        return columns

    def _replays(self, inputs: _Inputs) -> list[LayerReplay | None]:
        may_repeat = inputs.may_repeat and not torch.is_inference_mode_enabled()
        return self._blocks.replays_for(_layer_call(inputs), may_repeat)

    def _columns(
        self,
        inputs: _Inputs,
        replays: list[LayerReplay | None],
        layout: TokenLayout | None,
        scores: Tensor,
        k: int,
    ) -> Tensor:
        """`[..., k]` columns, in place of the `topk` of `scores`."""
        found = []
        for replay in replays:
            indices = self._blocks.select(
                _layer_call(inputs),
                replay,
                functools.partial(self._own, scores, inputs.mask, k),
                lambda: layout or self._layout(inputs, scores),
            )
            columns = indices[:, :k].long().contiguous()
            found.append(columns if replay is None else _filled_up(columns, scores, inputs.mask))
        # If several forward calls look like this one, they must all have attended alike.
        if not all(torch.equal(found[0], other) for other in found[1:]):
            raise lost_replay(inputs.layer)
        return torch.unflatten(found[0], 0, scores.shape[:-1])

    def _layout(self, call: _Inputs, scores: Any) -> TokenLayout:
        """The `scores` are needed only if the indexer was given neither counts nor a mask."""
        layout: TokenLayout
        batch, queries = call.hidden.shape[:2]
        if call.counts is not None:
            layout = CountedLayout(batch, queries, call.counts, self._model)
        else:
            shaped = scores if call.mask is None else call.mask.expand(batch, queries, -1)
            layout = MaskedLayout(shaped, call.mask)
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
        layout.is_decode_step, layout.has_new_cache = queries == 1, call.has_new_cache
        return layout

    def _own(self, scores: Tensor, mask: Tensor | None, k: int, rows: Tensor | None) -> Tensor:
        """The best columns: visible ones in ascending order, masked ones, then -1 up to our k."""
        phase = "decode" if scores.shape[-2] == 1 else "prefill"
        scores, visible = scores.flatten(0, -2), visible_keys(scores, mask).flatten(0, -2)
        if rows is not None:
            scores, visible = scores[rows], visible[rows]
        # A short batch asks for all of its keys, and a backend may have no k but the model's.
        asked = max(k, self._model.k) if k == scores.shape[1] else k
        columns = self._select(scores, asked, phase)[:, :k].long()
        masked = ~visible.gather(1, columns)
        columns = columns.gather(1, masked.byte().argsort(dim=1, stable=True))
        return pad(columns, (0, self._model.k - k), value=-1) if k < self._model.k else columns


def _layer_call(inputs: _Inputs) -> LayerCall:
    return LayerCall(inputs.layer, inputs.marker, inputs.hidden)


def _filled_up(columns: Tensor, scores: Tensor, mask: Tensor | None) -> Tensor:
    """`topk` returns no -1, so a row with fewer than k keys ends in its first masked columns."""
    if len(short := (columns[:, -1:] < 0).nonzero()[:, 0]):
        masked = ~visible_keys(scores, mask).flatten(0, -2)[short]
        is_free = columns[short] < 0
        counts = (each.cumsum(1, dtype=torch.int32) for each in (masked, is_free))
        columns[short] = torch.searchsorted(*counts).where(is_free, columns[short])
    return columns


def _define(name: str, tags: tuple[torch.Tag, ...]) -> Callable[..., Tensor]:
    def run(selector: int, scores: Tensor, k: int, *given: object) -> Tensor:
        if (found := _SELECTORS.get(selector)) is None:
            raise ArgumentError(
                "this graph was traced from an attached model whose attachment is gone; "
                "attach the model and trace it again"
            )
        inputs = _Inputs._make(given)
        return found._columns(inputs, found._replays(inputs), None, scores, k)

    def shape_only(selector: int, scores: Tensor, k: int, *given: object) -> Tensor:
        return scores.new_empty(*scores.shape[:-1], k, dtype=torch.int64)

    schema = (
        "(SymInt selector, Tensor scores, SymInt k, SymInt layer, bool may_repeat, "
        "bool has_new_cache, Tensor? mask, Tensor? counts, Tensor hidden, Tensor marker, "
        "Tensor? token_ids, Tensor? first_tokens) -> Tensor"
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
