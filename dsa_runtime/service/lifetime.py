"""Ends a rank's process: on SIGTERM or SIGINT, or when the rank freezes."""

import contextlib
import ctypes
import math
import os
import signal
import sys
import time
from typing import NoReturn

_ENDING = (signal.SIGTERM, signal.SIGINT)
_CLOCK_MONOTONIC = 1
_SIGEV_SIGNAL = 0
# Spares a busy rank a system call for every command.
_REARM_SECONDS = 0.1


class _SignalEvent(ctypes.Structure):
    _fields_ = (
        ("value", ctypes.c_void_p),
        ("signal", ctypes.c_int),
        ("notify", ctypes.c_int),
        ("unused", ctypes.c_byte * 48),
    )


def exit_now(status: int) -> NoReturn:
    """Leave without tearing down groups, which would wait for a rank that is dead or frozen."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError):
            stream.flush()
    os._exit(status)


class Lifetime:
    """Notes SIGTERM and SIGINT, and kills a rank that makes no progress for `patience` seconds.

    A frozen process runs no thread and no handler, and torchrun waits 30 s before it sends
    SIGKILL. So the deadline is a timer in the Linux kernel, which sends SIGKILL itself.
    """

    def __init__(self, patience: float | None) -> None:
        self.signalled = False
        """Set once the main thread has seen a signal, which it cannot inside a collective."""
        self._arrivals, notices = os.pipe()
        self._arrived = False
        os.set_blocking(self._arrivals, False)
        os.set_blocking(notices, False)
        signal.set_wakeup_fd(notices, warn_on_full_buffer=False)
        self._timer: ctypes.c_void_p | None = None
        self._extended = -math.inf
        for number in _ENDING:
            signal.signal(number, self._note_signal)
        if patience is not None and sys.platform == "linux":
            self._librt = ctypes.PyDLL("librt.so.1", use_errno=True)
            self._timer = ctypes.c_void_p()
            event = _SignalEvent(None, signal.SIGKILL, _SIGEV_SIGNAL)
            _checked(
                self._librt.timer_create(
                    _CLOCK_MONOTONIC, ctypes.byref(event), ctypes.byref(self._timer)
                )
            )
            self._once = (ctypes.c_long * 4)(0, 0, int(patience), int(patience % 1 * 1e9))

    def signal_arrived(self) -> bool:
        """Like `signalled`, for another thread: true even while the main thread is held up."""
        with contextlib.suppress(BlockingIOError):  # a byte for each signal that has a handler
            self._arrived |= any(number in _ENDING for number in os.read(self._arrivals, 256))
        return self._arrived

    def extend(self) -> None:
        """Start the deadline, or start it again."""
        if self._timer is not None and (now := time.monotonic()) > self._extended + _REARM_SECONDS:
            self._extended = now
            _checked(self._librt.timer_settime(self._timer, 0, self._once, None))

    def _note_signal(self, *_: object) -> None:
        self.signalled = True


def _checked(result: int) -> None:
    if result != 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
