"""`EngineRecorder`: what an engine's hooks call, on one rank of each attention TP group.

Once it has started, no call waits for the GPU, the writer process or the disk, and none raises: a
request that cannot be recorded is told why, and is still answered.
"""

import atexit
import logging
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from dsa_runtime.adapters.recording.folder import prepare_folder
from dsa_runtime.adapters.recording.requests import Destinations, RecordedRequest
from dsa_runtime.adapters.recording.ring import CpuPacker, GpuPacker, Ring, RingShape
from dsa_runtime.adapters.recording.writer import (
    RequestDone,
    RequestFailed,
    RowsDone,
    SlotsCopied,
    StepMissed,
    WriterSettings,
)
from dsa_runtime.adapters.recording.writer_client import WriterClient
from dsa_runtime.config.plugin import PluginConfig
from dsa_runtime.errors import ConfigError, UnavailableError
from dsa_runtime.models.description import ModelDescription
from dsa_runtime.models.families.registry import describe
from dsa_runtime.recordings.recorded_model import RecordedModel
from dsa_runtime.recordings.rice import Integers
from dsa_runtime.tracing import between_graphs

LOOPBACK = "127.0.0.1"
_POOLING_MODELS = ("deepseek_v4", "glm5_next")  # those whose layers we score in the engines
# An engine has two steps in flight while the writer reads a third, and a step is never split
# across the end of the ring.
_STEPS_IN_RING = 4
_FEWEST_RING_ROWS = 16384  # about a second of decoding, so that the writer process may pause
# Each message wakes a thread, which takes the GIL from the engine. Decode steps are therefore
# reported together: before a message that needs them, or when they fill this part of the ring.
_UNREPORTED_PART = 1 / 16
_log = logging.getLogger(__name__)


class Unrecordable(NamedTuple):
    reason: str


class _Guard(AbstractContextManager[None]):
    """Swallows an exception, and gives its text to `report`. It is cheaper than a generator."""

    def __init__(self, report: Callable[[str], None]) -> None:
        self._report = report

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if isinstance(error, Exception):
            self._report(f"{type(error).__name__}: {error}")
            return True
        return False


def describe_recordable(
    config: PluginConfig, model_config: Any, unsupported: Mapping[str, object]
) -> ModelDescription | Unrecordable:
    """The model to record, or why the engine cannot be recorded. Under `strict`, that raises.

    Args:
        model_config: the model's `config.json`, as a mapping or a transformers config.
        unsupported: the engine's features that recording cannot follow, and whether each is on.
    """
    try:
        if found := [name for name, is_on in unsupported.items() if is_on]:
            raise ConfigError(f"it does not work with {' or '.join(found)}")
        model = describe(model_config)
        if not (model.selects_tokens or model.model_type in _POOLING_MODELS):
            raise ConfigError(
                f"the plug-in does not score {model.model_type}'s pooled keys or blocks"
            )
        return model
    except ConfigError as error:
        reason = f"dsa-runtime cannot record: {error}"
    if config.strict:
        raise ConfigError(reason)
    return Unrecordable(reason)


