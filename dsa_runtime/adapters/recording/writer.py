"""The writer process: it holds each cache slot's row, and makes a recording when a request ends.

It is a process because a thread would compete with the engine's scheduler for the GIL. It ends when
the engine's process does, once it has written the files that are due.
"""

import contextlib
import os
import sys
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

from dsa_runtime.adapters.recording.assembly import SlotRow, assemble
from dsa_runtime.adapters.recording.delivery import RecordingServer
from dsa_runtime.adapters.recording.folder import save_error, save_recording
from dsa_runtime.adapters.recording.requests import RecordedRequest
from dsa_runtime.adapters.recording.responses import RecordingOutcome
from dsa_runtime.adapters.recording.ring import Ring, RingShape
from dsa_runtime.cache.grouping import Grouping
from dsa_runtime.recordings.errors import RecordingError
from dsa_runtime.recordings.recorded_model import RecordedModel
from dsa_runtime.recordings.rice import Integers

_SAVING_THREADS = 4  # checksums and disk writes release the GIL; more would only queue for it
_SWITCH_SECONDS = 1e-4  # how long another thread can keep the GIL from the one that reads the ring


class WriterSettings(NamedTuple):
    folder: Path | None
    host: str
    """The address on which the engine's front end can reach this machine."""
    model: RecordedModel
    grouping: Grouping
    shape: RingShape
    backlog_bytes: int = 32_000_000_000
    """With this much waiting for the disk, a request gets an error file instead."""


class RowsDone(NamedTuple):
    """The GPU has written these consecutive rows of the ring, in one or more steps."""

    place: int
    rows: int


class StepMissed(NamedTuple):
    """The ring had no room for a step, so its cache slots have no known selection."""

    tokens: Integers
    """`[3, rows]` cache slots, token ids and positions."""


class SlotsCopied(NamedTuple):
    sources: Integers
    targets: Integers


class RequestDone(NamedTuple):
    """The arrays begin at `request.first_token`."""

    request: RecordedRequest
    token_ids: Integers
    slots: Integers


class RequestFailed(NamedTuple):
    request: RecordedRequest
    reason: str


Message = RowsDone | StepMissed | SlotsCopied | RequestDone | RequestFailed


class Writer:
    """Handles messages in the engine's order, so a slot is read before it is used again.

    Args:
        on_saved: is called with each request that has got its file, by one thread at a time.
    """

    def __init__(
        self, settings: WriterSettings, ring: Ring, on_saved: Callable[[RecordedRequest], None]
    ) -> None:
        self._settings, self._ring, self._on_saved = settings, ring, on_saved
        self._by_slot: dict[int, SlotRow | None] = {}
        self._saving = ThreadPoolExecutor(_SAVING_THREADS)
        self._waiting_bytes, self._lock = 0, threading.Lock()
        self.server = RecordingServer(settings.host)

    def handle(self, message: Message) -> None:
        """This never waits for the disk or the front end."""
        if isinstance(message, RowsDone):
            self._store(*self._ring.take(*message))
        elif isinstance(message, StepMissed):
            self._store(message.tokens, [None] * message.tokens.shape[1])
        elif isinstance(message, SlotsCopied):
            self._by_slot.update(
                zip(message.targets.tolist(), self._rows(message.sources), strict=True)
            )
        elif isinstance(message, RequestDone):
            self._finish(message.request, message.token_ids, self._rows(message.slots))
        else:
            self._deliver(message.request, lambda *_: RecordingOutcome(error=message.reason), 0)

    def close(self) -> None:
        self._saving.shutdown()
        self.server.shutdown()
        self.server.server_close()

    def _store(self, tokens: Integers, records: Sequence[bytes | None]) -> None:
        slots, ids, positions = tokens.tolist()
        self._by_slot.update(zip(slots, zip(ids, positions, records, strict=True), strict=True))

    def _rows(self, slots: Integers) -> list[SlotRow | None]:
        return list(map(self._by_slot.get, slots.tolist()))

    def _finish(self, request: RecordedRequest, ids: Integers, rows: list[SlotRow | None]) -> None:
        model, grouping = self._settings.model, self._settings.grouping

        def outcome(start: int, stop: int) -> RecordingOutcome:
            own = slice(start - request.first_token, max(stop - request.first_token, 0))
            try:
                return RecordingOutcome(
                    assemble(model, grouping, ids[own], rows[own], start).to_bytes()
                )
            except Exception as error:  # whatever went wrong, someone is waiting for an outcome
                return RecordingOutcome(error=str(error) or repr(error))

        self._deliver(request, outcome, sum(len(row[2] or b"") for row in rows if row))

    def _deliver(
        self, request: RecordedRequest, outcome: Callable[[int, int], RecordingOutcome], size: int
    ) -> None:
        """`outcome(start, stop)` assembles those tokens. `size` is the bytes of all their rows."""
        if (start := request.start) is not None:
            self.server.offer(request.key, lambda stop: outcome(start, stop))
        if (folder := self._settings.folder) is None:
            return
        with self._lock:
            if size and (waiting := self._waiting_bytes) >= self._settings.backlog_bytes:
                reason = (
                    f"the disk is too slow: {waiting:,} bytes of recordings were waiting for it"
                )
                self._saving.submit(
                    self._save, folder, request, lambda *_: RecordingOutcome(error=reason), 0
                )
            else:
                self._waiting_bytes += size
                self._saving.submit(self._save, folder, request, outcome, size)

    def _save(
        self,
        folder: Path,
        request: RecordedRequest,
        outcome: Callable[[int, int], RecordingOutcome],
        size: int,
    ) -> None:
        data, reason = outcome(0, sys.maxsize)
        try:
            if data is None:
                raise RecordingError(reason)
            save_recording(folder, request, data)
        except RecordingError as error:
            save_error(folder, request, str(error))
        with self._lock, contextlib.suppress(OSError):  # the engine may have ended
            self._waiting_bytes -= size
            self._on_saved(request)


def main() -> None:
    """The arguments are two open descriptors: the engine's connection and the ring's memory."""
    connection = Connection(int(sys.argv[1]))
    settings: WriterSettings = connection.recv()
    try:
        writer = Writer(settings, Ring(settings.shape, int(sys.argv[2])), connection.send)
    except OSError as error:
        connection.send(error)
        return
    sys.setswitchinterval(_SWITCH_SECONDS)
    with connection, contextlib.closing(writer), contextlib.suppress(EOFError, OSError):
        connection.send((os.getpid(), writer.server.address))
        while (message := connection.recv()) is not None:
            writer.handle(message)
