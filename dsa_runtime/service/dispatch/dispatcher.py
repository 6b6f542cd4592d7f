"""One group's queue on rank 0: batches what waits, commands the ranks, hands back the answers."""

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
from dsa_runtime.service.abilities import Abilities
from dsa_runtime.service.dispatch.batching import Answer, QueuedRequest, SharedLaunch, take_launch
from dsa_runtime.service.dispatch.channel import HEARTBEAT_SECONDS, Channel, Kind, Message
from dsa_runtime.service.failures import as_refusal
from dsa_runtime.service.metrics import Metrics

# An idle group that takes this long over a heartbeat is not ready, and new work avoids it.
_LATE_SECONDS = 2.0
# Waking a thread and being woken by it cost more than a small launch. So where rank 0 is a group
# by itself, the event loop makes a launch if the last one of its form took less than these.
_QUICK_SECONDS, _QUICK_SECONDS_A_REQUEST = 0.002, 0.0001
_QUICK_FORMS = 1 << 14
_TURNS_TO_READ = 4  # of the event loop, to take a request from its socket to the queue

_Outcome = list[Answer] | ServiceError

_log = logging.getLogger(__name__)


class Dispatcher:
    """The event loop keeps the queue and forms launches; `run`, on a thread, makes them."""

    def __init__(
        self,
        group: int,
        ranks: tuple[int, ...],
        channel: Channel,
        abilities: Abilities,
        metrics: Metrics,
    ) -> None:
        self.group, self.ranks = group, ranks
        self.warm = False
        self.signalled = False
        """A rank of the group has had SIGTERM or SIGINT."""
        self.fault: str | None = None
        self.unanswered: set[QueuedRequest] = set()
        self._readers = ranks[:1] if abilities.runtime.sync == "broadcast" else ranks
        self._channel, self._abilities, self._metrics = channel, abilities, metrics
        self._queue: deque[QueuedRequest] = deque()
        self._halves: list[SharedLaunch] = []
        """Of launches that were refused. They go before the queue."""
        self._launching = False
        """A launch is about to be formed, or is with the thread."""
        self._mailbox: queue.SimpleQueue[SharedLaunch | None] = queue.SimpleQueue()
        self._heartbeat = threading.Lock()
        self._stopping = False
        self._quick: set[Hashable] = set()
        self._commanded_at: float | None = None
        metrics.queued_requests.labels(group).set_function(lambda: len(self.unanswered))

    @property
    def busy_seconds(self) -> float:
        """How long the command in flight has taken."""
        since = self._commanded_at
        return 0.0 if since is None else time.monotonic() - since

    @property
    def answering(self) -> bool:
        late = self._heartbeat.locked() and self.busy_seconds > _LATE_SECONDS
        return self.warm and self.fault is None and not late

    def submit(self, request: QueuedRequest) -> "asyncio.Future[Answer]":
        if self.fault is not None or self._stopping:
            raise unavailable(self.fault or "the server is shutting down")
        if not self._abilities.can_batch(request.options.phase):
            request.batch_key = None
        request.future = asyncio.get_running_loop().create_future()
        request.future.add_done_callback(lambda _: self.unanswered.discard(request))
        self.unanswered.add(request)
        self._queue.append(request)
        self._launch_soon()
        return request.future

    def fail(self, fault: str) -> None:
        """Answer every open request, and all that come later, with a 503."""
        self.fault = fault
        for request in self.unanswered:
            if not request.future.done():
                request.future.set_exception(unavailable(fault))

    def stop(self) -> None:
        """Have `run` stop the group's ranks and return. No request may be open."""
        self._stopping = True
        self._mailbox.put(None)

    def run(self, local: Callable[[Message], Message]) -> None:
        """Dispatch until `stop` or a fault. `local` runs a command on rank 0 itself."""
        self._local = local
        try:
            self._exchange(Message(Kind.IDLE))
            self.warm = True
            while self._serve_mailbox():
                pass
            self._exchange(Message(Kind.STOP))
        except Exception as error:
            self._note_fault(error)

    def _note_fault(self, error: Exception) -> None:
        if not isinstance(error, GroupError):
            _log.error("the dispatcher of group %d failed", self.group, exc_info=error)
        self.fault = self.fault or f"group {self.group} failed: {error}"

    def _serve_mailbox(self) -> bool:
        """On the thread: make one launch, or send one heartbeat. False when it is time to stop."""
        try:
            launch = self._mailbox.get(timeout=HEARTBEAT_SECONDS)
        except queue.Empty:
            with self._heartbeat:
                self._exchange(Message(Kind.IDLE))
            return True
        if launch is not None:
            loop = launch.requests[0].future.get_loop()
            loop.call_soon_threadsafe(self._finish, launch, self._timed_launch(launch))
        return launch is not None

    def _launch_soon(self) -> None:
        if (self._halves or self._queue) and not self._launching and self.fault is None:
            self._launching = True
            asyncio.get_running_loop().call_soon(self._gather, 1, 0)

    def _gather(self, seen: int, turns: int) -> None:
        """While several requests wait and more keep coming, read on, so that they share one."""
        waiting = len(self._queue)
        turns = _TURNS_TO_READ if waiting > seen else turns - 1
        if turns > 0 and waiting < self._abilities.config.batch_rows:
            asyncio.get_running_loop().call_soon(self._gather, waiting, turns)
        else:
            self._launch_next()

    def _launch_next(self) -> None:
        most_rows = self._abilities.config.batch_rows
        launch = self._halves.pop(0) if self._halves else take_launch(self._queue, most_rows)
        if self._form(launch) not in self._quick or not self._heartbeat.acquire(blocking=False):
            self._mailbox.put(launch)
            return
        try:
            self._finish(launch, self._timed_launch(launch))
        except Exception as error:
            self._note_fault(error)
        finally:
            self._heartbeat.release()

    def _finish(self, launch: SharedLaunch, outcome: _Outcome) -> None:
        if isinstance(outcome, list):
            for request, answer in zip(launch.requests, outcome, strict=True):
                if not request.future.done():
                    request.future.set_result(answer)
        elif len(launch.requests) > 1:  # one request must not fail its neighbours
            self._halves[:0] = launch.halves()
        elif not launch.requests[0].future.done():
            launch.requests[0].future.set_exception(outcome)
        self._launching = False
        self._launch_soon()

    def _form(self, launch: SharedLaunch) -> Hashable:
        """Launches of one form take about the same time, and only the first can compile a kernel.

        Any change in an eager launch's shape may call for another kernel. A graph has its own.
        """
        requests, rows, columns = launch
        if requests[0].graph and self._abilities.fits_graph(requests[0].options, rows, columns):
            return "graph", requests[0].batch_key, rows.bit_length(), columns.bit_length()
        return requests[0].batch_key, len(requests), rows, columns

    def _timed_launch(self, launch: SharedLaunch) -> _Outcome:
        deadline = (
            time.perf_counter() + _QUICK_SECONDS + _QUICK_SECONDS_A_REQUEST * len(launch.requests)
        )
        outcome = self._launch(launch)
        if self.ranks == (0,) and launch.requests[0].batch_key is not None:
            if len(self._quick) > _QUICK_FORMS:
                self._quick.pop()
            quick = isinstance(outcome, list) and time.perf_counter() < deadline
            (self._quick.add if quick else self._quick.discard)(self._form(launch))
        return outcome

    def _launch(self, launch: SharedLaunch) -> _Outcome:
        requests, rows, columns = launch
        first = requests[0]
        if all(request.abandoned() for request in requests):
            return ServiceError("the client has gone")
        try:
            arrays = first.pack(requests, rows, columns)
        except Exception as error:
            return _refusal_or_raise(error)
        fields = {
            "model": first.model,
            "options": first.options.keywords(),
            "rows": rows,
            "columns": columns,
            "verify": any(request.verify for request in requests),
            "graph": self._abilities.fits_graph(first.options, rows, columns) and first.graph,
        }
        replies = self._exchange(Message(Kind.RUN, fields, arrays))
        if any(reply.kind != Kind.DONE for reply in replies):
            return _refusal(replies)
        if replies[0].dropped:
            return _refusal_or_raise(replies[0].dropped)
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
            verdict = {"ranks_agree": agree} if request.verify else {}
            answers.append(Answer(indices[: request.rows], {"group": self.group, **verdict}))
            indices = indices[request.rows :]
        return answers

    def _exchange(self, command: Message) -> list[Message]:
        """Give every rank of the group a command. Returns their replies, the leader's first."""
        self._commanded_at = time.monotonic()
        for rank in filter(None, self.ranks):
            arrays = command.arrays if rank in self._readers else {}
            self._channel.send(rank, Message(command.kind, command.fields, arrays))
        replies = []
        for rank in self.ranks:
            reply = self._channel.receive(rank) if rank else self._local(command)
            if reply.kind == Kind.BROKEN:
                raise GroupError(f"rank {rank} reports: {reply.fields['error']}")
            self.signalled |= "signalled" in reply.fields
            replies.append(reply)
        self._commanded_at = None
        return replies


def _refusal_or_raise(error: Exception) -> ServiceError:
    if (refusal := as_refusal(error)) is None:
        raise error
    return refusal


def _refusal(replies: list[Message]) -> ServiceError:
    for reply in replies:
        if reply.kind == Kind.REFUSED:
            error = unavailable if reply.fields["status"] == 503 else ServiceError
            return error(reply.fields["error"])
    raise GroupError("its ranks are out of step")