class EngineRecorder:
    """Create the recorder before the engine captures any CUDA graph.

    Args:
        step_rows: the most tokens in one of the engine's steps.
        context: the most tokens in a request.
        host: this machine's address, as the engine's front end reaches it.
        arithmetic: the name of how the engine quantises queries and keys, if it is known.
    """

    def __init__(
        self,
        config: PluginConfig,
        model: ModelDescription | Unrecordable,
        step_rows: int,
        context: int,
        device: torch.device,
        host: str = LOOPBACK,
        arithmetic: str | None = None,
    ) -> None:
        self._folder = folder = config.record_dir
        if folder is not None:
            prepare_folder(folder)
        self.writer = WriterClient(folder, device)
        self.guard = _Guard(self.writer.stop)
        """For the hooks around a step. An exception may lose the step, so all recording stops."""
        self._step: range | None = None  # the current step's places in the ring
        self._unreported = range(0)
        self._stream: torch.cuda.Stream | None = None  # on which the last step ran
        self._packer: CpuPacker | GpuPacker | None = None
        atexit.register(self.close)
        if isinstance(model, Unrecordable):
            self.writer.failure = model.reason
            _log.warning("%s. Every request will get this error for a recording", model.reason)
            return
        facts = model.facts() | ({} if arithmetic is None else {"arithmetic": arithmetic})
        self._model = RecordedModel(model.k, model.sources, facts)
        self._columns = {layer: column for column, layer in enumerate(self._model.selecting)}
        rows = max(_STEPS_IN_RING * step_rows, _FEWEST_RING_ROWS)
        keys = context // model.tokens_per_key
        shape = RingShape.of(rows, len(self._columns), self._model.k, keys)
        settings = WriterSettings(folder, host, self._model, model.grouping(), shape)
        self._ring = ring = self._start_writer(settings)
        on_cpu = device.type == "cpu"
        self._packer = CpuPacker(ring) if on_cpu else GpuPacker(ring, device, config.kernels)
        _log.warning(
            "dsa-runtime records %s, through %.1f GB of pinned memory",
            "the requests that ask" if folder is None else f"into {folder}",
            shape.nbytes / 1e9,
        )

    @property
    def destinations(self) -> Destinations:
        return Destinations(self._folder, self.writer.address, self.writer.failure)

    def begin_step(self, slots: Tensor, token_ids: Tensor, positions: Tensor) -> None:
        """Before the model runs, outside any graph: the cache slot, id and position of each row."""
        if self._packer is not None and self.writer.failure is None and (rows := slots.shape[0]):
            with self.guard:
                if (place := self._ring.reserve(rows)) is None:
                    self._report_rows()
                    tokens = torch.stack([slots, token_ids[:rows], positions[:rows]])
                    self.writer.post_values(tokens, StepMissed)
                else:
                    self._packer.begin_step(place, (slots, token_ids, positions))
                    self._step = range(place, place + rows)

    @between_graphs
    def observe(self, layer: int, positions: Tensor, step: Any = None) -> None:
        """The indexer's observer. Outside a step, as in a draft model, it writes nothing."""
        if self._packer is None or not positions.shape[0]:
            return
        if layer in self._columns and positions.shape[1] == self._model.k:
            with self.guard:
                self._packer.pack(self._columns[layer], positions)
        elif self._step is not None:
            self.writer.stop(
                f"layer {layer} selected {positions.shape[1]} keys, "
                "which is not what the model's config says"
            )

    def end_step(self) -> None:
        """After the model has run, on the same stream. It may be called without a step."""
        step, self._step = self._step, None
        if step is not None and self._packer is not None:
            with self.guard:
                self._packer.end_step()
                size = self._ring.shape.rows
                if step.start % size == 0:  # the ring has wrapped, and may have skipped rows
                    self._report_rows()
                self._unreported = range((self._unreported or step).start, step.stop)
                self._stream = self.writer.current_stream()
                if len(self._unreported) >= _UNREPORTED_PART * size:
                    self._report_rows()

    def copy_slots(self, sources: Integers, targets: Integers) -> None:
        """The engine copies the keys of these cache slots before its next step."""
        self._report_rows()
        self.writer.post(SlotsCopied(sources, targets))

    def finish(
        self, request: RecordedRequest, token_ids: Sequence[int] | Integers, slots: Tensor
    ) -> None:
        """Call this before a later step fills the request's slots again.

        Args:
            token_ids, slots: of the tokens that the model was given, from `request.first_token`
                on. `slots` may be on either device.
        """
        with self.guard:
            if self.writer.failure is None:
                self._report_rows()
                ids = np.array(token_ids, np.int64)
                self.writer.post_values(slots, lambda own: RequestDone(request, ids, own))
                return
        self.fail(request, str(self.writer.failure))

    def fail(self, request: RecordedRequest, reason: str) -> None:
        self.writer.post(RequestFailed(request, reason))

    def guarding(self, request: RecordedRequest) -> AbstractContextManager[None]:
        """Within the block, an exception fails `request` alone."""
        return _Guard(lambda reason: self.fail(request, reason))

    def close(self) -> None:
        """Wait for the files that are due. Safe to repeat."""
        atexit.unregister(self.close)
        self.writer.close()
        packer, self._packer = self._packer, None
        if packer is not None:
            packer.close()

    def _start_writer(self, settings: WriterSettings) -> Ring:
        try:
            with open(os.memfd_create("dsa-runtime-recording"), "r+b") as memory:
                memory.truncate(settings.shape.nbytes)
                ring = Ring(settings.shape, memory.fileno())
                self.writer.start_process(settings, memory.fileno())
        except OSError as error:
            self.close()
            raise UnavailableError(
                f"dsa-runtime cannot start recording: {error}. It needs a process, a port on "
                f"{settings.host}, and {settings.shape.nbytes:,} bytes of shared memory, which "
                "count against ulimit -f and ulimit -v"
            ) from error
        return ring

    def _report_rows(self) -> None:
        rows, self._unreported = self._unreported, range(0)
        if rows:
            self.writer.post(RowsDone(rows.start, len(rows)), self._stream)
