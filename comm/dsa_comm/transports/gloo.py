"""torch.distributed's collectives on gloo: for CPU tensors, and for a group that has no NCCL."""

from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor

from dsa_comm.transports.process_group import GroupTransport
from dsa_comm.waiting import await_work


class GlooTransport(GroupTransport):
    """Blocks the host until the data is there, or `check` raises, or the timeout passes."""

    can_capture = False

    def __init__(self, group: Any, size: int, timeout: float, check: Callable[[], None]) -> None:
        super().__init__(group, size)
        self._timeout = timeout
        self._check = check
        for options in (*self._from, self._gather, self._sum):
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

    def all_reduce(self, tensor: Tensor, size: int) -> None:
        work = self._group.allreduce([tensor], self._sum)
        await_work(self._group, work, self._timeout, self._check)

    def release(self) -> None:
        self._group = None
