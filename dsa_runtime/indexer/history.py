"""`History`: the selections that an indexer reuses in later layers, records and replays."""

from typing import Any

import torch
from torch import Tensor

from dsa_runtime.arguments import check_integer, check_tensor
from dsa_runtime.cache.grouping import Expansion
from dsa_runtime.cache.paged import PagedKeyCache
from dsa_runtime.errors import ArgumentError
from dsa_runtime.indexer.kept import KeptSelection
from dsa_runtime.indexer.request import Request
from dsa_runtime.recordings.recorder import Recorder, Replay
from dsa_runtime.reuse import MAX_LAYER, LayerReuse
from dsa_runtime.topk.host_checks import check_inside


class History:
    """The history holds positions of keys, which mean the same on every rank and in every cache."""

    def __init__(self, reuse: LayerReuse, device: torch.device) -> None:
        self.reuse, self._shares, self._device = reuse, reuse.shares, device
        self.recorder: Recorder | None = None
        self.replay: Replay | None = None
        self.kept = KeptSelection(reuse)

    def __deepcopy__(self, copies: object) -> "History":
        """A copy of a model neither writes to the original's recorder nor uses up its replay."""
        return History(self.reuse, self._device)

    def check_layer(self, layer: int | None, reused: Tensor | None) -> int | None:
        """Return the call's layer, or None if nothing is reused, recorded or replayed."""
        if not self._shares and self.recorder is None and self.replay is None and reused is None:
            return None
        if layer is None:
            raise ArgumentError("pass layer: this indexer reuses, records or replays by layer")
        layer = check_integer("layer", layer, 0, MAX_LAYER)
        if reused is not None and not self.reuse.reuses(layer):
            raise ArgumentError(f"reused is given, but layer {layer} makes its own selection")
        return layer

    def provides(self, layer: int) -> bool:
        """Whether `recall` gives this layer's selection."""
        return self.replay is not None or self.reuse.reuses(layer)

    def needs_positions(self, layer: int) -> bool:
        """Whether `remember` has a use for the positions that this layer selects."""
        return self.recorder is not None or self.reuse.is_reused(layer)

    def recall(
        self, layer: int, request: Request, reused: Tensor | None, own: Tensor | None
    ) -> Tensor:
        """Return a layer's positions, from the replay or from the layer that it reuses.

        `own` is what the layer would have selected, for a replay that reports the overlap.
        """
        (rows, k), source = request.shape(), self.reuse.source(layer)
        if reused is not None:
            reused = check_tensor("reused", reused, (torch.int32,), (rows, k), self._device)
            if reused.is_cpu and (lengths := request.check_lengths(rows, self._device)) is not None:
                check_inside("reused holds", reused, lengths)
            self.kept.drop()
            reused = reused.clone()
            self.kept.keep(source, layer, reused, request)
        if self.replay is not None:
            self.replay.check_model(_model_facts(request))
            positions = self.replay.next(layer, rows, k, request.check_lengths(rows, self._device))
            if source == layer:
                self.replay.count(layer, positions, own)
            return positions
        return self.kept.take(source, layer, request) if reused is None else reused

    def remember(self, layer: int, positions: Tensor, request: Request) -> None:
        """Record a layer's positions, and keep them if the layer selected them for later ones."""
        if not self.provides(layer) and self.reuse.is_reused(layer):
            self.kept.keep(layer, layer, positions, request)
        if self.recorder is not None:
            self.recorder.record(layer, positions)
            self.recorder.describe(_model_facts(request))


def _model_facts(request: Request) -> dict[str, Any]:
    """The entries of `Recording.model` that a call shows."""
    rules, grouping, queries = request.rules, request.grouping, request.queries
    facts: dict[str, Any] = {
        "tokens_per_key": grouping.tokens_per_key,
        "expansion": Expansion(grouping.expansion).value,
    }
    facts["keep_first"], facts["keep_last"] = rules.keep_first, rules.keep_last
    if isinstance(queries, Tensor) and queries.dim() == 3:
        _, facts["heads"], facts["head_size"] = queries.shape
    if isinstance(request.cache, PagedKeyCache):
        facts["arithmetic"] = request.cache.arithmetic
    return facts
