"""Runs torchrun so that no rank outlives the job, whoever is stopped or killed first."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from typing import IO, NamedTuple

import psutil

from dsa_comm.bootstrap.parent import adopt_orphans, end_with_parent
from dsa_launch.torchrun import NodeCommands

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_POLL_SECONDS = 0.1
# If torchrun restarts a rank while we stop the job, we must kill it before it imports anything.
_STOPPING_POLL_SECONDS = 0.01


class Ending(NamedTuple):
    status: int
    """torchrun's exit status, as a shell would give it."""
    stopped_by: int | None
    """The signal that asked us to stop, if any."""


def supervise(launch: NodeCommands, grace: float, stdout: IO[str] | None = None) -> Ending:
    """Run torchrun to its end. Then kill every descendant that this process still has.

    The first SIGINT, SIGTERM or SIGHUP asks the ranks to stop; a second one, or `grace` seconds,
    kills them. torchrun puts each rank in a session of its own, so the ranks outlive a killed
    torchrun, and this process adopts them. If this process is killed, torchrun gets SIGTERM.
    """
    adopt_orphans()
    with _stop_signals() as received:
        job = _start(launch.torchrun, stdout)
        seen: set[psutil.Process] = set()  # for systems where orphans cannot be adopted
        restarted = False
        try:
            logger = launch.log_absent_nodes and _start(launch.log_absent_nodes, stdout)
            while not received and job.poll() is None:
                time.sleep(_POLL_SECONDS)
                if logger and logger.poll() is None and _ranks_of(job):
                    logger.kill()
                if sys.platform != "linux":
                    seen.update(psutil.Process().children(recursive=True))
            if job.poll() is None:
                restarted = _stop(job, grace, received)
        finally:
            job.kill()
            status = job.wait()
            _kill_leftovers(seen)
    if restarted:
        status = -received[0]
    return Ending(status if status >= 0 else 128 - status, received[0] if received else None)


def _start(command: Sequence[str], stdout: IO[str] | None) -> "subprocess.Popen[bytes]":
    launcher = os.getpid()

    def in_the_child() -> None:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)  # our handler would swallow it until the exec
        end_with_parent()
        if os.getppid() != launcher:
            os._exit(1)

    environment = {"OMP_NUM_THREADS": "1", **os.environ}  # torchrun's default, without its warning
    return subprocess.Popen(
        command, stdout=stdout, env=environment, start_new_session=True, preexec_fn=in_the_child
    )


def _ranks_of(job: "subprocess.Popen[bytes]") -> set[psutil.Process]:
    """The ranks are torchrun's children that lead a session. An import may start other children."""
    ranks = set()
    with contextlib.suppress(psutil.NoSuchProcess):
        for child in psutil.Process(job.pid).children():
            with contextlib.suppress(ProcessLookupError):
                if os.getsid(child.pid) == child.pid:
                    ranks.add(child)
    return ranks


def _stop(job: "subprocess.Popen[bytes]", grace: float, received: list[int]) -> bool:
    """Ask the job to stop and wait for it. Returns True, early, if torchrun starts another rank.

    The signal goes to the ranks, because torchrun reports its own SIGTERM as a failure. A rank that
    is still starting exits with an error, though, and torchrun may then restart it.
    """
    asked = _ranks_of(job)
    for rank in asked:
        with contextlib.suppress(psutil.NoSuchProcess):
            rank.terminate()
    if not asked:
        job.terminate()
    deadline = time.monotonic() + grace
    while job.poll() is None and len(received) < 2 and time.monotonic() < deadline:
        if _ranks_of(job) - asked:
            return True
        time.sleep(_STOPPING_POLL_SECONDS)
    return False


def _kill_leftovers(seen: set[psutil.Process]) -> None:
    while left := seen.union(psutil.Process().children(recursive=True)):
        for process in left:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        _, alive = psutil.wait_procs(left, timeout=10)
        if alive:
            print(f"processes {[p.pid for p in alive]} survive SIGKILL", file=sys.stderr)
            return
        seen = set()


@contextlib.contextmanager
def _stop_signals() -> Iterator[list[int]]:
    received: list[int] = []
    previous = {
        number: signal.signal(number, lambda number, _: received.append(number))
        for number in _STOP_SIGNALS
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN  # under nohup
    }
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
