"""Counts the host memory that open requests hold, and enforces --max-queued-mb."""

import ctypes
import platform
import threading
import time

from dsa_runtime.protocol.refusal import too_large, unavailable
from dsa_runtime.service.config import MIB

_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


class MemoryBudget:
    """The bytes that all open requests may hold together."""

    def __init__(self, limit: int) -> None:
        self.limit, self.used = limit, 0
        self.lock = threading.Lock()  # a long body is parsed on another thread
        self.last_progress = time.monotonic()  # when any request last received or sent data
        self._trimming = False

    def add(self, size: int) -> None:
        """The caller holds `lock`. Trimming starts at 1/16 of the limit, and stops at 1/64."""
        self.used += size
        trimming = self.used > self.limit // (64 if self._trimming else 16)
        if trimming != self._trimming:
            self._trimming = trimming
            _set_malloc_trimming(trimming)


class Reservation:
    """The part of a `MemoryBudget` that one request holds."""

    def __init__(self, budget: MemoryBudget) -> None:
        self._budget, self.held = budget, 0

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
        self._budget.last_progress = time.monotonic()

    def release(self, size: int) -> None:
        with self._budget.lock:
            self.held -= size
            self._budget.add(-size)


def _set_malloc_trimming(on: bool) -> None:
    """Make glibc return freed memory to the system at once, or let it keep freed blocks again.

    glibc keeps freed blocks of up to 32 MiB in each thread's heap, so growing bodies can leave as
    much memory unused as the budget has counted. Trimming slows later allocations, which is why
    it is on only while the queue is filling. 128 KiB and 32 MiB bound glibc's own threshold.
    """
    if _GLIBC is not None:
        largest_kept = 128 << 10 if on else 32 * MIB
        _GLIBC.mallopt(_M_MMAP_THRESHOLD, largest_kept)
        _GLIBC.mallopt(_M_TRIM_THRESHOLD, 2 * largest_kept)
        if on:
            _GLIBC.malloc_trim(0)
