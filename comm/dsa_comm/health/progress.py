"""Lets the watchdog's thread see a stuck CUDA stream, by polling events that the caller records."""

import time

import torch


class StreamProgress:
    """The caller records an event after each collective, and the watchdog times one at a time.

    There are two events. While the watchdog waits for one, the caller keeps re-recording the other.
    A `mark` therefore costs one record, and a busy stream is not mistaken for a stuck one.
    """

    def __init__(self, device: torch.device) -> None:
        self._open, self._timed = torch.Event(device), torch.Event(device)
        self._marks = self._marks_taken = 0
        self._since: float | None = None

    def mark(self) -> None:
        self._open.record()
        self._marks += 1

    def waited(self) -> float:
        """For how many seconds the event that is being timed has been pending."""
        if self._since is not None and self._timed.query():
            self._since = None
        if self._since is None and self._marks != self._marks_taken:
            self._marks_taken = self._marks
            self._open, self._timed = self._timed, self._open
            self._since = time.monotonic()
        return 0.0 if self._since is None else time.monotonic() - self._since
