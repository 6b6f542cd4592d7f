"""`History`: the selections that an indexer reuses in later layers, records and replays."""

import torch
from torch import Tensor

from dsa_runtime.arguments import check_integer, check_tensor
from dsa_runtime.errors import ArgumentError
from dsa_runtime.indexer.request import Request
from dsa_runtime.recordings.recorder import Recorder, Replay
from dsa_runtime.reuse import MAX_LAYER, LayerReuse
from dsa_runtime.topk.host_checks import check_inside


class History:
    """It holds positions of keys, which mean the same on every rank and in every layer's cache."""

    def __init__(self, reuse: LayerReuse, device: torch.device) -> None:
        self._reuse, self._shares, self._device = reuse, reuse.shares, device
        self.recorder: Recorder | None = None
        self.replay: Replay | None = None
        self._kept: tuple[int, Tensor] | None = None  # a layer and its positions

    @property
    def kept(self) -> Tensor | None:
        return None if self._kept is None else self._kept[1]

    def check_layer(self, layer: int | None, reused: Tensor | None) -> int | None:
        """Return the call's layer, or None if nothing is reused, recorded or replayed."""
        if not self._shares and self.recorder is None and self.replay is None and reused is None:
            return None
        if layer is None:
            raise ArgumentError("pass layer: this indexer reuses, records or replays by layer")
        layer = check_integer("layer", layer, 0, MAX_LAYER)
        if reused is not None and not self._reuse.reuses(layer):
            raise ArgumentError(f"reused is given, but layer {layer} makes its own selection")
        return layer

    def provides(self, layer: int) -> bool:
        """Whether `recall` gives this layer's selection, so that nothing is scored."""
        return self.replay is not None or self._reuse.reuses(layer)

    def needs_positions(self, layer: int) -> bool:
        """Whether `remember` has a use for the positions that this layer selects."""
        return self.recorder is not None or self._reuse.is_reused(layer)

    def recall(self, layer: int, request: Request, reused: Tensor | None) -> Tensor:
        """Return a layer's positions, from the replay or from the layer that it reuses."""
        (rows, k), source = request.shape(), self._reuse.source(layer)
        if reused is not None:
            reused = check_tensor("reused", reused, (torch.int32,), (rows, k), self._device)
            if reused.is_cpu and (lengths := request.check_lengths(rows, self._device)) is not None:
                check_inside("reused holds", reused, lengths)
            self._kept = source, reused.clone()
        if self.replay is not None:
            return self.replay.next(layer, rows, k, request.check_lengths(rows, self._device))
        if self._kept is None or self._kept[0] != source:
            raise ArgumentError(
                f"layer {layer} reuses the selection of layer {source}, "
                "which is not the last that was made; run the layers in order, or pass reused="
            )
        if (positions := self._kept[1]).shape != (rows, k):
            raise ArgumentError(
                f"layer {layer} asks for shape [{rows}, {k}], but reuses the selection of "
                f"layer {source}, which has shape {list(positions.shape)}"
            )
        return positions

    def forget(self) -> None:
        """Drop the kept selection, so that no layer reuses it after a later one has failed."""
        self._kept = None

    def remember(self, layer: int, positions: Tensor) -> None:
        """Record a layer's positions, and keep them if the layer selected them for later ones."""
        if not self.provides(layer) and self._reuse.is_reused(layer):
            self._kept = layer, positions
        if self.recorder is not None:
            self.recorder.record(layer, positions)
