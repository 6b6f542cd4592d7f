"""One group's queue on rank 0: batches what waits, commands the ranks, hands back the answers."""

import asyncio
import logging
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

from dsa_runtime.errors import GroupError
from dsa_runtime.protocol.messages import OUTPUT
from dsa_runtime.protocol.refusal import ServiceError, unavailable
from dsa_runtime.service.dispatch.control import (
    BROKEN,
    DONE,
    IDLE,
    REFUSED,
    RUN,
    STOP,
    Channel,
    Message,
)
from dsa_runtime.service.dispatch.jobs import Answer, Batch, Job, take_batch
from dsa_runtime.service.metrics import Metrics, labelled

HEARTBEAT_SECONDS = 0.5
# An idle group that takes this long over a heartbeat is not ready, and new work avoids it.
_LATE_SECONDS = 2.0
# Waking a thread and being woken by it cost more than a small launch. So where rank 0 is a group
# by itself, the event loop makes a launch if the last one of its kind took less than these.
_QUICK_SECONDS, _QUICK_SECONDS_A_JOB = 0.002, 0.0001
_QUICK_KINDS = 1024
# Turns of the event loop that take a request from its socket to the queue.
_TURNS_TO_READ = 4

_Outcomes = list[tuple[Job, Answer | ServiceError]]

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Group:
    """How rank 0 reaches one data-parallel group."""

    index: int
    ranks: tuple[int, ...]
    readers: tuple[int, ...]
    """The ranks that read a request's inputs."""
    channel: Channel


