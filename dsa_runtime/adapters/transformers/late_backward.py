"""Stops a backward pass that would recompute replayed layers after the model was detached.

The model's own indexers would select afresh, and the gradients would be of another computation.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from dsa_runtime.adapters.trainers.recomputation import in_backward
from dsa_runtime.recordings.recording import RecordingError


class LateBackwardGuard:
    """A hook on each of `indexers`. It removes itself at the model's next forward pass."""

    def __init__(self, indexers: Iterable[nn.Module]) -> None:
        self._hooks = [indexer.register_forward_pre_hook(self) for indexer in indexers]

    def __call__(self, indexer: nn.Module, args: Any) -> None:
        if torch.compiler.is_compiling():
            return
        if in_backward():
            raise RecordingError(
                "backward runs a checkpointed layer again that replayed a recording, but the "
                "model has been detached; call backward before detach"
            )
        for hook in self._hooks:
            hook.remove()
