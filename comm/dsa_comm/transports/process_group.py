"""torch.distributed's own collectives: the transport that every group has.

This file has its NCCL form, for CUDA tensors, and gloo.py the form for all others.
"""

from __future__ import annotations

from datetime import timedelta
from typing import TYPE_CHECKING, Any

from dsa_comm.errors import SetupError
from dsa_comm.transports.base import GroupSetup, Transport, gpu_obstacle

if TYPE_CHECKING:
    from torch import Tensor


class GroupTransport(Transport):
    """Calls the group itself, with options made once: `dist.broadcast` makes them every time."""

    name = "process-group"
    needs_cuda = False

    def __init__(self, group: Any, size: int) -> None:
        import torch.distributed as dist

        from dsa_comm import torch_private

        self._group = group
        self._from: list[Any] = [dist.BroadcastOptions() for _ in range(size)]
        for source, options in enumerate(self._from):
            options.rootRank = source
        self._gather = torch_private.all_gather_options()
        self._sum: Any = dist.AllreduceOptions()
        self._gather_name = torch_private.flat_all_gather_name(group)

    @classmethod
    def survey(cls) -> dict[str, str | None]:
        import torch.distributed as dist

        has_gloo = dist.is_available() and dist.is_gloo_available()
        return {
            f"{cls.name} (gloo)": None if has_gloo else "torch was built without gloo",
            f"{cls.name} (nccl)": nccl_obstacle(),
        }


class NcclTransport(GroupTransport):
    """The caller's NCCL group, or a private one that `destroy_process_group` does not know of."""

    def __init__(self, group: Any, size: int, owned: bool) -> None:
        super().__init__(group, size)
        self.owned = owned
        for options in (*self._from, self._gather):
            options.asyncOp = False
        if hasattr(self._sum, "asyncOp"):  # torch 2.6 lacks it
            self._sum.asyncOp = False

    @classmethod
    def open(cls, setup: GroupSetup) -> Transport:
        theirs = setup.members.process_group
        group = _open_nccl(setup) if theirs is None else theirs
        return cls(group, setup.members.size, owned=theirs is None)

    def broadcast(self, tensor: Tensor, source: int) -> None:
        work = self._group.broadcast([tensor], self._from[source])
        if work is not None:
            work.wait()  # orders the current stream after it; the host goes on

    def all_gather(self, gathered: Tensor, part: Tensor) -> None:
        work = getattr(self._group, self._gather_name)(gathered, part, self._gather)
        if work is not None:
            work.wait()

    def all_reduce(self, tensor: Tensor, size: int) -> None:
        work = self._group.allreduce([tensor], self._sum)
        if work is not None:
            work.wait()

    def abort(self) -> None:
        self._group.abort()

    def release(self) -> None:
        from dsa_comm.torch_private import shut_down

        shut_down(self._group)
        self._group = None


def nccl_obstacle() -> str | None:
    """Why torch cannot run NCCL on this machine, or None."""
    import torch.distributed as dist

    has_nccl = dist.is_available() and dist.is_nccl_available()
    return gpu_obstacle() or (None if has_nccl else "torch was built without NCCL")


def _open_nccl(setup: GroupSetup) -> Any:
    import torch.distributed as dist

    from dsa_comm.bootstrap.job import nccl_errors_left_to_us
    from dsa_comm.bootstrap.members import startup_seconds
    from dsa_comm.torch_private import nccl_options

    if not dist.is_nccl_available():
        raise SetupError("this build of torch has no NCCL, so CUDA ranks cannot form a group")
    members = setup.members
    # Twice as long as we wait ourselves, so that our timeout and its message come first.
    options = nccl_options(timedelta(seconds=2 * startup_seconds(setup.timeout)))
    options.global_ranks_in_group = list(members.ranks)
    store = members.fresh_store("nccl", setup.timeout)
    with nccl_errors_left_to_us():
        return dist.ProcessGroupNCCL(store, members.index, members.size, options)
