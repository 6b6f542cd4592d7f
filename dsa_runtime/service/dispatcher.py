"""One group's queue on rank 0: batches what waits, commands the ranks, hands back the answers."""

import asyncio
import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

from dsa_runtime.errors import GroupError
from dsa_runtime.service.control import BROKEN, IDLE, REFUSED, RUN, SKIPPED, STOP, Channel, Message
from dsa_runtime.service.jobs import Answer, Job, take_batch
from dsa_runtime.service.metrics import Metrics
from dsa_runtime.service.protocol import OUTPUT
from dsa_runtime.service.refusal import ServiceError, unavailable

HEARTBEAT_SECONDS = 0.5
# An idle group that takes this long over a heartbeat is not ready, and new work avoids it.
_LATE_SECONDS = 2.0
# Waking a thread and being woken by it cost more than a small launch. So where rank 0 is a group
# by itself, the event loop makes a launch if the last one of its kind took less than this.
_QUICK_SECONDS = 0.002
_QUICK_KINDS = 1024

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
    """`run` has a thread to itself; the other methods belong to the event loop."""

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
        self._wake = threading.Condition(threading.Lock())
        self._stopping = False
        self._thread_waits = False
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
        with self._wake:
            self._queue.append(job)
            if not self._quick:
                self._wake.notify()
            elif len(self._queue) == 1:  # after the requests that arrived together with this one
                self._loop.call_soon(self._launch_if_quick)
        return job.future

    def fail(self, fault: str) -> None:
        """Answer every open job, and all that come later, with a 503."""
        self.fault = fault
        self._settle([(job, unavailable(fault)) for job in self._open])

    def stop(self) -> None:
        """Have `run` stop the group's ranks and return, once the queue is empty."""
        with self._wake:
            self._stopping = True
            self._wake.notify()

    def run(self, local: Callable[[Message], Message]) -> None:
        """Dispatch until `stop` or a fault. `local` runs a command on rank 0 itself."""
        self._local = local
        try:
            self._exchange(Message(IDLE))
            self.warm = True
            while (batch := self._next_batch()) is not None:
                if batch:
                    self._loop.call_soon_threadsafe(self._settle, self._timed_launch(batch))
                    del batch  # an idle wait must not keep a request's memory
                else:
                    self._exchange(Message(IDLE))
            self._exchange(Message(STOP))
        except Exception as error:
            self._note_fault(error)

    def _note_fault(self, error: Exception) -> None:
        if not isinstance(error, GroupError):
            _log.error("the dispatcher of group %d failed", self.group.index, exc_info=error)
        self.fault = self.fault or f"group {self.group.index} failed: {error}"

    def _next_batch(self) -> list[Job] | None:
        """What waits now, without waiting for more. Empty if a heartbeat is due; None to stop."""
        with self._wake:
            if not self._queue and not self._stopping:
                self._thread_waits = True
                self._wake.wait(HEARTBEAT_SECONDS)
                self._thread_waits = False
            if not self._queue:
                return None if self._stopping else []
            return take_batch(self._queue, self._batch_rows)

    def _launch_if_quick(self) -> None:
        with self._wake:  # keeps the thread waiting
            if self._thread_waits and self._queue and self.fault is None:
                batch = take_batch(self._queue, self._batch_rows)
                if _kind(batch) not in self._quick:
                    self._queue.extendleft(reversed(batch))
                else:
                    try:
                        self._settle(self._timed_launch(batch))
                    except Exception as error:
                        self._note_fault(error)
            if self._queue:
                self._wake.notify()

    def _timed_launch(self, batch: list[Job]) -> list[tuple[Job, Answer | ServiceError]]:
        started = time.perf_counter()
        outcomes = self._launch(batch)
        if self.group.ranks == (0,) and batch[0].batch_key is not None:
            if len(self._quick) > _QUICK_KINDS:
                self._quick.pop()
            quick = time.perf_counter() - started < _QUICK_SECONDS
            answered = isinstance(outcomes[0][1], Answer)
            (self._quick.add if quick and answered else self._quick.discard)(_kind(batch))
        return outcomes

    def _launch(self, batch: list[Job]) -> list[tuple[Job, Answer | ServiceError]]:
        first = batch[0]
        if all(job.abandoned() for job in batch):
            return [(job, ServiceError("the client has gone")) for job in batch]
        fields, tensors = first.pack(batch)
        verify = any(job.verify for job in batch)
        fields.update(model=first.model, verify=verify)
        replies = self._exchange(Message(RUN, fields, tensors))
        refusal = next((reply.fields for reply in replies if reply.kind == REFUSED), None)
        if refusal is not None and len(batch) > 1:  # one request must not fail its neighbours
            return [outcome for job in batch for outcome in self._launch([job])]
        if refusal is not None:
            error = unavailable if refusal["status"] == 503 else ServiceError
            return [(first, error(refusal["error"]))]
        if any(reply.kind == SKIPPED for reply in replies):
            raise GroupError("its ranks are out of step")
        agree = len({reply.fields.get("digest") for reply in replies}) == 1
        self._count(first.model, len(batch), replies[0].fields, agree)
        indices, row = replies[0].tensors[OUTPUT].numpy(), 0
        outcomes: list[tuple[Job, Answer | ServiceError]] = []
        for job in batch:
            parameters: dict[str, Any] = {"group": self.group.index}
            if job.verify:
                parameters["ranks_agree"] = agree
            outcomes.append((job, Answer(indices[row : row + job.rows], parameters)))
            row += job.rows
        return outcomes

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
        self._metrics.batch_size.labels(model).observe(requests)
        if leader["replayed"]:
            self._metrics.graph_replays.labels(model).inc()
        if "transport" in leader:
            self._metrics.broadcasts.labels(leader["transport"]).inc()
        if not agree:
            self._metrics.disagreements.inc()
            _log.error("the ranks of group %d hold different indices", self.group.index)

    def _settle(self, outcomes: list[tuple[Job, Answer | ServiceError]]) -> None:
        for job, outcome in outcomes:
            self._open.discard(job)
            if job.future.done():
                continue
            if isinstance(outcome, Answer):
                job.future.set_result(outcome)
            else:
                job.future.set_exception(outcome)


def _kind(batch: list[Job]) -> Hashable:
    rows, columns = sum(job.rows for job in batch), max(job.columns for job in batch)
    return batch[0].batch_key, rows.bit_length(), columns.bit_length()
