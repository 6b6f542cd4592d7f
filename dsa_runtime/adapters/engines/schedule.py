"""The lengths of a step's rows, on the host, from which `sync="auto"` chooses in an engine.

One scheduler gives every rank of a TP group the same step, so the ranks need not compare them.
"""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

Sequences = Iterable[tuple[int, int]]
"""For each request of a step, its length in tokens after the step, and its rows in the step."""


class Schedule:
    """Reads a step only if an eager call asks for it, so a graph's replay pays nothing."""

    def __init__(self) -> None:
        self._step: tuple[Callable[[Any], Sequences], Any] | None = None
        self._ranges: dict[tuple[int, int], np.ndarray | None] = {}

    def during(self, run: Callable[[], Any], read: Callable[[Any], Sequences], batch: Any) -> Any:
        """Run a step, whose `Sequences` are `read(batch)`."""
        self._step, self._ranges = (read, batch), {}
        try:
            return run()
        finally:
            self._step = None

    def lengths(self, first: int, rows: int, tokens_per_key: int) -> np.ndarray | None:
        """Estimate the keys in some of the step's rows. None if the host does not know them.

        The requests with the fewest rows are taken to come first, as in vLLM. That matters only
        where a step is several calls, and a wrong estimate costs only time.
        """
        if self._step is None:
            return None
        if (first, rows) not in self._ranges:
            read, batch = self._step
            in_order = sorted(read(batch), key=lambda each: (each[1], each[0]))
            every = [np.arange(end - count, end) + 1 for end, count in in_order]
            own = np.concatenate(every)[first : first + rows] // tokens_per_key if every else None
            self._ranges[first, rows] = own
        return self._ranges[first, rows]
