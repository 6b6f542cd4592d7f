"""An engine's PyNCCL communicator, as SGLang's group coordinators hold it."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from dsa_comm.transports.base import GroupSetup, Transport, why_no_gpu

if TYPE_CHECKING:
    from torch import Tensor


class PyNcclTransport(Transport):
    """Outside `change_state(enable=True)` the communicator silently does nothing."""

    name = "pynccl"
    needs_engine = True

    def __init__(self, communicator: Any) -> None:
        self._communicator = communicator

    @classmethod
    def availability(cls) -> dict[str, str | None]:
        return {cls.name: why_no_gpu() or "it needs an engine's group that has a pynccl_comm"}

    @classmethod
    def why_unusable(cls, setup: GroupSetup) -> str | None:
        communicator = getattr(setup.members.coordinator, "pynccl_comm", None)
        if communicator is None:
            return "the group has no pynccl_comm"
        if not getattr(communicator, "available", False):
            return "the group's pynccl_comm is not available"
        if not hasattr(communicator, "change_state"):
            return "the group's pynccl_comm has no change_state"
        return None

    @classmethod
    def open(cls, setup: GroupSetup) -> Transport:
        return cls(setup.members.coordinator.pynccl_comm)

    def broadcast(self, tensor: Tensor, source: int) -> None:
        with self._communicator.change_state(enable=True):
            self._communicator.broadcast(tensor, src=source)

    def all_gather(self, gathered: Tensor, part: Tensor) -> None:
        with self._communicator.change_state(enable=True):
            self._communicator.all_gather(gathered, part)

    def all_reduce(self, tensor: Tensor, size: int) -> None:
        if not hasattr(self._communicator, "all_reduce"):  # a coordinator need not offer it
            super().all_reduce(tensor, size)
            return
        with self._communicator.change_state(enable=True):
            self._communicator.all_reduce(tensor)
