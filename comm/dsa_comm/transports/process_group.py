"""torch.distributed's own collectives, over NCCL or gloo: the transport that every group has."""

from __future__ import annotations

from collections.abc import Callable
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from dsa_comm.errors import SetupError
from dsa_comm.transports.base import GroupSetup, Transport, why_no_gpu
from dsa_comm.waiting import await_work

if TYPE_CHECKING:
    from torch import Tensor


class ProcessGroupTransport(Transport):
    """Calls the group's methods with options made once. `dist.broadcast` remakes them each call."""

    name = "process-group"
    needs_cuda = False

    def __init__(self, group: Any, size: int, **settings: Any) -> None:
        import torch.distributed as dist

        from dsa_comm import torch_private

        self._group = group
        self._from: list[Any] = [dist.BroadcastOptions() for _ in range(size)]
        for source, options in enumerate(self._from):
            options.rootRank = source
        self._gather, self._sum = torch_private.all_gather_options(), dist.AllreduceOptions()
        self._gather_name = torch_private.flat_all_gather_name(group)
        for options in (*self._from, self._gather, self._sum):
            for name, value in settings.items():
                if hasattr(options, name):  # torch 2.6's all-reduce has no asyncOp
                    setattr(options, name, value)

    @classmethod
    def availability(cls) -> dict[str, str | None]:
        import torch.distributed as dist

        has_gloo = dist.is_available() and dist.is_gloo_available()
        return {
            f"{cls.name} (gloo)": None if has_gloo else "torch was built without gloo",
            f"{cls.name} (nccl)": why_no_nccl(),
        }

    @classmethod
    def open(cls, setup: GroupSetup) -> Transport:
        """Over NCCL: the caller's process group, or else a private one."""
        theirs = setup.members.process_group
        group = _open_nccl(setup) if theirs is None else theirs
        transport = cls(group, setup.members.size, asyncOp=False)
        transport.owned = theirs is None
        return transport

    def broadcast(self, tensor: Tensor, source: int) -> None:
        if (work := self._group.broadcast([tensor], self._from[source])) is not None:
            self._wait(work)

    def all_gather(self, gathered: Tensor, part: Tensor) -> None:
        work = getattr(self._group, self._gather_name)(gathered, part, self._gather)
        if work is not None:
            self._wait(work)

    def all_reduce(self, tensor: Tensor, size: int) -> None:
        if (work := self._group.allreduce([tensor], self._sum)) is not None:
            self._wait(work)

    def abort(self) -> None:
        self._group.abort()

    def release(self) -> None:
        from dsa_comm.torch_private import shut_down

        if self.owned:
            shut_down(self._group)
        self._group = None

    def _wait(self, work: Any) -> None:
        work.wait()  # with NCCL, only the current stream waits; the host goes on


class GlooTransport(ProcessGroupTransport):
    """Blocks the host until the data has arrived, `check` raises, or the timeout passes."""

    can_capture = False

    def __init__(self, group: Any, size: int, timeout: float, check: Callable[[], None]) -> None:
        super().__init__(group, size, timeout=timedelta(seconds=timeout + 1))
        self._timeout, self._check = timeout, check

    def all_gather(self, gathered: Tensor, part: Tensor) -> None:
        import torch

        # gloo copies on a thread of its own, which may not write to an inference tensor.
        with torch.inference_mode(False):
            target = torch.empty_like(gathered) if gathered.is_inference() else gathered
            super().all_gather(target, part)
        if target is not gathered:
            gathered.copy_(target)

    def _wait(self, work: Any) -> None:
        await_work(self._group, work, self._timeout, self._check)


def why_no_nccl() -> str | None:
    """Why torch cannot run NCCL on this machine, or None if it can."""
    import torch.distributed as dist

    has_nccl = dist.is_available() and dist.is_nccl_available()
    return why_no_gpu() or (None if has_nccl else "torch was built without NCCL")


def _open_nccl(setup: GroupSetup) -> Any:
    import torch.distributed as dist

    from dsa_comm.bootstrap.job import without_torchs_nccl_error_handling
    from dsa_comm.bootstrap.members import startup_seconds
    from dsa_comm.torch_private import nccl_options

    if reason := why_no_nccl():
        raise SetupError(f"CUDA ranks cannot form a process group: {reason}")
    members = setup.members
    # torch gets twice our timeout, so that our own timeout and its message come first.
    options = nccl_options(timedelta(seconds=2 * startup_seconds(setup.timeout)))
    options.global_ranks_in_group = list(members.ranks)
    store = members.fresh_store("nccl", setup.timeout)
    with without_torchs_nccl_error_handling():
        return dist.ProcessGroupNCCL(store, members.index, members.size, options)