class Dispatcher:
    """The event loop keeps the queue and forms batches; `run`, on a thread, launches them."""

    def __init__(
        self, group: Group, batch_rows: int, metrics: Metrics, loop: asyncio.AbstractEventLoop
    ) -> None:
        self.group = group
        self.warm = False
        self.signalled = False
        """A rank of the group has had SIGTERM or SIGINT."""
        self.fault: str | None = None
        self._batch_rows = batch_rows
        self._metrics = metrics
        self._loop = loop
        self._open: set[Job] = set()
        self._queue: deque[Job] = deque()
        self._launching = False
        """A batch is about to be formed, or is with the thread."""
        self._mailbox: queue.SimpleQueue[Batch | None] = queue.SimpleQueue()
        self._commanding = threading.Lock()
        self._stopping = False
        self._quick: set[Hashable] = set()
        self._in_flight: tuple[str, float] | None = None
        metrics.queued_requests.labels(group.index).set_function(lambda: len(self._open))

    @property
    def load(self) -> int:
        return len(self._open)

    @property
    def busy_seconds(self) -> float:
        """How long the command in flight has taken."""
        in_flight = self._in_flight
        return 0.0 if in_flight is None else time.monotonic() - in_flight[1]

    @property
    def answering(self) -> bool:
        in_flight = self._in_flight
        late = in_flight is not None and in_flight[0] == IDLE and self.busy_seconds > _LATE_SECONDS
        return self.warm and self.fault is None and not late

    def submit(self, job: Job) -> "asyncio.Future[Answer]":
        if self.fault is not None or self._stopping:
            raise unavailable(self.fault or "the server is shutting down")
        job.future = self._loop.create_future()
        self._open.add(job)
        self._queue.append(job)
        self._launch_soon()
        return job.future

    def fail(self, fault: str) -> None:
        """Answer every open job, and all that come later, with a 503."""
        self.fault = fault
        self._settle([(job, unavailable(fault)) for job in self._open])

    def stop(self) -> None:
        """Have `run` stop the group's ranks and return. No job may be open."""
        self._stopping = True
        self._mailbox.put(None)

    def run(self, local: Callable[[Message], Message]) -> None:
        """Dispatch until `stop` or a fault. `local` runs a command on rank 0 itself."""
        self._local = local
        try:
            self._exchange(Message(IDLE))
            self.warm = True
            while self._serve_mailbox():
                pass
            self._exchange(Message(STOP))
        except Exception as error:
            self._note_fault(error)

    def _note_fault(self, error: Exception) -> None:
        if not isinstance(error, GroupError):
            _log.error("the dispatcher of group %d failed", self.group.index, exc_info=error)
        self.fault = self.fault or f"group {self.group.index} failed: {error}"

    def _serve_mailbox(self) -> bool:
        """On the thread: launch one batch, or send one heartbeat. False when it is time to stop."""
        try:
            batch = self._mailbox.get(timeout=HEARTBEAT_SECONDS)
        except queue.Empty:
            with self._commanding:
                self._exchange(Message(IDLE))
            return True
        if batch is not None:
            self._loop.call_soon_threadsafe(self._finish, self._timed_launch(batch))
        return batch is not None

    def _launch_soon(self) -> None:
        if self._queue and not self._launching and self.fault is None:
            self._launching = True
            # Requests that have arrived already are read first, and so share the launch.
            self._loop.call_soon(self._gather, 1, 0)

    def _gather(self, seen: int, turns: int) -> None:
        """While several jobs wait and more keep coming, let the loop read on. It never sleeps."""
        waiting = len(self._queue)
        turns = _TURNS_TO_READ if waiting > seen else turns - 1
        if turns > 0 and waiting < self._batch_rows:
            self._loop.call_soon(self._gather, waiting, turns)
        else:
            self._launch_next()

    def _launch_next(self) -> None:
        batch = take_batch(self._queue, self._batch_rows)
        if _kind(batch) not in self._quick or not self._commanding.acquire(blocking=False):
            self._mailbox.put(batch)
            return
        try:
            self._finish(self._timed_launch(batch))
        except Exception as error:
            self._note_fault(error)
        finally:
            self._commanding.release()

    def _finish(self, outcomes: _Outcomes) -> None:
        self._settle(outcomes)
        self._launching = False
        self._launch_soon()

    def _timed_launch(self, batch: Batch) -> _Outcomes:
        started = time.perf_counter()
        outcomes = self._launch(batch)
        if self.group.ranks == (0,) and batch.jobs[0].batch_key is not None:
            if len(self._quick) > _QUICK_KINDS:
                self._quick.pop()
            allowed = _QUICK_SECONDS + _QUICK_SECONDS_A_JOB * len(batch.jobs)
            quick = time.perf_counter() - started < allowed
            answered = isinstance(outcomes[0][1], Answer)
            (self._quick.add if quick and answered else self._quick.discard)(_kind(batch))
        return outcomes

    def _launch(self, batch: Batch) -> _Outcomes:
        jobs, rows, columns = batch
        first = jobs[0]
        if first.abandoned() and all(job.abandoned() for job in jobs):
            return [(job, ServiceError("the client has gone")) for job in jobs]
        try:
            fields, arrays = first.pack(jobs, rows, columns)
        except ServiceError as error:
            return self._refuse(jobs, error)
        except MemoryError:
            return self._refuse(jobs, unavailable("rank 0 is out of memory"))
        verify = any(job.verify for job in jobs)
        fields.update(model=first.model, rows=rows, columns=columns, verify=verify)
        replies = self._exchange(Message(RUN, fields, arrays))
        for reply in replies:
            if reply.kind != DONE:
                return self._refuse(jobs, _refusal(replies))
        agree = not verify or len({reply.fields["digest"] for reply in replies}) == 1
        self._count(first.model, len(jobs), replies[0].fields, agree)
        indices, row = replies[0].arrays[OUTPUT], 0
        outcomes: _Outcomes = []
        for job in jobs:
            parameters: dict[str, int] = {"group": self.group.index}
            if job.verify:
                parameters["ranks_agree"] = agree
            outcomes.append((job, Answer(indices[row : row + job.rows], parameters)))
            row += job.rows
        return outcomes

    def _refuse(self, jobs: list[Job], error: ServiceError) -> _Outcomes:
        """One request must not fail its neighbours, so a batch is launched again in halves."""
        if (half := len(jobs) // 2) == 0:
            return [(jobs[0], error)]
        return self._launch(Batch.of(jobs[:half])) + self._launch(Batch.of(jobs[half:]))

    def _exchange(self, command: Message) -> list[Message]:
        """Give every rank of the group a command. Returns their replies, the leader's first."""
        group = self.group
        self._in_flight = (command.kind, time.monotonic())
        for rank in filter(None, group.ranks):
            reads = rank in group.readers
            group.channel.send(rank, command if reads else Message(command.kind, command.fields))
        replies = []
        for rank in group.ranks:
            reply = group.channel.receive(rank) if rank else self._local(command)
            if reply.kind == BROKEN:
                raise GroupError(f"rank {rank} reports: {reply.fields['error']}")
            self.signalled |= "signalled" in reply.fields
            replies.append(reply)
        self._in_flight = None
        return replies

    def _count(self, model: str, requests: int, leader: dict[str, Any], agree: bool) -> None:
        labelled(self._metrics.batch_size, model).observe(requests)
        if leader["replayed"]:
            labelled(self._metrics.graph_replays, model).inc()
        if "transport" in leader:
            labelled(self._metrics.broadcasts, leader["transport"]).inc()
        if not agree:
            self._metrics.disagreements.inc()
            _log.error("the ranks of group %d hold different indices", self.group.index)

    def _settle(self, outcomes: _Outcomes) -> None:
        for job, outcome in outcomes:
            self._open.discard(job)
            if job.future.done():
                continue
            if isinstance(outcome, Answer):
                job.future.set_result(outcome)
            else:
                job.future.set_exception(outcome)


def _refusal(replies: list[Message]) -> ServiceError:
    for reply in replies:
        if reply.kind == REFUSED:
            error = unavailable if reply.fields["status"] == 503 else ServiceError
            return error(reply.fields["error"])
    raise GroupError("its ranks are out of step")


def _kind(batch: Batch) -> Hashable:
    return batch.jobs[0].batch_key, batch.rows.bit_length(), batch.columns.bit_length()
