"""How a recording gets from the writer process into a response, without passing the scheduler.

The scheduler sends only a small `Ticket` along with a request's output. The engine's front end, the
process that answers clients, redeems it over TCP when the request has ended. It sends the ticket's
key and a token position, and receives a status byte, a length and that many bytes.
"""

import asyncio
import contextlib
import json
import socket
import socketserver
import struct
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from dsa_runtime.adapters.engines.metrics import metric
from dsa_runtime.adapters.recording.responses import NOT_CACHED, RecordingOutcome

Address = tuple[str, int]
MakeOutcome = Callable[[int], RecordingOutcome]
"""Assembles a request's recording, up to the token position that it is given."""

_QUESTION, _ANSWER = struct.Struct("<32sQ"), struct.Struct("<?Q")
_WAIT_SECONDS = 60.0  # for the engine to report a request's end
_KEEP_SECONDS = 600.0  # for a ticket to be redeemed
# The event loop's own executor also tokenises prompts, which must not queue behind recordings.
_fetching = ThreadPoolExecutor(32, "dsa-recording")


class Ticket(NamedTuple):
    """Where a request's recording will be, or why there will be none."""

    writer: Address | None = None
    key: str = ""
    error: str = NOT_CACHED  # a request that never ran has no output to carry a ticket

    def to_text(self) -> str:
        return json.dumps(self)

    @classmethod
    def from_text(cls, text: str) -> "Ticket":
        writer, key, error = json.loads(text)
        return cls(writer and tuple(writer), key, error)

    def redeem(self, stop: int = sys.maxsize) -> RecordingOutcome:
        """Wait for the recording of the tokens before position `stop`, or for the reason."""
        outcome = self._fetch(stop)
        metric("recordings", outcome="failed" if outcome.data is None else "made").add()
        return outcome

    def _fetch(self, stop: int) -> RecordingOutcome:
        if self.writer is None:
            return RecordingOutcome(error=self.error)
        try:
            with (
                socket.create_connection(self.writer, 2 * _WAIT_SECONDS) as connection,
                connection.makefile("rb") as answer,
            ):
                connection.sendall(_QUESTION.pack(self.key.encode(), stop))
                is_recording, size = _ANSWER.unpack(answer.read(_ANSWER.size))
                if len(data := answer.read(size)) < size:
                    raise ConnectionError("the answer was cut off")
        except (OSError, struct.error, MemoryError) as error:
            host, port = self.writer
            return RecordingOutcome(
                error=f"the writer process at {host}:{port} did not answer: {error!r}"
            )
        return RecordingOutcome(data) if is_recording else RecordingOutcome(error=data.decode())

    async def redeem_async(self, stop: int = sys.maxsize) -> RecordingOutcome:
        return await asyncio.get_running_loop().run_in_executor(_fetching, self.redeem, stop)


class RecordingServer(socketserver.ThreadingTCPServer):
    """The writer process's side. It listens on a free port of `host`, in threads of its own."""

    request_queue_size = 1024
    daemon_threads = True

    def __init__(self, host: str) -> None:
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        super().__init__((host, 0), _Handler)
        self.address: Address = host, self.server_address[1]
        self._offers: dict[str, tuple[float, MakeOutcome]] = {}  # oldest first
        self._changed = threading.Condition()
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def offer(self, key: str, make: MakeOutcome) -> None:
        with self._changed:
            self._offers[key] = time.monotonic() + _KEEP_SECONDS, make
            self._changed.notify_all()

    def take(self, key: str, stop: int) -> RecordingOutcome:
        """The front end may ask before the engine has reported the request's end."""
        with self._changed:
            if not self._changed.wait_for(lambda: key in self._offers, _WAIT_SECONDS):
                return RecordingOutcome(
                    error=f"the engine did not report its end in {_WAIT_SECONDS:g} s"
                )
            _, make = self._offers.pop(key)
        return make(stop)

    def service_actions(self) -> None:
        """Called twice a second. Forgets the recordings of clients that have hung up."""
        with self._changed:
            while self._offers and next(iter(self._offers.values()))[0] < time.monotonic():
                del self._offers[next(iter(self._offers))]


class _Handler(socketserver.StreamRequestHandler):
    server: RecordingServer
    timeout = _WAIT_SECONDS
    disable_nagle_algorithm = True

    def handle(self) -> None:
        with contextlib.suppress(OSError, struct.error):  # the peer left, or is no front end
            key, stop = _QUESTION.unpack(self.rfile.read(_QUESTION.size))
            data, error = self.server.take(key.decode("latin-1"), stop)
            answer = str(error).encode(errors="replace") if data is None else data
            self.wfile.write(_ANSWER.pack(data is not None, len(answer)))
            self.wfile.write(answer)
