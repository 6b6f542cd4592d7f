"""`Passes`: which forward pass a Megatron layer belongs to, also when backward runs it again.

Megatron's layers share no tensor that could serve as the pass's marker. Instead, each module around
a DSA layer puts a hook on its output. Backward reaches that output before it recomputes anything
inside the module, so the hook can say which pass is about to be repeated.
"""

import functools
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from dsa_runtime.adapters.trainers.recomputation import in_backward, may_be_checkpointed
from dsa_runtime.errors import ArgumentError


@dataclass(eq=False)
class ForwardPass:
    token_ids: Tensor | None = None
    padding: Tensor | None = None
    """The model's `padding_mask`."""
    is_known: bool = True
    """False for a repeat in backward that no hook has announced."""
    is_checkpointed: bool = False


class _ThreadPasses(threading.local):
    def __init__(self) -> None:
        self.running: ForwardPass | None = None
        self.reached: Callable[[], ForwardPass | None] = lambda: None


class Passes:
    """`is_attached` says whether the model still selects with us."""

    def __init__(self, is_attached: Callable[[], bool]) -> None:
        self._is_attached, self._thread = is_attached, _ThreadPasses()
        self._all_have_hooks = True

    def run(self, forward: Callable[[ForwardPass], Any]) -> Any:
        """Call a DSA layer, or a module around one, with the pass that the call belongs to."""
        outer, checkpointed = self._thread.running, may_be_checkpointed()
        own = self._thread.running = outer or self._begin(checkpointed)
        own.is_checkpointed |= checkpointed
        try:
            output = forward(own)
        finally:
            self._thread.running = outer
        # A checkpoint may be recomputed before backward reaches a hook inside it.
        if not checkpointed:
            for each in output if isinstance(output, tuple | list) else [output]:
                if isinstance(each, Tensor) and each.grad_fn is not None:
                    each.register_hook(functools.partial(self._reach, own))
        return output

    def _begin(self, checkpointed: bool) -> ForwardPass:
        if not in_backward():
            self._all_have_hooks &= not checkpointed
            return ForwardPass()
        reached = self._thread.reached() if self._all_have_hooks else None
        return reached or ForwardPass(is_known=False)

    def _reach(self, reached: ForwardPass, gradient: Tensor) -> None:
        if reached.is_checkpointed and not self._is_attached():
            raise ArgumentError(
                "backward would recompute layers with Megatron's own selection, because the "
                "model has been detached; run backward first"
            )
        self._thread.reached = weakref.ref(reached)
