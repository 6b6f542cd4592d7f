"""`KeptSelection`: the selection that later layers reuse, and the check that it is their batch's.

An indexer keeps one selection. If micro-batches are interleaved on one indexer, a reusing layer may
be asking for a selection that a later one has replaced. The order of the calls shows when that is
possible. Only then are the windows compared on a GPU, so an ordinary step never waits for it.
"""

from collections import deque
from dataclasses import dataclass
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch import Tensor

from dsa_runtime.cache.windows import Windows
from dsa_runtime.errors import ArgumentError
from dsa_runtime.indexer.request import Request
from dsa_runtime.reuse import LayerReuse

# A batch that was replaced and has not come back within this many selections has been abandoned.
_REMEMBERED_SELECTIONS = 64
_REMEDY = "give each interleaved micro-batch its own Indexer, or pass its selection as reused="


@dataclass(slots=True)
class _Batch:
    """A batch that has made a selection, and how far it has come."""

    source: int
    layer: int
    """The last layer that has run."""
    rows: int
    lengths: Tensor | None
    page_table: Tensor | None
    lengths_id: int
    """The `id` of the tensor in which the caller passed the lengths."""
    checksum: Tensor | None = None
    """Of the selection, once another batch has interrupted this one."""


class KeptSelection:
    def __init__(self, reuse: LayerReuse) -> None:
        self._reuse = reuse
        self.positions: Tensor | None = None
        self._batch: _Batch | None = None
        self._selections = 0
        self._interrupted = deque[tuple[int, _Batch]](maxlen=_REMEMBERED_SELECTIONS)
        # Each lengths tensor for which a layer has selected, by that layer and the tensor's `id`.
        self._selected_for = WeakValueDictionary[tuple[int, int], Tensor]()

    def drop(self) -> None:
        """Give up the selection, and note its batch if a reusing layer of it has yet to run."""
        self._selections += 1
        if self._batch is not None and self._reuse.is_reused(self._batch.layer):
            self._batch.checksum = _checksum(self.positions)
            self._interrupted.append((self._selections, self._batch))
        oldest = self._selections - _REMEMBERED_SELECTIONS
        while self._interrupted and self._interrupted[0][0] < oldest:
            self._interrupted.popleft()
        self.positions = self._batch = None

    def keep(self, source: int, layer: int, positions: Tensor, request: Request) -> None:
        """Keep the selection that layer `source` made, for the layers after `layer`."""
        lengths, table = _windows_of(request)
        lengths_id = id(lengths)
        if lengths is not None:
            self._selected_for[source, lengths_id] = lengths
        if positions.is_cpu:  # the caller may fill the same tensors for its next batch
            lengths, table = (None if each is None else each.clone() for each in (lengths, table))
        self.positions = positions
        self._batch = _Batch(source, layer, positions.shape[0], lengths, table, lengths_id)

    def take(self, source: int, layer: int, request: Request) -> Tensor:
        """Return the selection that `layer` reuses, or refuse if it may be another batch's."""
        positions, kept, shape = self.positions, self._batch, request.shape()
        if positions is None or kept is None or kept.source != source:
            raise ArgumentError(
                f"layer {layer} reuses the selection of layer {source}, "
                "which is not the last that was made; run the layers in order, or pass reused="
            )
        if positions.shape != shape:
            raise ArgumentError(
                f"layer {layer} asks for shape {list(shape)}, but reuses the selection of "
                f"layer {source}, which has shape {list(positions.shape)}"
            )
        lengths, table = _windows_of(request)
        if id(lengths) != kept.lengths_id and (source, id(lengths)) in self._selected_for:
            raise ArgumentError(
                f"layer {layer} has the windows of an earlier batch, whose selection layer "
                f"{source} has since replaced; {_REMEDY}"
            )
        if positions.is_cpu or self._interrupted:
            self._check_batch(kept, layer, lengths, table)
        kept.layer = layer
        return positions

    def _check_batch(
        self, kept: _Batch, layer: int, lengths: Tensor | None, table: Tensor | None
    ) -> None:
        others = [
            each
            for _, each in self._interrupted
            if each.source == kept.source and each.layer < layer and each.rows == kept.rows
        ]
        if not (others or (lengths is not None and lengths.is_cpu)):
            return
        same_lengths = _equal(lengths, kept.lengths)
        if same_lengths is False:
            raise ArgumentError(
                f"layer {layer} has other lengths than the batch for which layer {kept.source} "
                f"made the last selection; {_REMEDY}"
            )
        for other in others:
            alike = _equal(other.lengths, kept.lengths)
            same_pages = _equal(other.page_table, kept.page_table)
            # If the same batch has started again, it has selected the same.
            same_selection = _equal(other.checksum, _checksum(self.positions))
            is_repeat = alike and same_pages and same_selection is not False
            told_by_lengths = alike is False and same_lengths
            told_by_pages = same_pages is False and _equal(table, kept.page_table)
            if not (is_repeat or told_by_lengths or told_by_pages):
                self.positions = self._batch = None
                self._interrupted.clear()
                raise ArgumentError(
                    f"layer {kept.source} has selected for two batches that have not yet run layer "
                    f"{layer}, and this call may belong to the earlier one; {_REMEDY}"
                )


def _windows_of(request: Request) -> tuple[Tensor | None, Tensor | None]:
    windows, lengths, table = request.windows, request.whole_lengths, None
    if isinstance(windows, Windows):
        lengths, table = windows.lengths if lengths is None else lengths, windows.page_table
    return _tensor(lengths), _tensor(table)


def _tensor(values: object) -> Tensor | None:
    if isinstance(values, np.ndarray):
        return torch.tensor(values.copy(), device="cpu")
    return values if isinstance(values, Tensor) else None


def _checksum(positions: Tensor | None) -> Tensor | None:
    """Return two sums for each row, or None in a capture, where they could not be compared."""
    if positions is None or (positions.is_cuda and torch.cuda.is_current_stream_capturing()):
        return None
    return torch.stack([positions.sum(1), positions.square().sum(1)]).abs()


def _equal(first: Tensor | None, second: Tensor | None) -> bool | None:
    """Compare two index tensors. Return None if one is missing, or a capture forbids waiting."""
    if first is None or second is None or first.device != second.device:
        return None
    if first is second:
        return True
    if first.is_cuda and torch.cuda.is_current_stream_capturing():
        return None
    return torch.equal(first.long().clamp(min=0), second.long().clamp(min=0))
