"""torch.distributed's own collectives, on gloo or NCCL."""

from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import AllgatherOptions

from dsa_comm.bootstrap.job import nccl_errors_left_to_us
from dsa_comm.bootstrap.members import Members, startup_seconds
from dsa_comm.errors import SetupError
from dsa_comm.transports.base import Transport
from dsa_comm.waiting import await_work

NAME = "process-group"


def backend_for(process_group: Any, device_type: str) -> str | None:
    """The name of the backend that `process_group` uses for a kind of device, if it has one."""
    pairs = (pair.split(":") for pair in dist.get_backend_config(process_group).split(","))
    return dict(pairs).get(device_type)


class _GroupTransport(Transport):
    """Calls the group itself, with options made once: `dist.broadcast` makes them every time."""

    name = NAME

    def __init__(self, group: Any, size: int) -> None:
        self._group = group
        self._from: list[Any] = [dist.BroadcastOptions() for _ in range(size)]
        for source, options in enumerate(self._from):
            options.rootRank = source
        self._gather: Any = AllgatherOptions()
        self._gather_name = "all_gather_single"
        if not hasattr(group, self._gather_name):
            self._gather_name = "_allgather_base"


class GlooTransport(_GroupTransport):
    """Blocks the host until the data is there, or `check` raises, or the timeout passes."""

    can_capture = False

    def __init__(self, group: Any, size: int, timeout: float, check: Callable[[], None]) -> None:
        super().__init__(group, size)
        self._timeout = timeout
        self._check = check
        for options in (*self._from, self._gather):
            options.timeout = timedelta(seconds=timeout + 1)

    def broadcast(self, tensor: Tensor, source: int) -> None:
        work = self._group.broadcast([tensor], self._from[source])
        await_work(self._group, work, self._timeout, self._check)

    def all_gather(self, gathered: Tensor, part: Tensor) -> None:
        # gloo copies from a thread of its own, which may not write to an inference tensor.
        with torch.inference_mode(False):
            target = torch.empty_like(gathered) if gathered.is_inference() else gathered
            work = getattr(self._group, self._gather_name)(target, part, self._gather)
        await_work(self._group, work, self._timeout, self._check)
        if target is not gathered:
            gathered.copy_(target)

    def release(self) -> None:
        self._group = None


class NcclTransport(_GroupTransport):
    """The group of `members`, or a private one that `destroy_process_group` does not know of."""

    def __init__(self, members: Members, timeout: float) -> None:
        self.owned = members.process_group is None
        group = _open_nccl(members, timeout) if self.owned else members.process_group
        super().__init__(group, members.size)
        for options in (*self._from, self._gather):
            options.asyncOp = False

    def broadcast(self, tensor: Tensor, source: int) -> None:
        work = self._group.broadcast([tensor], self._from[source])
        if work is not None:
            work.wait()  # orders the current stream after it; the host goes on

    def all_gather(self, gathered: Tensor, part: Tensor) -> None:
        work = getattr(self._group, self._gather_name)(gathered, part, self._gather)
        if work is not None:
            work.wait()

    def abort(self) -> None:
        self._group.abort()

    def release(self) -> None:
        (getattr(self._group, "shutdown", None) or self._group._shutdown)()
        self._group = None


def _open_nccl(members: Members, timeout: float) -> Any:
    if not dist.is_nccl_available():
        raise SetupError("this build of torch has no NCCL, so CUDA ranks cannot form a group")
    options: Any = dist.ProcessGroupNCCL.Options()
    options._timeout = timedelta(seconds=2 * startup_seconds(timeout))  # ours comes first
    options.global_ranks_in_group = list(members.ranks)
    store = members.fresh_store("nccl")
    with nccl_errors_left_to_us():
        return dist.ProcessGroupNCCL(store, members.index, members.size, options)
