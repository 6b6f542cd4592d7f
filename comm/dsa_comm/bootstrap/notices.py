"""Log lines that say whom a start-up is waiting for, once it has waited longer than is usual."""

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

_log = logging.getLogger(__name__)
# Healthy ranks reach start-up some seconds apart, which deserves no line.
_FIRST_SECONDS = 10.0
_LATER_SECONDS = 30.0
_TICK_SECONDS = 0.25


class Wait:
    """One wait of `waiter`, which polls and calls `note` each time that it is still waiting."""

    def __init__(self, waiter: str) -> None:
        self._waiter, self._started, self._due = waiter, time.monotonic(), _FIRST_SECONDS

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._started

    @property
    def is_long(self) -> bool:
        """Half of the time to the first line has passed."""
        return self.seconds > _FIRST_SECONDS / 2

    def note(self, awaited: str) -> None:
        """Log what is awaited, if a line is due."""
        if (seconds := self.seconds) > self._due:
            self._due = seconds + _LATER_SECONDS
            _log.warning("%s has waited %.0f s for %s", self._waiter, seconds, awaited)


@contextmanager
def blocking_wait(waiter: str, awaited: str) -> Iterator[None]:
    """A `Wait` around a call that does not return to Python meanwhile. A thread logs the lines."""
    wait, over = Wait(waiter), threading.Event()

    def keep_noting() -> None:
        while not over.wait(_TICK_SECONDS):
            wait.note(awaited)

    thread = threading.Thread(target=keep_noting, name="dsa_comm notices", daemon=True)
    thread.start()
    try:
        yield
    finally:
        over.set()
        thread.join()
