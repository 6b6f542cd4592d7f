"""`Outbox`: passes an engine's messages to its keeper, in order, from a thread of its own."""

import contextlib
import logging
import multiprocessing
import os
import queue
import subprocess
import sys
import threading
from collections import Counter
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from dsa_comm.driver import ignore_other_threads_captures
from dsa_runtime.adapters.recording import keeper
from dsa_runtime.adapters.recording.folder import save_error
from dsa_runtime.adapters.recording.keeper import (
    KeeperSettings,
    Message,
    RequestDone,
    RequestFailed,
)
from dsa_runtime.errors import UnavailableError

_FLUSH_SECONDS = 60
# It leaves the engine's tree of processes, which SGLang kills, and still writes what is due.
_KEEPER = f"import os; os.fork() and os._exit(0); from {keeper.__name__} import main; main()"
_log = logging.getLogger(__name__)


class Outbox:
    """Without a keeper, it writes each request's error file itself."""

    def __init__(self, folder: Path, device: torch.device) -> None:
        self._folder, self._device = folder, device
        self.failure: str | None = None
        """Why no later request gets a recording."""
        self.keeper_id: int | None = None
        """The process's."""
        self._connection: Connection | None = None
        self._queue: queue.SimpleQueue[tuple[Any, Message] | None] = queue.SimpleQueue()
        self._due: Counter[str] = Counter()  # the requests that have no file yet
        self._lock, self._dismissed = threading.Lock(), False
        self._threads: list[threading.Thread] = []
        self._start(self._send)

    def start_keeper(self, settings: KeeperSettings, memory: int) -> None:
        """`memory` is the ring's descriptor.

        An engine's worker may be a daemon, which `multiprocessing` allows no children.
        """
        ours, theirs = multiprocessing.Pipe()
        variables = {"PYTHONPATH": os.pathsep.join(sys.path), "CUDA_VISIBLE_DEVICES": ""}
        with theirs:
            shared = theirs.fileno(), memory
            subprocess.run(
                [sys.executable, "-c", _KEEPER, *map(str, shared)],
                stdin=subprocess.DEVNULL,
                pass_fds=shared,
                env={**os.environ, **variables, "OMP_NUM_THREADS": "1"},
                start_new_session=True,  # out of the reach of Ctrl-C
                check=False,
            )
        try:
            ours.send(settings)
            self.keeper_id = ours.recv()
        except (EOFError, OSError):
            raise UnavailableError("the recorder's process did not start; see above") from None
        self._connection = ours
        self._start(lambda: self._listen(ours))

    def current_stream(self) -> torch.cuda.Stream | None:
        return torch.cuda.current_stream(self._device) if self._device.type == "cuda" else None

    def post(self, message: Message, after: torch.cuda.Stream | None = None) -> None:
        """It is sent once the stream `after` has done what it has been given so far."""
        arrived = None
        if after is not None:
            arrived = torch.cuda.Event(blocking=True)
            arrived.record(after)
        self._queue.put((arrived, message))

    def post_after(self, values: Tensor, message: Callable[[Any], Message]) -> None:
        """Once the current stream has copied `values` to the host, send a message of them."""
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

    def _start(self, work: Callable[[], None]) -> None:
        self._threads.append(threading.Thread(target=work, name="dsa-recorder", daemon=True))
        self._threads[-1].start()

    def _send(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.set_device(self._device)
            ignore_other_threads_captures()
        for arrived, message in iter(self._queue.get, None):
            with self._lock:
                connection = self._connection
                if isinstance(message, RequestDone | RequestFailed):
                    self._due[message.request_id] += 1
            if connection is None:
                self._give_up()
            elif self._has_arrived(arrived):
                with contextlib.suppress(OSError):  # `_listen` learns of it too
                    connection.send(message)
        self._dismiss_keeper()

    def _has_arrived(self, event: Any) -> bool:
        try:
            if event is not None:
                event.synchronize()
        except RuntimeError as error:
            self.stop(f"the GPU failed ({error})")
            self._dismiss_keeper()
            return False
        return True

    def _dismiss_keeper(self) -> None:
        """It takes no later message, and ends when it has written what it was sent."""
        self._dismissed = True
        if (connection := self._connection) is not None:
            with contextlib.suppress(OSError):
                connection.send(None)

    def _listen(self, connection: Connection) -> None:
        """The keeper names each request whose file it has written."""
        with contextlib.suppress(EOFError, OSError):
            while True:
                written = connection.recv()
                with self._lock:
                    self._due -= Counter([written])
        if not self._dismissed:
            self.stop(
                f"the recorder's process, {self.keeper_id}, ended; it may have run out of memory"
            )
        with self._lock:
            self._connection = None
        self._give_up()

    def _give_up(self) -> None:
        with self._lock:
            due, self._due = self._due, Counter()
        for request_id in due:
            save_error(self._folder, request_id, self.failure or "the engine has shut down")
