"""An engine's PyNCCL communicator, as SGLang's group coordinators hold it."""

from typing import Any

from torch import Tensor

from dsa_comm.transports.base import Transport

NAME = "pynccl"


def obstacle(communicator: Any) -> str | None:
    """Why `communicator` cannot be used, or None."""
    if communicator is None:
        return "the group has no pynccl_comm"
    if not getattr(communicator, "available", False):
        return "the group's pynccl_comm is not available"
    if not hasattr(communicator, "change_state"):
        return "the group's pynccl_comm has no change_state"
    return None


class PyNcclTransport(Transport):
    """Outside `change_state(enable=True)` the communicator silently does nothing."""

    name = NAME

    def __init__(self, communicator: Any) -> None:
        self._communicator = communicator

    def broadcast(self, tensor: Tensor, source: int) -> None:
        with self._communicator.change_state(enable=True):
            self._communicator.broadcast(tensor, src=source)

    def all_gather(self, gathered: Tensor, part: Tensor) -> None:
        with self._communicator.change_state(enable=True):
            self._communicator.all_gather(gathered, part)
