"""Requests that wait for a group, and how several of them come to share one launch."""

import asyncio
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from dsa_runtime.protocol.tensors import Array
from dsa_runtime.service.abilities import Options

# How many requests that cannot join a launch are passed over in search of those that can.
_LOOK_AHEAD = 256


class Answer(NamedTuple):
    indices: Array
    parameters: dict[str, int]


class QueuedRequest(ABC):
    """A checked request. Those with the same `batch_key`, unless it is None, may share a launch."""

    model: str
    options: Options
    batch_key: Hashable
    graph: str
    """Which of its executor's CUDA graphs could run it. Empty: none."""
    rows: int
    columns: int
    verify: bool
    future: "asyncio.Future[Answer]"

    def abandoned(self) -> bool:
        """Whether nobody needs the answer any more."""
        return False

    @abstractmethod
    def fits(self, rows: int, columns: int) -> bool:
        """Whether a launch of such requests may grow to this size."""

    @staticmethod
    @abstractmethod
    def pack(requests: Sequence[Any], rows: int, columns: int) -> dict[str, Array]:
        """What the model's executor takes. Raises `ServiceError` if some request cannot run."""


class SharedLaunch(NamedTuple):
    """Requests that run together, with the sum of their rows and the most of their columns."""

    requests: list[QueuedRequest]
    rows: int
    columns: int

    def halves(self) -> list["SharedLaunch"]:
        middle = len(self.requests) // 2
        return [
            SharedLaunch(half, sum(each.rows for each in half), max(each.columns for each in half))
            for half in (self.requests[:middle], self.requests[middle:])
        ]


def take_launch(queue: deque[QueuedRequest], most_rows: int) -> SharedLaunch:
    """Remove the oldest request, and those that can share its launch."""
    first = queue.popleft()
    taken, rows, columns = [first], first.rows, first.columns
    passed_over: list[QueuedRequest] = []
    while first.batch_key is not None and queue and len(passed_over) < _LOOK_AHEAD:
        if max(rows, len(taken)) >= most_rows:  # a request may have no rows
            break
        request = queue.popleft()
        grown = rows + request.rows, max(columns, request.columns)
        if request.batch_key == first.batch_key and grown[0] <= most_rows and request.fits(*grown):
            taken.append(request)
            rows, columns = grown
        else:
            passed_over.append(request)
    queue.extendleft(reversed(passed_over))
    return SharedLaunch(taken, rows, columns)
