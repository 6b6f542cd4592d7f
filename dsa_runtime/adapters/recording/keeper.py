"""The keeper: a process beside an engine's, which holds each cache slot's row and writes the files.

As a thread, its work would hold the interpreter that the engine schedules with. It ends when the
engine's process does, once it has written what is waiting.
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

from dsa_runtime.adapters.recording.assembly import KeptRow, RecordedModel, assemble
from dsa_runtime.adapters.recording.folder import save_error, save_recording
from dsa_runtime.adapters.recording.ring import Ring, RingShape
from dsa_runtime.recordings.rice import Integers

_WRITERS = 4  # checksums and the disk leave the interpreter free; more would only queue for it
_SWITCH_SECONDS = 1e-4  # how long a writer can keep the interpreter from emptying the ring


class KeeperSettings(NamedTuple):
    folder: Path
    model: RecordedModel
    shape: RingShape
    backlog_bytes: int = 32_000_000_000
    """With this much waiting for the disk, a request gets an error instead."""


class RowsDone(NamedTuple):
    """The unbroken rows of one or more steps."""

    place: int
    rows: int


class StepMissed(NamedTuple):
    """The ring had no room for it."""

    facts: Integers
    """`[3, rows]` cache slots, token ids and positions."""


class SlotsCopied(NamedTuple):
    sources: Integers
    targets: Integers


class RequestDone(NamedTuple):
    slots: Integers
    request_id: str
    token_ids: Integers


class RequestFailed(NamedTuple):
    request_id: str
    reason: str


Message = RowsDone | StepMissed | SlotsCopied | RequestDone | RequestFailed


class Keeper:
    """Takes messages in the engine's order, so a slot is read before it is used again.

    Args:
        written: is given each request's id once it has its file, by one thread at a time.
    """

    def __init__(
        self, settings: KeeperSettings, ring: Ring, written: Callable[[str], None]
    ) -> None:
        self._settings, self._ring, self._written = settings, ring, written
        self._by_slot: dict[int, KeptRow | None] = {}
        self._writers = [ThreadPoolExecutor(1) for _ in range(_WRITERS)]
        self._waiting_bytes, self._lock = 0, threading.Lock()

    def take(self, message: Message) -> None:
        """It never waits for the disk."""
        if isinstance(message, RowsDone):
            self._keep(*self._ring.take(*message))
        elif isinstance(message, StepMissed):
            self._keep(message.facts, [None] * message.facts.shape[1])
        elif isinstance(message, SlotsCopied):
            rows = list(map(self._by_slot.get, message.sources.tolist()))
            self._by_slot.update(zip(message.targets.tolist(), rows, strict=True))
        elif isinstance(message, RequestDone):
            self._queue(message)
        else:
            self._submit(message.request_id, save_error, self._settings.folder, *message)

    def close(self) -> None:
        for writer in self._writers:
            writer.shutdown()

    def _keep(self, facts: Integers, records: Sequence[bytes | None]) -> None:
        slots, tokens, positions = facts.tolist()
        self._by_slot.update(zip(slots, zip(tokens, positions, records, strict=True), strict=True))

    def _queue(self, request: RequestDone) -> None:
        rows = list(map(self._by_slot.get, request.slots.tolist()))
        size = sum(len(row[2] or b"") for row in rows if row)
        with self._lock:
            waiting = self._waiting_bytes
            if has_room := waiting < self._settings.backlog_bytes:
                self._waiting_bytes += size
        if has_room:
            self._submit(request.request_id, self._write, request, rows, size)
        else:
            reason = f"the disk is too slow: {waiting:,} bytes of recordings were waiting for it"
            self.take(RequestFailed(request.request_id, reason))

    def _write(self, request: RequestDone, rows: list[KeptRow | None], size: int) -> None:
        folder, model = self._settings.folder, self._settings.model
        try:
            save_recording(folder, request.request_id, assemble(model, request.token_ids, rows))
        except Exception as error:  # whatever it is, someone waits for a file
            save_error(folder, request.request_id, str(error) or repr(error))
        finally:
            with self._lock:
                self._waiting_bytes -= size

    def _submit(self, request_id: str, write: Callable[..., None], *arguments: object) -> None:
        """An id always has the same writer, so that the last request to use it has the file."""
        writer = self._writers[hash(request_id) % _WRITERS]
        writer.submit(write, *arguments)
        writer.submit(self._report, request_id)

    def _report(self, request_id: str) -> None:
        with self._lock, contextlib.suppress(OSError):  # the engine may have ended
            self._written(request_id)


def main() -> None:
    """The arguments are two open descriptors: the engine's connection and the ring's memory."""
    connection = Connection(int(sys.argv[1]))
    settings: KeeperSettings = connection.recv()
    keeper = Keeper(settings, Ring(settings.shape, int(sys.argv[2])), connection.send)
    sys.setswitchinterval(_SWITCH_SECONDS)
    with connection, contextlib.closing(keeper), contextlib.suppress(EOFError, OSError):
        connection.send(os.getpid())
        while (message := connection.recv()) is not None:
            keeper.take(message)
