"""Finds out which forward call a checkpointed layer is repeating when it runs again in `backward`.

The layer must then attend as it did the first time: to the same recordings, or to none. By then
the replay block may have closed, and other passes may have run. torch does not say which pass it
is in, so we note every call that could be repeated, and recognise it later by two things:

- a marker, which is an object that the framework has for each forward pass;
- failing that, a fingerprint, which is the first values of each token's hidden state.
"""

import dataclasses
import weakref
from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.module_tracker import ModuleTracker
from torch.utils.weak import WeakIdKeyDictionary

from dsa_comm.torch_private import is_forward_mode_off
from dsa_runtime.adapters.trainers.batch_replay import BatchReplay
from dsa_runtime.adapters.trainers.layer_replay import LayerReplay
from dsa_runtime.recordings.errors import RecordingError

# Reentrant checkpointing runs its forward pass without a graph, so nothing tells when those calls
# can be forgotten. Each layer keeps this many, which limits the passes before one backward.
_CALLS_WITHOUT_GRAPH = 256
_FINGERPRINT_VALUES = 8  # enough to tell one token's hidden state from another's
_AUTOGRAD = ModuleTracker()


def in_backward() -> bool:
    return bool(_AUTOGRAD.is_bw)


def may_be_checkpointed() -> bool:
    """Whether backward may run the calling code again.

    Reentrant checkpointing runs it inside an `autograd.Function`, and the other kind under
    saved-tensor hooks.
    """
    if torch.is_inference_mode_enabled():
        return False
    if is_forward_mode_off():
        return True
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks("hooks are on"):
            return False
    except RuntimeError:  # the public way to ask: hooks that are on cannot be disabled
        return True


class LayerCall(NamedTuple):
    """One call of one layer, in a forward pass or in its repeat."""

    layer: int
    marker: object
    hidden: Tensor
    """The layer's input."""

    @property
    def fingerprint(self) -> Tensor:
        return self.hidden.detach()[..., :_FINGERPRINT_VALUES]


class _NotedCall:
    """A forward call that backward may repeat. It keeps its recordings alive only until then."""

    def __init__(self, call: LayerCall, replay: LayerReplay | None) -> None:
        self.shape, self.digest = call.fingerprint.shape, _digest(call.fingerprint)
        self.marker, self._layer = weakref.ref(call.marker), call.layer
        self.identity = None if replay is None else _identity(replay.block)
        self.stops = {} if replay is None else replay.stops
        self.kept_for_graph: BatchReplay | None = None
        self.finished = False
        if replay is not None:
            self._block = weakref.ref(replay.block)
            self._options = dataclasses.replace(replay.block, recordings=())
            self._recordings = [_weak(each) for each in replay.block.recordings]

    def finish(self, gradient: Tensor | None = None) -> None:
        self.finished, self.kept_for_graph = True, None

    def replay(self) -> LayerReplay | None:
        """The replay for a repeat of this call. Only the user may still hold its recordings."""
        if self.identity is None:
            return None
        if any(each is not None and each() is None for each in self._recordings):
            raise RecordingError(
                "backward runs a checkpointed layer again, but the recordings that it replayed "
                "have been freed; keep them until backward is over"
            )
        recordings = [None if each is None else each() for each in self._recordings]
        block = self._block() or dataclasses.replace(self._options, recordings=recordings)
        return LayerReplay(block, self._layer, self.stops)


class ForwardCalls:
    """The calls of one attached model that backward may repeat."""

    def __init__(self) -> None:
        self._calls: defaultdict[int, weakref.WeakSet[_NotedCall]] = defaultdict(weakref.WeakSet)
        self._without_graph: defaultdict[int, deque[_NotedCall]] = defaultdict(
            lambda: deque(maxlen=_CALLS_WITHOUT_GRAPH)
        )
        self._kept_for_pass = WeakIdKeyDictionary()
        self.has_replayed = False
        """Whether any forward call has replayed, noted or not."""

    @property
    def awaits_backward(self) -> bool:
        """Whether a call that replayed may still be repeated."""
        calls = (call for noted in self._calls.values() for call in noted)
        return any(call.identity is not None and not call.finished for call in calls)

    def note(self, call: LayerCall, replay: LayerReplay | None) -> None:
        noted, block = _NotedCall(call, replay), None if replay is None else replay.block
        self._calls[call.layer].add(noted)
        if block is not None:
            self._kept_for_pass[call.marker] = block
        if call.hidden.grad_fn is None:
            self._without_graph[call.layer].append(noted)
        else:  # through this hook, the noted call lives as long as the graph
            noted.kept_for_graph = block
            call.hidden.register_hook(noted.finish)

    def recall(self, call: LayerCall, now: Sequence[BatchReplay]) -> list[LayerReplay | None]:
        """The replays of the calls that `call` may be repeating. `now` lists the open blocks."""
        if not self.has_replayed:
            return [None]
        calls = [each for each in self._calls[call.layer] if each.shape == call.fingerprint.shape]
        # The marker is lost if checkpointing detaches or copies its inputs. The fingerprint is
        # lost if an earlier kernel does not repeat its results bit for bit.
        same_pass = [each for each in calls if each.marker() is call.marker]
        calls = same_pass or calls
        same_values = _with_digest(calls, call.fingerprint) if len(same_pass) != 1 else []
        calls = same_values or calls
        calls = [each for each in calls if not each.finished] or calls
        found = {(each.identity, *each.stops.items()): each.replay() for each in calls}
        identities = {each.identity for each in calls}
        reopened = [each for each in now if identities == {_identity(each)}]
        if not (same_pass or same_values or reopened):
            raise lost_replay(call.layer)
        for block in reopened:
            block.is_used = True
        if len(calls) == 1:
            calls[0].finished = True
        return list(found.values())


class LateBackwardGuard:
    """Stops a backward pass that would recompute replayed layers after the model was detached.

    The layers would select afresh, and the gradients would be those of another computation. The
    guard is a hook on each of `modules`, and removes itself at the model's next forward pass.
    """

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self._hooks = [module.register_forward_pre_hook(self) for module in modules]

    def __call__(self, module: nn.Module, args: Any) -> None:
        if torch.compiler.is_compiling():
            return
        if in_backward():
            raise RecordingError(
                "backward runs a checkpointed layer again that replayed a recording, but the "
                "model has been detached; call backward before detach"
            )
        for hook in self._hooks:
            hook.remove()


def lost_replay(layer: int) -> RecordingError:
    return RecordingError(
        f"backward runs layer {layer} again, and we cannot tell which forward pass it repeats, so "
        "not what to replay; use the framework's own activation checkpointing, or keep the "
        "position embeddings and the attention mask out of the checkpoint's inputs"
    )


def _weak(recording: object) -> "weakref.ref[Any] | None":
    return None if recording is None else weakref.ref(recording)


def _identity(block: BatchReplay) -> tuple[int, ...]:
    return tuple(map(id, block.recordings))


def _with_digest(calls: list[_NotedCall], fingerprint: Tensor) -> list[_NotedCall]:
    digest = _digest(fingerprint)
    return [call for call in calls if torch.equal(call.digest, digest)]


def _digest(values: Tensor) -> Tensor:
    """One integer from the values' bits and the order of their rows, without waiting for a GPU."""
    rows = values.float().view(torch.int32).sum(-1).flatten()
    return (rows * torch.arange(1, 2 * len(rows), 2, device=rows.device)).sum()
