"""Requests that wait for a group, and how they form a batch."""

import asyncio
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from dsa_runtime.protocol.tensors import Array

Packed = tuple[dict[str, Any], dict[str, Array]]
"""A command's fields and arrays."""

# How many jobs that cannot join a batch are passed over in search of those that can.
_LOOK_AHEAD = 256


class Answer(NamedTuple):
    indices: Array
    parameters: dict[str, int]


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
    def pack(batch: Sequence[Any], rows: int, columns: int) -> Packed:
        """What the model's executor takes, besides the batch's `rows` and `columns`.

        Raises `ServiceError` if some job of the batch cannot run.
        """


class Batch(NamedTuple):
    """Jobs that share a launch, with the sum of their rows and the most of their columns."""

    jobs: list[Job]
    rows: int
    columns: int

    @classmethod
    def of(cls, jobs: list[Job]) -> "Batch":
        return cls(jobs, sum(job.rows for job in jobs), max(job.columns for job in jobs))


def take_batch(queue: deque[Job], most_rows: int) -> Batch:
    """Remove the oldest job, and those that can share its launch."""
    jobs = [queue.popleft()]
    key, rows, columns = jobs[0].batch_key, jobs[0].rows, jobs[0].columns
    passed_over: list[Job] = []
    while key is not None and queue and len(passed_over) < _LOOK_AHEAD:
        if max(rows, len(jobs)) >= most_rows:  # a job may have no rows
            break
        job = queue.popleft()
        grown = rows + job.rows, max(columns, job.columns)
        if job.batch_key == key and grown[0] <= most_rows and job.fits(*grown):
            jobs.append(job)
            rows, columns = grown
        else:
            passed_over.append(job)
    queue.extendleft(reversed(passed_over))
    return Batch(jobs, rows, columns)
