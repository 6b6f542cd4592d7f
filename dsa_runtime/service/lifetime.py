"""Ends a rank's process: on SIGTERM or SIGINT, or when the rank freezes."""

import contextlib
import ctypes
import math
import os
import signal
import sys
import time
from typing import NoReturn

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)
_CLOCK_MONOTONIC = 1
_SIGEV_SIGNAL = 0
# The timer is restarted at most this often, which saves a system call for most commands.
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
    """Notes SIGTERM and SIGINT, and kills a rank that does not call `extend` for `limit` seconds.

    A frozen process runs no thread and no handler, and torchrun waits 30 s before it sends
    SIGKILL. The deadline is therefore a timer in the Linux kernel, which sends SIGKILL itself.
    """

    def __init__(self, limit: float | None) -> None:
        self.signalled = False  # set by the signal handler, which cannot run during a collective
        self._wakeup, signal_writer = os.pipe()
        self._arrived = False
        os.set_blocking(self._wakeup, False)
        os.set_blocking(signal_writer, False)
        signal.set_wakeup_fd(signal_writer, warn_on_full_buffer=False)
        self._timer: ctypes.c_void_p | None = None
        self._extended = -math.inf
        for number in _STOP_SIGNALS:
            signal.signal(number, self._note_signal)
        if limit is not None and sys.platform == "linux":
            self._librt = ctypes.PyDLL("librt.so.1", use_errno=True)
            self._timer = ctypes.c_void_p()
            event = _SignalEvent(None, signal.SIGKILL, _SIGEV_SIGNAL)
            _checked(
                self._librt.timer_create(
                    _CLOCK_MONOTONIC, ctypes.byref(event), ctypes.byref(self._timer)
                )
            )
            self._timer_spec = (ctypes.c_long * 4)(0, 0, int(limit), int(limit % 1 * 1e9))

    def signal_arrived(self) -> bool:
        """Like `signalled`, for another thread: true even while the main thread is blocked."""
        with contextlib.suppress(BlockingIOError):  # Python writes a byte for each handled signal
            self._arrived |= any(each in _STOP_SIGNALS for each in os.read(self._wakeup, 256))
        return self._arrived

    def extend(self) -> None:
        """Start or restart the timer."""
        if self._timer is not None and (now := time.monotonic()) > self._extended + _REARM_SECONDS:
            self._extended = now
            _checked(self._librt.timer_settime(self._timer, 0, self._timer_spec, None))

    def _note_signal(self, *_: object) -> None:
        self.signalled = True


def _checked(result: int) -> None:
    if result != 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
