"""The request queue of one data-parallel group, on rank 0.

The event loop keeps the queue and forms batches. The dispatcher's thread sends each batch to the
group's ranks, or a heartbeat when there is no batch, and hands the result back to the event loop.
"""

import asyncio
import logging
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Hashable

from dsa_runtime.errors import GroupError
from dsa_runtime.protocol.messages import OUTPUT
from dsa_runtime.protocol.refusal import ServiceError, unavailable
from dsa_runtime.service.backend_support import BackendSupport
from dsa_runtime.service.dispatch.batching import Answer, QueuedRequest, RequestBatch, take_batch
from dsa_runtime.service.dispatch.channel import HEARTBEAT_SECONDS, Channel, Kind, Message
from dsa_runtime.service.failures import refusal_or_raise
from dsa_runtime.service.metrics import Metrics

# A group that takes this long to answer a heartbeat is not ready, and new requests avoid it.
_LATE_SECONDS = 2.0
# Handing a small batch to the thread costs more than running it. When rank 0 is a group by itself,
# the event loop therefore runs a batch inline if the last batch of that shape took less than this.
_INLINE_SECONDS, _INLINE_SECONDS_PER_REQUEST = 0.002, 0.0001
_MAX_INLINE_SHAPES = 1 << 14
# Iterations of the event loop that a request takes from its socket to the queue.
_ITERATIONS_TO_READ = 4

_Outcome = list[Answer] | ServiceError

_log = logging.getLogger(__name__)


