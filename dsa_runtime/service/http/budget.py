"""Counts the memory that open requests hold, against --max-queued-mb."""

import threading
import time

from dsa_runtime.protocol.refusal import too_large, unavailable
from dsa_runtime.service.config import MIB
from dsa_runtime.service.http.allocator import set_frugal


class Budget:
    """A number of bytes that requests draw on."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.used = 0
        self.lock = threading.Lock()  # a long body is parsed on a thread
        self._frugal = False
        self.last_progress = time.monotonic()
        """When a request last got anywhere."""

    def add(self, size: int) -> None:
        """For the holder of `lock`. The allocator turns frugal when a sixteenth is used."""
        self.used += size
        frugal = self.used > self.limit // (64 if self._frugal else 16)
        if frugal != self._frugal:
            self._frugal = frugal
            set_frugal(frugal)


class Claim:
    """One request's share of a `Budget`."""

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self.held = 0

    def check(self, size: int) -> None:
        """Refuse the request if `size` more bytes would not fit now."""
        budget = self._budget
        if self.held + size > budget.limit:
            raise too_large(
                f"this request needs {(self.held + size) / MIB:.1f} MiB, and the server allows "
                f"{budget.limit // MIB} MiB (--max-queued-mb); split it, or send binary data"
            )
        if budget.used + size > budget.limit:
            raise unavailable(
                f"the queue is full: open requests hold {budget.used / MIB:.1f} of "
                f"{budget.limit // MIB} MiB (--max-queued-mb); try again"
            )

    def take(self, size: int) -> None:
        with self._budget.lock:
            self.check(size)
            self.held += size
            self._budget.add(size)
        self.note_progress()

    def note_progress(self) -> None:
        self._budget.last_progress = time.monotonic()

    def release(self, size: int) -> None:
        with self._budget.lock:
            self.held -= size
            self._budget.add(-size)
