"""The interfaces through which an `Indexer` records and replays selections.

`recordings/recorder.py` implements both, as `Recorder` and `Replay`.
"""

from abc import ABC, abstractmethod

import torch
from torch import Tensor


class SelectionSink(ABC):
    device: torch.device

    @abstractmethod
    def record(self, layer: int, positions: Tensor) -> None:
        """Append int32 `[rows, k]` token positions to a layer."""


class SelectionSource(ABC):
    device: torch.device

    @abstractmethod
    def next(self, layer: int, rows: int, k: int, lengths: Tensor | None = None) -> Tensor:
        """The layer's next `[rows, k]` positions, which must fit windows of `lengths`."""
