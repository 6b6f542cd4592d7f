"""Linux calls that stop a process when its parent dies, and let it reap orphaned descendants."""

import ctypes
import signal
import sys
from pathlib import Path

import psutil

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36


def end_with_parent() -> None:
    """Ask for SIGTERM when the parent dies. The caller must check that it has not died already."""
    _prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)


def end_with_torchrun(module: str) -> None:
    """Make a rank that runs `module` exit when its torchrun dies, or now if torchrun is dead.

    A rank's imports take seconds, and if torchrun dies meanwhile, the rank gets another parent.
    """
    import torch.distributed as dist  # the launchers import this module, and must not load torch

    if sys.platform == "linux" and dist.is_torchelastic_launched():
        end_with_parent()
        parent = psutil.Process().parent()  # None if it is outside our container
        if parent is not None and not _could_have_started(parent, module):
            sys.exit("the torchrun that started this rank has ended")


def _could_have_started(parent: psutil.Process, module: str) -> bool:
    """Whether `parent` has `module` among its arguments, ran under torchrun, or loaded torch."""
    about = Path(f"/proc/{parent.pid}")
    try:
        return (
            module in parent.cmdline()
            or b"TORCHELASTIC_RUN_ID=" in (about / "environ").read_bytes()
            or b"libtorch" in (about / "maps").read_bytes()
        )
    except (psutil.Error, OSError):  # another user's process, such as init
        return False


def adopt_orphans() -> None:
    """Become the parent of every descendant whose own parent dies."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, ctypes.c_ulong(value), 0, 0, 0)
