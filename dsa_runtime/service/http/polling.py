"""Keeps the event loop awake between requests that follow each other closely.

A core that has slept wakes late and runs its next request slowly, above all in a virtual machine.
"""

import asyncio
import math
import time


class Polling:
    """Polls for `seconds` after an answer, if its request came that soon after the one before."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._answered = self._until = -math.inf
        self._running = False

    def pause(self) -> None:
        """There is work to do, for which other threads may need the interpreter."""
        self._until = -math.inf

    def resume(self, arrived: float) -> None:
        """The last open request, which came at `arrived` on `perf_counter`, has its answer."""
        brisk = arrived - self._answered < self._seconds
        self._answered = time.perf_counter()
        if brisk:
            self._until = self._answered + self._seconds
            if not self._running:
                self._poll(asyncio.get_running_loop())

    def _poll(self, loop: asyncio.AbstractEventLoop) -> None:
        self._running = time.perf_counter() < self._until
        if self._running:
            loop.call_soon(self._poll, loop)  # with a callback due, the loop does not block
