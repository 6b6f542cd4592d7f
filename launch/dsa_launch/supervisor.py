"""Runs torchrun so that no rank outlives the job, whoever is stopped or killed first."""

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from typing import IO, NamedTuple

import psutil

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_POLL_SECONDS = 0.1


class Ending(NamedTuple):
    status: int
    """torchrun's exit status, as a shell would give it."""
    stopped_by: int | None
    """The signal that asked us to stop, if any."""


def supervise(command: Sequence[str], grace: float, stdout: IO[str] | None = None) -> Ending:
    """Run `command` to its end, and then kill whatever it left. For a process of its own.

    The first SIGINT, SIGTERM or SIGHUP asks the ranks to stop; a second one, or `grace` seconds,
    kills them. torchrun puts each rank in a session of its own and would orphan them if it were
    killed, so this process adopts them. If this process is killed, torchrun gets SIGTERM.
    """
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)
    launcher = os.getpid()

    def follow_launcher() -> None:
        _prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)
        if os.getppid() != launcher:
            os._exit(1)

    environment = {"OMP_NUM_THREADS": "1", **os.environ}  # torchrun's default, without its warning
    with _stop_signals() as received:
        job = subprocess.Popen(
            command,
            stdout=stdout,
            env=environment,
            start_new_session=True,
            preexec_fn=follow_launcher,
        )
        seen: set[psutil.Process] = set()  # for systems where orphans cannot be adopted
        try:
            while not received and job.poll() is None:
                time.sleep(_POLL_SECONDS)
                if sys.platform != "linux":
                    seen.update(psutil.Process().children(recursive=True))
            if job.poll() is None:
                _ask_to_stop(job)
                deadline = time.monotonic() + grace
                while job.poll() is None and len(received) < 2 and time.monotonic() < deadline:
                    time.sleep(_POLL_SECONDS)
        finally:
            job.kill()
            status = job.wait()
            _kill_leftovers(seen)
    return Ending(status if status >= 0 else 128 - status, received[0] if received else None)


def _ask_to_stop(job: "subprocess.Popen[bytes]") -> None:
    """Signal the ranks themselves: torchrun takes any signal of its own for a failure."""
    with contextlib.suppress(psutil.NoSuchProcess):
        torchrun = psutil.Process(job.pid)
        for process in torchrun.children() or [torchrun]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.terminate()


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


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, ctypes.c_ulong(value), 0, 0, 0)
