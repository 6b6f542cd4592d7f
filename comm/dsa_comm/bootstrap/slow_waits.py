"""Logs what start-up is waiting for, once the wait has become unusually long."""

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

_log = logging.getLogger(__name__)
# Healthy ranks reach start-up some seconds apart, and that is not worth a log line.
_FIRST_SECONDS = 10.0
_LATER_SECONDS = 30.0
_TICK_SECONDS = 0.25


class SlowWait:
    """For a polling loop, which calls `log_if_due` each time it finds that it must wait on."""

    def __init__(self, waiter: str) -> None:
        self._waiter, self._started, self._due = waiter, time.monotonic(), _FIRST_SECONDS

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._started

    @property
    def is_long(self) -> bool:
        """True from halfway to the first log line."""
        return self.seconds > _FIRST_SECONDS / 2

    def log_if_due(self, awaited: str) -> None:
        if (seconds := self.seconds) > self._due:
            self._due = seconds + _LATER_SECONDS
            _log.warning("%s has waited %.0f s for %s", self._waiter, seconds, awaited)


@contextmanager
def log_if_slow(waiter: str, awaited: str) -> Iterator[None]:
    """A `SlowWait` for a blocking call. A background thread writes the log lines."""
    wait, over = SlowWait(waiter), threading.Event()

    def keep_logging() -> None:
        while not over.wait(_TICK_SECONDS):
            wait.log_if_due(awaited)

    thread = threading.Thread(target=keep_logging, name="dsa_comm slow wait", daemon=True)
    thread.start()
    try:
        yield
    finally:
        over.set()
        thread.join()
