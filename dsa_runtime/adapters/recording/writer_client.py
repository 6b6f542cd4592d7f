"""`WriterClient`: starts the writer process, and sends it the engine's messages from a thread."""

import contextlib
import logging
import multiprocessing
import os
import queue
import subprocess
import sys
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from dsa_comm.driver import ignore_other_threads_captures
from dsa_runtime.adapters.recording import writer
from dsa_runtime.adapters.recording.delivery import Address
from dsa_runtime.adapters.recording.folder import save_error
from dsa_runtime.adapters.recording.requests import RecordedRequest
from dsa_runtime.adapters.recording.writer import (
    Message,
    RequestDone,
    RequestFailed,
    WriterSettings,
)
from dsa_runtime.errors import UnavailableError

_FLUSH_SECONDS = 60
# SGLang kills its whole process tree. The fork takes the writer out of it, to finish its files.
_PROGRAM = f"import os; os.fork() and os._exit(0); from {writer.__name__} import main; main()"
_log = logging.getLogger(__name__)


class WriterClient:
    """Messages are sent in order. With no writer process, it writes the error files itself."""

    def __init__(self, folder: Path | None, device: torch.device) -> None:
        self._folder, self._device = folder, device
        self.failure: str | None = None
        """Why no later request gets a recording."""
        self.process_id: int | None = None
        self.address: Address | None = None
        """Where the writer process serves recordings for responses."""
        self._connection: Connection | None = None
        self._queue: queue.SimpleQueue[tuple[Any, Message] | None] = queue.SimpleQueue()
        self._unsaved: set[RecordedRequest] = set()
        self._lock, self._told_to_exit = threading.Lock(), False
        self._threads: list[threading.Thread] = []
        self._start_thread(self._send)

    def start_process(self, settings: WriterSettings, ring_descriptor: int) -> None:
        """An engine's worker may be a daemon, to which `multiprocessing` allows no children."""
        ours, theirs = multiprocessing.Pipe()
        variables = {"PYTHONPATH": os.pathsep.join(sys.path), "CUDA_VISIBLE_DEVICES": ""}
        with theirs:
            shared = theirs.fileno(), ring_descriptor
            subprocess.run(
                [sys.executable, "-c", _PROGRAM, *map(str, shared)],
                stdin=subprocess.DEVNULL,
                pass_fds=shared,
                env={**os.environ, **variables, "OMP_NUM_THREADS": "1"},
                start_new_session=True,  # out of the reach of Ctrl-C
                check=False,
            )
        try:
            ours.send(settings)
            started = ours.recv()
        except (EOFError, OSError):
            raise UnavailableError(
                "the recorder's writer process did not start; see above"
            ) from None
        if isinstance(started, OSError):
            raise started
        (self.process_id, self.address), self._connection = started, ours
        self._start_thread(lambda: self._listen(ours))

    def current_stream(self) -> torch.cuda.Stream | None:
        return torch.cuda.current_stream(self._device) if self._device.type == "cuda" else None

    def post(self, message: Message, after: torch.cuda.Stream | None = None) -> None:
        """Queue `message`, to be sent once the stream `after` has finished its present work."""
        event = None
        if after is not None:
            event = torch.cuda.Event(blocking=True)
            event.record(after)
        self._queue.put((event, message))

    def post_values(self, values: Tensor, message: Callable[[Any], Message]) -> None:
        """Queue `message(array)`, to be sent once the stream has copied `values` into the array."""
        copy = values.to("cpu", non_blocking=True, copy=True)
        self.post(message(copy.numpy()), self.current_stream() if values.is_cuda else None)

    def stop(self, cause: str) -> None:
        if self.failure is None:
            self.failure = f"recording has stopped, after {cause}"
            _log.error("dsa-runtime: %s", self.failure)

    def close(self) -> None:
        """Wait for the files that are due."""
        self._queue.put(None)
        for thread in self._threads:
            thread.join(_FLUSH_SECONDS)

    def _start_thread(self, work: Callable[[], None]) -> None:
        self._threads.append(threading.Thread(target=work, name="dsa-recorder", daemon=True))
        self._threads[-1].start()

    def _send(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.set_device(self._device)
            ignore_other_threads_captures()
        for event, message in iter(self._queue.get, None):
            with self._lock:
                connection = self._connection
                if isinstance(message, RequestDone | RequestFailed) and message.request.wants_file:
                    self._unsaved.add(message.request)
            if connection is None:
                self._fail_unsaved()
            elif self._wait_for(event):
                with contextlib.suppress(OSError):  # `_listen` notices a dead writer too
                    connection.send(message)
        self._tell_writer_to_exit()

    def _wait_for(self, event: Any) -> bool:
        """False if the GPU has failed."""
        try:
            if event is not None:
                event.synchronize()
        except RuntimeError as error:
            self.stop(f"the GPU failed ({error})")
            self._tell_writer_to_exit()
            return False
        return True

    def _tell_writer_to_exit(self) -> None:
        """The writer process reads no later message, but saves what it was sent before."""
        self._told_to_exit = True
        if (connection := self._connection) is not None:
            with contextlib.suppress(OSError):
                connection.send(None)

    def _listen(self, connection: Connection) -> None:
        """The writer process sends back each request whose file it has written."""
        with contextlib.suppress(EOFError, OSError):
            while True:
                saved = connection.recv()
                with self._lock:
                    self._unsaved.discard(saved)
        if not self._told_to_exit:
            self.stop(
                f"the writer process, {self.process_id}, ended; it may have run out of memory"
            )
        with self._lock:
            self._connection = None
        self._fail_unsaved()

    def _fail_unsaved(self) -> None:
        with self._lock:
            unsaved, self._unsaved = self._unsaved, set()
        if self._folder is not None:
            for request in unsaved:
                save_error(self._folder, request, self.failure or "the engine has shut down")