class Dispatcher:
    """`run` is the body of the dispatcher's thread. The event loop calls the other methods."""

    def __init__(
        self,
        group: int,
        ranks: tuple[int, ...],
        channel: Channel,
        support: BackendSupport,
        metrics: Metrics,
    ) -> None:
        self.group, self.ranks = group, ranks
        self.warm = False
        self.signalled = False  # a rank of the group has received SIGTERM or SIGINT
        self.fault: str | None = None
        self.unanswered: set[QueuedRequest] = set()
        self._ranks_with_inputs = ranks[:1] if support.runtime.sync == "broadcast" else ranks
        self._channel, self._support, self._metrics = channel, support, metrics
        self._queue: deque[QueuedRequest] = deque()
        self._halves: list[RequestBatch] = []  # of refused batches; they run again before the queue
        self._batch_pending = False  # a batch is being formed or run
        self._to_thread: queue.SimpleQueue[RequestBatch | None] = queue.SimpleQueue()
        self._heartbeat = threading.Lock()  # keeps a heartbeat and an inline batch apart
        self._stopping = False
        self._inline_shapes: set[Hashable] = set()
        self._command_started: float | None = None
        metrics.queued_requests.labels(group).set_function(lambda: len(self.unanswered))

    @property
    def busy_seconds(self) -> float:
        """How long the command in flight has taken so far."""
        since = self._command_started
        return 0.0 if since is None else time.monotonic() - since

    @property
    def answering(self) -> bool:
        late = self._heartbeat.locked() and self.busy_seconds > _LATE_SECONDS
        return self.warm and self.fault is None and not late

    def submit(self, request: QueuedRequest) -> "asyncio.Future[Answer]":
        if self.fault is not None or self._stopping:
            raise unavailable(self.fault or "the server is shutting down")
        if not self._support.can_batch(request.options.phase):
            request.batch_key = None
        request.future = asyncio.get_running_loop().create_future()
        request.future.add_done_callback(lambda _: self.unanswered.discard(request))
        self.unanswered.add(request)
        self._queue.append(request)
        self._schedule_batch()
        return request.future

    def fail(self, fault: str) -> None:
        """Answer every open request, and every later one, with a 503."""
        self.fault = fault
        for request in self.unanswered:
            if not request.future.done():
                request.future.set_exception(unavailable(fault))

    def stop(self) -> None:
        """Have `run` stop the group's ranks and return. No request may be open."""
        self._stopping = True
        self._to_thread.put(None)

    def run(self, run_locally: Callable[[Message], Message]) -> None:
        """Dispatch until `stop` or a fault. `run_locally` runs a command on rank 0 itself."""
        self._run_locally = run_locally
        try:
            self._command(Message(Kind.IDLE))
            self.warm = True
            while batch := self._wait_for_batch():
                loop = batch.requests[0].future.get_loop()
                loop.call_soon_threadsafe(self._finish, batch, self._run_timed(batch))
            self._command(Message(Kind.STOP))
        except Exception as error:
            self._note_fault(error)

    def _note_fault(self, error: Exception) -> None:
        if not isinstance(error, GroupError):
            _log.error("the dispatcher of group %d failed", self.group, exc_info=error)
        self.fault = self.fault or f"group {self.group} failed: {error}"

    def _wait_for_batch(self) -> RequestBatch | None:
        """Send heartbeats until the event loop hands over a batch. Returns None after `stop`."""
        while True:
            try:
                return self._to_thread.get(timeout=HEARTBEAT_SECONDS)
            except queue.Empty:
                pass
            with self._heartbeat:
                self._command(Message(Kind.IDLE))

    def _schedule_batch(self) -> None:
        if (self._halves or self._queue) and not self._batch_pending and self.fault is None:
            self._batch_pending = True
            asyncio.get_running_loop().call_soon(self._fill_batch, 1, 0)

    def _fill_batch(self, waiting_before: int, iterations_left: int) -> None:
        """Delay the batch while more requests keep arriving. A lone request does not wait."""
        waiting = len(self._queue)
        iterations_left = _ITERATIONS_TO_READ if waiting > waiting_before else iterations_left - 1
        if iterations_left > 0 and waiting < self._support.config.batch_rows:
            asyncio.get_running_loop().call_soon(self._fill_batch, waiting, iterations_left)
        else:
            self._start_batch()

    def _start_batch(self) -> None:
        max_rows = self._support.config.batch_rows
        batch = self._halves.pop(0) if self._halves else take_batch(self._queue, max_rows)
        inline = self._shape(batch) in self._inline_shapes
        if not (inline and self._heartbeat.acquire(blocking=False)):
            self._to_thread.put(batch)
            return
        try:
            self._finish(batch, self._run_timed(batch))
        except Exception as error:
            self._note_fault(error)
        finally:
            self._heartbeat.release()

    def _finish(self, batch: RequestBatch, outcome: _Outcome) -> None:
        if isinstance(outcome, list):
            for request, answer in zip(batch.requests, outcome, strict=True):
                if not request.future.done():
                    request.future.set_result(answer)
        elif len(batch.requests) > 1:  # bisect, so that only the request at fault fails
            self._halves[:0] = batch.halves()
        elif not batch.requests[0].future.done():
            batch.requests[0].future.set_exception(outcome)
        self._batch_pending = False
        self._schedule_batch()

    def _graph(self, batch: RequestBatch) -> str:
        """The name of the CUDA graphs that run the batch. Empty if it runs eagerly."""
        first = batch.requests[0]
        fits = self._support.fits_graph(first.options, batch.rows, batch.columns)
        return first.graph if fits else ""

    def _shape(self, batch: RequestBatch) -> Hashable:
        """Batches of one shape take about the same time, and only the first may compile a kernel.

        An eager batch of any new size may need a new kernel. A graph's kernels are all loaded.
        """
        requests, rows, columns = batch
        if self._graph(batch):
            return "graph", requests[0].batch_key, rows.bit_length(), columns.bit_length()
        return requests[0].batch_key, len(requests), rows, columns

    def _run_timed(self, batch: RequestBatch) -> _Outcome:
        """Run a batch, and note whether the next one of its shape may run inline."""
        limit = _INLINE_SECONDS + _INLINE_SECONDS_PER_REQUEST * len(batch.requests)
        started, outcome = time.perf_counter(), self._run(batch)
        if self.ranks == (0,) and batch.requests[0].batch_key is not None:
            if len(self._inline_shapes) > _MAX_INLINE_SHAPES:
                self._inline_shapes.pop()
            fast = isinstance(outcome, list) and time.perf_counter() - started < limit
            (self._inline_shapes.add if fast else self._inline_shapes.discard)(self._shape(batch))
        return outcome

    def _run(self, batch: RequestBatch) -> _Outcome:
        requests, rows, columns = batch
        first = requests[0]
        if all(request.abandoned() for request in requests):
            return ServiceError("the client has disconnected")
        try:
            arrays = first.build_inputs(requests, rows, columns)
        except Exception as error:
            return refusal_or_raise(error)
        fields = {
            "model": first.model,
            "options": first.options.keywords(),
            "rows": rows,
            "columns": columns,
            "verify": any(request.verify for request in requests),
            "graph": self._graph(batch),
        }
        replies = self._command(Message(Kind.RUN, fields, arrays))
        if any(reply.kind != Kind.DONE for reply in replies):
            return _first_refusal(replies)
        if replies[0].memory_error:
            return refusal_or_raise(replies[0].memory_error)
        agree = len({reply.fields.get("digest") for reply in replies}) == 1
        self._metrics.batch_size.labels(first.model).observe(len(requests))
        if fields["graph"]:
            self._metrics.graph_replays.labels(first.model).inc()
        if transport := replies[0].fields.get("transport"):
            self._metrics.broadcasts.labels(transport).inc()
        if not agree:
            self._metrics.disagreements.inc()
            _log.error("the ranks of group %d hold different indices", self.group)
        indices, answers = replies[0].arrays[OUTPUT], []
        for request in requests:
            verified = {"ranks_agree": agree} if request.verify else {}
            answers.append(Answer(indices[: request.rows], {"group": self.group, **verified}))
            indices = indices[request.rows :]
        return answers

    def _command(self, command: Message) -> list[Message]:
        """Run a command on every rank of the group. Returns their replies, the leader's first."""
        self._command_started = time.monotonic()
        for rank in self.ranks:
            if rank != 0:
                arrays = command.arrays if rank in self._ranks_with_inputs else {}
                self._channel.send(rank, Message(command.kind, command.fields, arrays))
        replies = []
        for rank in self.ranks:
            reply = self._channel.receive(rank) if rank != 0 else self._run_locally(command)
            if reply.kind == Kind.BROKEN:
                raise GroupError(f"rank {rank} reports: {reply.fields['error']}")
            self.signalled |= "signalled" in reply.fields
            replies.append(reply)
        self._command_started = None
        return replies


def _first_refusal(replies: list[Message]) -> ServiceError:
    for reply in replies:
        if reply.kind == Kind.REFUSED:
            return ServiceError(**reply.fields["refusal"])
    raise GroupError("a rank skipped a batch that no other rank refused")
