"""Requests that wait for a group, and how they form a batch."""

import asyncio
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from dsa_runtime.service.tensors import Array

# How many jobs that cannot join a batch are passed over in search of those that can.
_LOOK_AHEAD = 256


class Answer(NamedTuple):
    indices: Array
    parameters: dict[str, Any]


class Job(ABC):
    """A checked request. Jobs with the same `batch_key`, unless it is None, may share a launch."""

    model: str
    batch_key: Hashable
    rows: int
    columns: int
    verify: bool
    future: "asyncio.Future[Answer]"

    def abandoned(self) -> bool:
        """Whether nobody needs this job any more."""
        return False

    @abstractmethod
    def fits(self, rows: int, columns: int) -> bool:
        """Whether a batch of such jobs may grow to this size."""

    @staticmethod
    @abstractmethod
    def pack(batch: Sequence[Any]) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """The fields and tensors that the model's executor takes."""


def take_batch(queue: deque[Job], most_rows: int) -> list[Job]:
    """Remove the oldest job, and those that can share its launch."""
    batch = [queue.popleft()]
    key, rows, columns = batch[0].batch_key, batch[0].rows, batch[0].columns
    passed_over: list[Job] = []
    while key is not None and queue and rows < most_rows and len(passed_over) < _LOOK_AHEAD:
        job = queue.popleft()
        grown = rows + max(job.rows, 1), max(columns, job.columns)
        if job.batch_key == key and grown[0] <= most_rows and job.fits(*grown):
            batch.append(job)
            rows, columns = grown
        else:
            passed_over.append(job)
    queue.extendleft(reversed(passed_over))
    return batch
