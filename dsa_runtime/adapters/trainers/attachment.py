"""`TrainerAttachment`: attaching, detaching, recording and replaying, for every framework.

A subclass says where its framework selects, by wrapping modules, and there calls `Blocks.select`
with a description of the batch.
"""

import contextlib
import functools
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NoReturn, TypeVar

from torch import Tensor, nn

from dsa_runtime.adapters.trainers.batch_recorder import BatchRecorder
from dsa_runtime.adapters.trainers.batch_replay import BatchReplay
from dsa_runtime.adapters.trainers.blocks import Blocks
from dsa_runtime.adapters.trainers.recomputation import LateBackwardGuard
from dsa_runtime.arguments import check_integer
from dsa_runtime.errors import ArgumentError
from dsa_runtime.recordings.errors import RecordingError
from dsa_runtime.recordings.recorded_model import RecordedModel
from dsa_runtime.recordings.recording import Recording
from dsa_runtime.recordings.replay_checks import check_recording
from dsa_runtime.recordings.report import ReplayReport

_Self = TypeVar("_Self", bound="TrainerAttachment")


class TrainerAttachment:
    """A deep copy of the model selects as the original does, until the original is detached.

    The copy takes no part in the original's blocks. Attach the copy to give it blocks of its own.

    Args:
        selecting: the modules that select.
    """

    _recorder_class = BatchRecorder

    def __init__(self, model: RecordedModel, selecting: Sequence[nn.Module]) -> None:
        self._model, self._selecting = model, selecting
        self._copies: weakref.WeakSet[TrainerAttachment] = weakref.WeakSet()
        self._attached, self._is_copy = True, False
        self._start()

    def detach(self) -> None:
        """Give the model its own selection back. It is safe to call this again."""
        if self._attached and self._blocks.calls.awaits_backward:
            LateBackwardGuard(self._selecting)
        for each in [self] if self._is_copy else [self, *self._copies]:
            each._attached = False
        self._cleanup.close()

    @contextlib.contextmanager
    def record(self, *, lengths: Iterable[int] | None = None) -> Iterator[list[Recording]]:
        """Record one batch. When the block ends, the list holds a `Recording` for each sequence.

        Positions count a sequence's own keys, without padding. In a model that pools tokens they
        count pooled keys, before expansion. The layers of another pipeline stage hold -1.

        Args:
            lengths: as in `replay`.
        """
        thread = self._blocks.thread
        self._check_can_open("record", thread.recording)
        recordings: list[Recording] = []
        recorder = self._recorder_class(self._model, _check_lengths(lengths))
        thread.recorder, thread.recording = recorder, True
        try:
            yield recordings
        finally:
            thread.recorder, thread.recording = None, False
            self._end_recording()
        recordings += recorder.recordings()

    @contextlib.contextmanager
    def replay(
        self,
        recordings: Iterable[Recording | None],
        *,
        lengths: Iterable[int] | None = None,
        overlap: bool = False,
    ) -> Iterator[ReplayReport]:
        """Attend to the recorded tokens, and yield a report of what the block has replayed.

        Checkpointed layers replay again in `backward`, after the block too, until `detach`.

        Args:
            recordings: one for each sequence of the batch, in order. A sequence that has None
                selects for itself.
            lengths: each sequence's number of tokens, without padding. It is needed only if the
                batch does not declare the padding at a sequence's end.
            overlap: also make the model's own selection, to report how far the two agree.

        Raises:
            RecordingError: a recording is of another model or other tokens, or lacks a row for a
                token other than the last; or the block ends and the model has not run.
        """
        blocks = self._blocks
        self._check_can_open("replay", blocks.thread.replaying)
        given = recordings if isinstance(recordings, Iterable) else [_lone(recordings)]
        checked = [
            None if each is None else check_recording(f"recording {number}", each, self._model)
            for number, each in enumerate(given)
        ]
        replay = BatchReplay(checked, _check_lengths(lengths), self._model.k, overlap)
        blocks.thread.replay, blocks.thread.replaying = replay, True
        blocks.open_replays.append(replay)
        try:
            yield replay.report
        finally:
            blocks.thread.replay, blocks.thread.replaying = None, False
            blocks.open_replays.remove(replay)
        if not replay.is_used:
            raise RecordingError(
                "the replay block has ended and nothing was replayed; run the attached model "
                "inside the block and on the same thread, not a copy or another model"
            )

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.detach()

    def __deepcopy__(self, memo: dict[int, Any]) -> "TrainerAttachment":
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), _is_copy=True, _selecting=())
        twin._start()
        self._copies.add(twin)
        return twin

    def __reduce__(self) -> NoReturn:
        raise ArgumentError("an attached model cannot be pickled; detach it, or save its weights")

    def _start(self) -> None:
        """Make the state that a copy does not share with the original."""
        self._blocks, self._cleanup = Blocks(), contextlib.ExitStack()

    def _check_supported(self, action: str) -> None:
        """Refuse to "record" or to "replay", if the model cannot."""

    def _end_recording(self) -> None:
        """Called as a record block closes."""

    def _check_can_open(self, action: str, is_open: bool) -> None:
        if not self._attached:
            raise ArgumentError(f"cannot {action}: the model is detached; call attach again")
        if is_open:
            raise ArgumentError(f"cannot {action} inside another {action} block")
        self._check_supported(action)

    def _wrap(self, module: nn.Module, ours: Callable[..., Any], name: str = "forward") -> None:
        """Until `detach`, the method is `ours(attachment, module, method, args, kwargs)`."""
        self._cleanup.callback(_restore, module, name, vars(module).get(name))
        method = getattr(module, name)
        setattr(module, name, functools.partial(_call, self, ours, module, method))

    @staticmethod
    def _claim(modules: Iterable[nn.Module]) -> None:
        """Refuse modules that are attached. A deep copy is taken over from its original."""
        for module in modules:
            forward: Any = module.forward
            if getattr(forward, "func", None) is _call and forward.args[0]._attached:
                if not forward.args[0]._is_copy:
                    raise ArgumentError("the model is already attached; detach it first")
                forward.args[0].detach()


def _call(
    attachment: TrainerAttachment,
    ours: Callable[..., Any],
    module: nn.Module,
    method: Callable[..., Any],
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if not attachment._attached:  # a copy of a model that has since been detached
        return method(*args, **kwargs)
    return ours(attachment, module, method, args, kwargs)


def _restore(module: nn.Module, name: str, own_method: Any) -> None:
    vars(module).pop(name, None)
    if own_method is not None:
        setattr(module, name, own_method)


def _lone(recording: object) -> Recording:
    """A batch of one sequence may come without a list, but None alone is a mistake."""
    return check_recording("the recording", recording, None)


def _check_lengths(lengths: Iterable[int] | None) -> list[int] | None:
    if lengths is None:
        return None
    given = lengths.tolist() if isinstance(lengths, Tensor) else lengths
    if not isinstance(given, Iterable):
        raise ArgumentError(f"lengths must have a number for each sequence, got {lengths!r}")
    return [check_integer("each of lengths", each, 0, sys.maxsize) for each in given]
