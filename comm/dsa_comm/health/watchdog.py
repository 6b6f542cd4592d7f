"""A background thread that notices a dead or stalled rank, and makes the next call raise."""

import atexit
import json
import logging
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

import torch

from dsa_comm.bootstrap.members import Members
from dsa_comm.driver import ignore_other_threads_captures
from dsa_comm.errors import CommError
from dsa_comm.health.heartbeat import Heartbeat, HeartbeatChannel, State
from dsa_comm.health.progress import StreamProgress
from dsa_comm.topology import name_ranks

_log = logging.getLogger(__name__)
# The time between heartbeats. Less time finds a failure sooner, but takes the GIL more often.
_LONGEST_TICK_SECONDS = 0.25
_STOP_SECONDS = 5.0
_REPORT_CHARACTERS = 400


class ErrorReport(NamedTuple):
    """`rank` had an error at collective number `call`. If `joined`, it still took part in it."""

    rank: int
    call: int
    joined: bool
    text: str


class Watchdog:
    """When the process group is lost, sets `failure` permanently and calls `on_failure`.

    The caller counts its collectives in `calls`. The group is lost when a peer's connection closes,
    or when one of these lasts longer than the timeout: a peer sends no heartbeat, a peer has made
    fewer collectives than this rank, or an event on our CUDA stream stays pending.
    """

    def __init__(self, members: Members, device: torch.device, timeout: float) -> None:
        self.calls = 0
        self.failure: str | None = None
        self.reports: list[ErrorReport] = []
        self.on_failure: Callable[[], None] = lambda: None
        self.progress = StreamProgress(device) if device.type == "cuda" else None
        self._rank, self._device, self._timeout = members.rank, device, timeout
        self._tick = min(_LONGEST_TICK_SECONDS, timeout / 8)
        self._channel = HeartbeatChannel(members, timeout)
        self._peer_calls = {rank: 0 for rank in members.ranks if rank != self._rank}
        self._closed_peers: set[int] = set()
        self._awaited_call, self._awaited_since = 0, time.monotonic()
        self._outbox: ErrorReport | None = None
        self._rounds = 0
        self._changed = threading.Condition()
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, name="dsa_comm watchdog", daemon=True)

    def start(self) -> None:
        self._thread.start()
        atexit.register(self.stop)  # a thread inside gloo would crash the interpreter's exit

    def stop(self) -> None:
        """Tell the peers that this rank leaves on purpose."""
        atexit.unregister(self.stop)
        self._stopping.set()
        if self._thread.is_alive():
            self._thread.join(_STOP_SECONDS)

    def check(self) -> None:
        if self.failure is not None:
            raise CommError(self.failure)

    def fail(self, cause: str) -> None:
        """Mark the group as lost. Only the first cause is kept."""
        with self._changed:
            if self.failure is not None:
                return
            earlier = "".join(f"; before that, rank {r.rank} had {r.text}" for r in self.reports)
            self.failure = cause + earlier
            self._changed.notify_all()
        _log.error("rank %d has lost its process group: %s", self._rank, self.failure)
        self.on_failure()

    def explain(self, symptom: str) -> CommError:
        """Mark the group as lost after a failed collective. Two more heartbeats may show why."""
        with self._changed:
            enough = self._rounds + 2
            self._changed.wait_for(lambda: self.failure or self._rounds >= enough, 4 * self._tick)
        self.fail(symptom + self._who_is_behind(self.calls))
        return CommError(self.failure)

    def report(self, joined: bool, text: str) -> None:
        """Send an error report about our next collective, and wait until every peer has it."""
        short = " ".join(text.split()).encode("ascii", "replace")[:_REPORT_CHARACTERS].decode()
        with self._changed:
            self._outbox = ErrorReport(self._rank, self.calls + 1, joined, short)
            # One round is under way, the next carries the report, and a third shows it was read.
            enough = self._rounds + 3
            self._changed.wait_for(lambda: self.failure or self._rounds >= enough, self._timeout)

    def _run(self) -> None:
        try:
            if self.progress is not None:
                torch.cuda.set_device(self._device)
                ignore_other_threads_captures()
            while not self._stopping.wait(self._tick) and self.failure is None:
                self._exchange()
                self._check_timeouts()
        except Exception as error:  # such as a CUDA error, seen by an event query
            self.fail(
                f"the watchdog of rank {self._rank} failed with {type(error).__name__}: {error}"
            )
        state = State.CLOSED if self.failure is None else State.FAILED
        self._channel.exchange(Heartbeat(state, self.calls, self.failure or ""))
        self._channel.close()

    def _exchange(self) -> None:
        with self._changed:
            report, self._outbox = self._outbox, None
        mine = Heartbeat(State.RUNNING, self.calls)
        if report is not None:
            mine = Heartbeat(State.REPORTING, self.calls, json.dumps(report))
        for rank, beat in self._channel.exchange(mine).items():
            if beat.state is State.LOST:
                self.fail(f"rank {rank} {beat.text}")
                continue
            self._peer_calls[rank] = beat.calls
            if beat.state is State.FAILED:
                self.fail(f"{beat.text} (seen by rank {rank})")
            elif beat.state is State.CLOSED:
                self._closed_peers.add(rank)
            elif beat.state is State.REPORTING:
                self.reports.append(ErrorReport(*json.loads(beat.text)))
        with self._changed:
            self._rounds += 1
            self._changed.notify_all()

    def _check_timeouts(self) -> None:
        calls, now = self.calls, time.monotonic()
        limit = f"the timeout of {self._timeout:g} s"
        for rank in self._closed_peers:
            if self._peer_calls[rank] < calls:
                self.fail(f"rank {rank} left the group before call {self._peer_calls[rank] + 1}")
        if min(self._peer_calls.values()) >= self._awaited_call:
            self._awaited_call, self._awaited_since = calls, now
        elif now - self._awaited_since > self._timeout:
            self.fail(f"a collective passed {limit}{self._who_is_behind(self._awaited_call)}")
        if self.progress is not None and self.progress.waited() > self._timeout:
            self.fail(
                f"work on the GPU of rank {self._rank} passed {limit}"
                + (self._who_is_behind(calls) or ": a rank skipped a replay, or sent another shape")
            )

    def _who_is_behind(self, call: int) -> str:
        late = [rank for rank, calls in self._peer_calls.items() if calls < call]
        return f": {name_ranks(late)} stalled before call {call}" if late else ""
