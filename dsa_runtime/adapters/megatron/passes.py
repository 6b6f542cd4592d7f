"""`Passes`: which forward pass a layer belongs to, also when backward runs it again.

A pipeline runs several micro-batches before the first backward pass, so by then the replay block
has closed. Each module around a DSA layer therefore marks its output with what it replayed.
Backward reaches that output before it recomputes anything inside, and so brings the mark back.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from dsa_runtime.adapters.trainers.recomputation import in_backward, may_be_checkpointed
from dsa_runtime.arguments import INDEX_DTYPES
from dsa_runtime.errors import ArgumentError
from dsa_runtime.recordings.recording import Recording, RecordingError


@dataclass(eq=False)
class ReplayedBatch:
    """One replay block. Megatron also keeps the selections that layers share on this object."""

    recordings: Sequence[Recording | None]


@dataclass
class ForwardPass:
    replayed: ReplayedBatch | None
    token_ids: Tensor | None = None
    is_repeat: bool = False
    checkpointed: bool = False
    selections: int = 0


class Passes:
    def __init__(self) -> None:
        self.attached = True
        self.open: ReplayedBatch | None = None
        self.has_replayed = False
        self.running: ForwardPass | None = None
        self._reached: ForwardPass | None = None
        self._all_marked = True

    def run(self, forward: Callable[..., Any], takes_ids: bool, args: Any, kwargs: Any) -> Any:
        """Call a DSA layer, or a module around one."""
        outer, checkpointed = self.running, may_be_checkpointed()
        own = self.running = outer or self._begin(checkpointed)
        own.checkpointed |= checkpointed
        ids = kwargs.get("input_ids", args[0] if args else None) if takes_ids else None
        if isinstance(ids, Tensor) and ids.dtype in INDEX_DTYPES:
            own.token_ids = ids
        try:
            output = forward(*args, **kwargs)
        finally:
            self.running = outer
        # A checkpoint may be recomputed before backward reaches a mark inside it.
        if not checkpointed:
            for each in output if isinstance(output, tuple | list) else [output]:
                if isinstance(each, Tensor) and each.grad_fn is not None:
                    each.register_hook(functools.partial(self._reach, own))
        return output

    def _begin(self, checkpointed: bool) -> ForwardPass:
        if not in_backward():
            self._reached = None
            self._all_marked &= not checkpointed
            return ForwardPass(self.open)
        if self._all_marked and self._reached is not None:
            return ForwardPass(self._reached.replayed, is_repeat=True)
        if self.open is None and self.has_replayed:
            raise RecordingError(
                "backward runs a layer again, and we cannot tell which forward pass it repeats; "
                "attach to a module that has the checkpoint inside it, "
                "or run backward inside the replay block"
            )
        return ForwardPass(self.open, is_repeat=True)

    def _reach(self, reached: ForwardPass, gradient: Tensor) -> None:
        if reached.checkpointed and not self.attached:
            raise ArgumentError(
                "backward would recompute layers with Megatron's own selection, because the "
                "model has been detached; run backward first"
            )
        self._reached = reached
