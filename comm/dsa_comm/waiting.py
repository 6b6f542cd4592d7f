"""Waits that end."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from datetime import timedelta
from typing import Any, TypeVar

from dsa_comm.errors import CommError

_T = TypeVar("_T")
# Between slices, signal handlers run and the watchdog's findings are seen.
_SLICE = timedelta(seconds=0.25)


def await_work(work: Any, timeout: float, check: Callable[[], None] | None = None) -> None:
    """Wait for a gloo collective. `check` may end the wait early by raising."""
    deadline = time.monotonic() + timeout
    while True:
        try:
            work.wait(_SLICE)
            return
        except RuntimeError:
            if work.is_completed():
                break
        if check is not None:
            check()
        if time.monotonic() > deadline:
            raise TimeoutError(f"a collective did not finish within the timeout of {timeout:g} s")
    work.wait()  # raises the collective's own error, unless it finished just as a slice ended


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
