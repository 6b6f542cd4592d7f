"""`EngineRecorder`: what an engine's hooks call, on one rank of each attention group.

Once it has started, no call waits for the GPU, the keeper or the disk, and none raises: a request
that cannot be recorded gets an error file, and is still answered.
"""

import atexit
import contextlib
import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from dsa_runtime.adapters.recording.keeper import (
    KeeperSettings,
    RequestDone,
    RequestFailed,
    RowsDone,
    SlotsCopied,
    StepMissed,
)
from dsa_runtime.adapters.recording.outbox import Outbox
from dsa_runtime.adapters.recording.ring import CpuPacker, GpuPacker, Ring, RingShape
from dsa_runtime.config.plugin import PluginConfig
from dsa_runtime.errors import ConfigError
from dsa_runtime.models.families.registry import describe
from dsa_runtime.recordings.recorded_model import RecordedModel
from dsa_runtime.recordings.rice import Integers
from dsa_runtime.tracing import between_graphs

NOT_CACHED = "it ended while its tokens were not all in the cache"

# An engine has two steps in flight while the keeper reads a third, and a step is never wrapped.
_STEPS_IN_RING = 4
_FEWEST_RING_ROWS = 16384  # about a second of decoding, so that the keeper may pause
# A message wakes a thread, which takes the interpreter from the engine. So decode steps are
# reported together: before a message that needs them, or when they fill this part of the ring.
_UNREPORTED_PART = 1 / 16
_log = logging.getLogger(__name__)


class Unrecordable(NamedTuple):
    reason: str


def recorded_model(
    config: PluginConfig, model: Mapping[str, Any], obstacles: Mapping[str, object]
) -> RecordedModel | Unrecordable:
    """From a `config.json`, unless a named obstacle is true. Under `strict`, it raises instead."""
    try:
        if found := [name for name, present in obstacles.items() if present]:
            raise ConfigError(f"it does not work with {' or '.join(found)}")
        if not (description := describe(model)).selects_tokens:
            raise ConfigError(f"{description.model_type} selects pools or blocks, not tokens")
        return RecordedModel.of(description)
    except ConfigError as error:
        reason = f"dsa-runtime cannot record for DSA_RUNTIME_RECORD_DIR: {error}"
    if config.strict:
        raise ConfigError(reason)
    return Unrecordable(reason)


class EngineRecorder:
    """Make it before any graph is captured.

    Args:
        step_rows: the most tokens in one of the engine's steps.
        context: the most in a request.
    """

    def __init__(
        self,
        config: PluginConfig,
        model: RecordedModel | Unrecordable,
        step_rows: int,
        context: int,
        device: torch.device,
    ) -> None:
        folder = _make_folder(config.record_dir)
        self.outbox = Outbox(folder, device)
        self._step: range | None = None  # its places in the ring
        self._unreported = range(0)
        self._stream: torch.cuda.Stream | None = None  # of the last step
        self._packer: CpuPacker | GpuPacker | None = None
        atexit.register(self.close)
        if isinstance(model, Unrecordable):
            self.outbox.failure = model.reason
            _log.warning("%s. Every request will get an error file", model.reason)
            return
        self._model = model
        self._columns = {layer: column for column, layer in enumerate(model.selecting)}
        rows = max(_STEPS_IN_RING * step_rows, _FEWEST_RING_ROWS)
        shape = RingShape.of(rows, len(self._columns), model.k, context)
        with open(os.memfd_create("dsa-runtime-recording"), "r+b") as memory:
            memory.truncate(shape.nbytes)
            self._ring = ring = Ring(shape, memory.fileno())
            self.outbox.start_keeper(KeeperSettings(folder, model, shape), memory.fileno())
        on_cpu = device.type == "cpu"
        self._packer = CpuPacker(ring) if on_cpu else GpuPacker(ring, device, config.kernels)
        _log.warning(
            "dsa-runtime records into %s, through %.1f GB of pinned memory",
            folder,
            shape.nbytes / 1e9,
        )

    def begin_step(self, slots: Tensor, token_ids: Tensor, positions: Tensor) -> None:
        """Before the model runs, outside any graph: the slot, id and position of each row."""
        if self._packer is not None and self.outbox.failure is None and (rows := slots.shape[0]):
            with self.guarded():
                facts = slots, token_ids[:rows], positions[:rows]
                if (place := self._ring.reserve(rows)) is None:
                    self._report_rows()
                    self.outbox.post_after(torch.stack(facts), StepMissed)
                else:
                    self._packer.aim(place, facts)
                    self._step = range(place, place + rows)

    @between_graphs
    def observe(self, layer: int, positions: Tensor, step: Any = None) -> None:
        """The indexer's observer. Outside a step, as in a draft model, it writes nothing."""
        if self._packer is None or not positions.shape[0]:
            return
        if layer in self._columns and positions.shape[1] == self._model.k:
            with self.guarded():
                self._packer.pack(self._columns[layer], positions)
        elif self._step is not None and layer < len(self._model.sources):
            self.outbox.stop(
                f"layer {layer} selected {positions.shape[1]} tokens, "
                "which is not what the model's config says"
            )

    def end_step(self) -> None:
        """After the model has run, on the same stream. It may be called without a step."""
        step, self._step = self._step, None
        if step is not None and self._packer is not None:
            with self.guarded():
                self._packer.rest()
                size = self._ring.shape.rows
                if step.start % size == 0:  # only there can a step not follow the last
                    self._report_rows()
                self._unreported = range((self._unreported or step).start, step.stop)
                self._stream = self.outbox.current_stream()
                if len(self._unreported) >= _UNREPORTED_PART * size:
                    self._report_rows()

    def _report_rows(self) -> None:
        rows, self._unreported = self._unreported, range(0)
        if rows:
            self.outbox.post(RowsDone(rows.start, len(rows)), self._stream)

    def copy_slots(self, sources: Integers, targets: Integers) -> None:
        """The engine copies those keys before its next step."""
        self._report_rows()
        self.outbox.post(SlotsCopied(sources, targets))

    def finish(self, request_id: str, token_ids: Sequence[int] | Integers, slots: Tensor) -> None:
        """Before a later step fills those slots again. `slots` may be on either device."""
        with self.guarded():
            if self.outbox.failure is None:
                self._report_rows()
                ids = np.array(token_ids, np.int64)
                self.outbox.post_after(slots, lambda own: RequestDone(own, request_id, ids))
                return
        self.fail(request_id, str(self.outbox.failure))

    def fail(self, request_id: str, reason: str) -> None:
        self.outbox.post(RequestFailed(request_id, reason))

    @contextlib.contextmanager
    def guarded(self, request_id: str | None = None) -> Iterator[None]:
        """A failure is that request's. Without one we may have missed a step, so we stop."""
        try:
            yield
        except Exception as error:
            if request_id is None:
                self.outbox.stop(f"{type(error).__name__}: {error}")
            else:
                self.fail(request_id, f"{type(error).__name__}: {error}")

    def close(self) -> None:
        """Wait for the files that are due. Safe to repeat."""
        atexit.unregister(self.close)
        self.outbox.close()
        packer, self._packer = self._packer, None
        if packer is not None:
            packer.close()


def _make_folder(folder: Path | None) -> Path:
    if folder is None:
        raise ConfigError("DSA_RUNTIME_RECORD_DIR is not set")
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ConfigError(f"DSA_RUNTIME_RECORD_DIR cannot be made: {error}") from None
    if not os.access(folder, os.W_OK | os.X_OK):
        raise ConfigError(f"DSA_RUNTIME_RECORD_DIR cannot be written: {folder}")
    return folder
