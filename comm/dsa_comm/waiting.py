"""Waits for a collective, a CUDA stream or a blocking call, until a timeout or a failed check."""

import ctypes
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from datetime import timedelta
from typing import Any, TypeVar

from dsa_comm.errors import CommError

_T = TypeVar("_T")
# We wait in slices. Between them, signal handlers run and the watchdog's state is checked.
_SLICE = timedelta(seconds=0.25)
# A short wait for the GPU spins, so that it ends on time. A long one sleeps, to free the core.
_SPIN_SECONDS = 0.002
_SLEEP_SECONDS = 0.0002


def keep_until_exit(holder: object) -> None:
    """Leak `holder` on purpose: its destructor could wait for a peer or a graph for ever."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(holder))


def await_work(group: Any, work: Any, timeout: float, check: Callable[[], None] | None) -> None:
    """Wait for a collective of a gloo group. `check` may end the wait early by raising."""
    deadline = time.monotonic() + timeout
    try:
        while not _wait_a_slice(work):
            if check is not None:
                check()
            if time.monotonic() > deadline:
                raise TimeoutError(f"it did not finish within the timeout of {timeout:g} s")
    except BaseException:
        if not work.is_completed():
            keep_until_exit((group, work))
        raise


def _wait_a_slice(work: Any) -> bool:
    try:
        work.wait(_SLICE)
    except RuntimeError:
        if not work.is_completed():
            return False
        work.wait()  # raises the collective's own error, unless it finished as the slice ended
    return True


def await_stream(stream: Any, check: Callable[[], None]) -> None:
    """Wait for a CUDA stream by polling, so that `check` can end the wait by raising."""
    started = time.monotonic()
    while not stream.query():
        check()
        if time.monotonic() - started > _SPIN_SECONDS:
            time.sleep(_SLEEP_SECONDS)


def call_within(seconds: float, what: str, action: Callable[[], _T]) -> _T:
    """Run a call that cannot be interrupted on a thread, and abandon it after `seconds`."""
    outcome: Future[_T] = Future()

    def run() -> None:
        try:
            outcome.set_result(action())
        except Exception as error:
            outcome.set_exception(error)

    thread = threading.Thread(target=run, name=f"dsa_comm {what}", daemon=True)
    thread.start()
    thread.join(seconds)
    if not outcome.done():
        raise CommError(f"{what} did not finish within {seconds:g} s")
    return outcome.result()
