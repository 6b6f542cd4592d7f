"""Finds out which forward call a checkpointed layer is repeating when it runs again in `backward`.

The layer must then attend as it did the first time: to the same recordings, or to none. By then
the replay block may have closed, and other passes may have run. torch does not say which pass it
is in, so every call that could be repeated is noted, and recognised later by its inputs.
"""

import weakref
from collections import defaultdict, deque
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.utils.module_tracker import ModuleTracker
from torch.utils.weak import WeakIdKeyDictionary

from dsa_comm.torch_private import is_forward_mode_off
from dsa_runtime.recordings.recording import Recording, RecordingError

Replayed = Sequence[Recording] | None

# Reentrant checkpointing runs its forward pass without a graph, so nothing tells when those calls
# can be forgotten. Each layer keeps this many. More would only allow more passes before a backward.
_CALLS_WITHOUT_GRAPH = 256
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


class _ForwardCall:
    """What one layer saw in one forward pass. It holds its recordings only until backward."""

    def __init__(self, scores: Tensor, marker: Tensor, replayed: Replayed) -> None:
        self.shape, self.digest, self.marker = scores.shape, _digest(scores), weakref.ref(marker)
        self.replayed = None if replayed is None else tuple(map(weakref.ref, replayed))
        self.kept_for_graph: Replayed = None
        self.finished = False

    def finish(self, gradient: Tensor | None = None) -> None:
        self.finished, self.kept_for_graph = True, None

    def recordings(self) -> Replayed:
        if self.replayed is None:
            return None
        alive = [recording for ref in self.replayed if (recording := ref()) is not None]
        if len(alive) < len(self.replayed):
            raise RecordingError(
                "backward runs a checkpointed layer again, but the recordings that it replayed "
                "have been freed; keep them until backward is over"
            )
        return alive


class ForwardCalls:
    """The calls of one attached model that backward may repeat."""

    def __init__(self) -> None:
        self._calls: defaultdict[int, weakref.WeakSet[_ForwardCall]] = defaultdict(weakref.WeakSet)
        self._without_graph: defaultdict[int, deque[_ForwardCall]] = defaultdict(
            lambda: deque(maxlen=_CALLS_WITHOUT_GRAPH)
        )
        self._kept_for_pass = WeakIdKeyDictionary()
        self.has_replayed = False
        """Whether any forward call has replayed, noted or not."""

    @property
    def awaits_backward(self) -> bool:
        """Whether a call that replayed may still be repeated."""
        calls = (call for noted in self._calls.values() for call in noted)
        return any(call.replayed is not None and not call.finished for call in calls)

    def note(
        self, layer: int, scores: Tensor, marker: Tensor, hidden: Tensor, replayed: Replayed
    ) -> None:
        """`marker` is a tensor that the layers of one pass share; `hidden` is the input."""
        call = _ForwardCall(scores, marker, replayed)
        self._calls[layer].add(call)
        if replayed is not None:
            self._kept_for_pass[marker] = replayed
        if hidden.grad_fn is None:
            self._without_graph[layer].append(call)
        else:  # through this hook, the call lives as long as the graph
            call.kept_for_graph = replayed
            hidden.register_hook(call.finish)

    def recall(self, layer: int, scores: Tensor, marker: Tensor, now: Replayed) -> list[Replayed]:
        """What each call that this one may be repeating replayed. `now`: the open block's."""
        if not self.has_replayed:
            return [None]
        calls = [call for call in self._calls[layer] if call.shape == scores.shape]
        # Checkpointing hands back the very tensor, unless it detaches or copies its inputs. The
        # scores come back bit for bit, unless a kernel before them does not repeat its results.
        same_pass = [call for call in calls if call.marker() is marker]
        calls = same_pass or calls
        same_scores = self._with_scores(calls, scores) if len(same_pass) != 1 else []
        calls = same_scores or calls
        calls = [call for call in calls if not call.finished] or calls
        found = {_identity(call.recordings()): call.recordings() for call in calls}
        if not (same_pass or same_scores or (now is not None and set(found) == {_identity(now)})):
            raise lost_replay(layer)
        if len(calls) == 1:
            calls[0].finished = True
        return list(found.values())

    @staticmethod
    def _with_scores(calls: list[_ForwardCall], scores: Tensor) -> list[_ForwardCall]:
        digest = _digest(scores)
        return [call for call in calls if torch.equal(call.digest, digest)]


def lost_replay(layer: int) -> RecordingError:
    return RecordingError(
        f"backward runs layer {layer} again, and we cannot tell which forward pass it repeats, so "
        "not what to replay; keep the position embeddings and the attention mask out of the "
        "checkpoint's inputs, as gradient_checkpointing_enable() does"
    )


def _identity(replayed: Replayed) -> tuple[int, ...] | None:
    return None if replayed is None else tuple(map(id, replayed))


def _digest(scores: Tensor) -> Tensor:
    """One integer from the scores' bits and the order of their rows, without waiting for a GPU."""
    rows = scores.float().view(torch.int32).sum(-1).flatten()
    return (rows * torch.arange(1, 2 * len(rows), 2, device=rows.device)).sum()
