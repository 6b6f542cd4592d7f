"""Requests that wait for a data-parallel group, and how they are combined into batches."""

import asyncio
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from dsa_runtime.protocol.tensors import Array
from dsa_runtime.service.backend_support import SelectOptions

# Forming a batch stops after it has skipped this many requests that cannot join it.
_MAX_SKIPPED = 256


class Answer(NamedTuple):
    """A request's indices, and the parameters of its response."""

    indices: Array
    parameters: dict[str, int]


class QueuedRequest(ABC):
    """A checked request. Requests may share a batch if their `batch_key` is equal and not None."""

    model: str
    options: SelectOptions
    batch_key: Hashable
    graph: str  # the name of the CUDA graphs that could run it, or empty if there are none
    rows: int
    columns: int
    verify: bool
    future: "asyncio.Future[Answer]"

    def abandoned(self) -> bool:
        """Whether nobody needs the answer any more."""
        return False

    @abstractmethod
    def fits(self, rows: int, columns: int) -> bool:
        """Whether a batch of such requests may grow to this size."""

    @staticmethod
    @abstractmethod
    def build_inputs(requests: Sequence[Any], rows: int, columns: int) -> dict[str, Array]:
        """A batch's arrays, for the executor. Raises `ServiceError` if a request is invalid."""


class RequestBatch(NamedTuple):
    """Requests that run together, with their total rows and their largest number of columns."""

    requests: list[QueuedRequest]
    rows: int
    columns: int

    def halves(self) -> list["RequestBatch"]:
        middle = len(self.requests) // 2
        return [
            RequestBatch(half, sum(each.rows for each in half), max(each.columns for each in half))
            for half in (self.requests[:middle], self.requests[middle:])
        ]


def take_batch(queue: deque[QueuedRequest], max_rows: int) -> RequestBatch:
    """Remove the oldest request, and the later ones that can share its batch."""
    first = queue.popleft()
    taken, rows, columns = [first], first.rows, first.columns
    skipped: list[QueuedRequest] = []
    while first.batch_key is not None and queue and len(skipped) < _MAX_SKIPPED:
        if max(rows, len(taken)) >= max_rows:  # a request may have no rows
            break
        request = queue.popleft()
        grown = rows + request.rows, max(columns, request.columns)
        if request.batch_key == first.batch_key and grown[0] <= max_rows and request.fits(*grown):
            taken.append(request)
            rows, columns = grown
        else:
            skipped.append(request)
    queue.extendleft(reversed(skipped))
    return RequestBatch(taken, rows, columns)
