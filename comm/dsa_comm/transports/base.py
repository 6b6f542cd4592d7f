"""The interface of a transport, and what it is told about the group that it is opened for."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from torch import Tensor, device

    from dsa_comm.bootstrap.members import Members


class GroupSetup(NamedTuple):
    """One rank's view of a group at start-up."""

    members: Members
    device: device
    timeout: float
    by_name: bool
    """True if the user named this transport, and False if "auto" is considering it."""
    exchange: Callable[[Any], list[Any]]
    """All-gathers one JSON value from each rank. Only `open` may call it."""


class Transport(ABC):
    """Collectives on contiguous tensors. Those on CUDA tensors use the current stream."""

    name: str
    needs_cuda = True
    """If False, a process group on the CPU can use the transport too."""
    needs_engine = False
    """If True, the transport borrows an engine's communicator, and works only inside an engine."""
    can_capture = True
    owned = False
    """If True, we made the communicator, so we may abort it and must free it."""

    @classmethod
    def availability(cls) -> dict[str, str | None]:
        """For `doctor`: each variant's label, with why this machine cannot run it, or None."""
        return {cls.name: why_no_gpu() if cls.needs_cuda else None}

    @classmethod
    def why_unusable(cls, setup: GroupSetup) -> str | None:
        """Why this rank cannot use the transport for this group, or None if it can."""
        return None

    @classmethod
    def open(cls, setup: GroupSetup) -> Transport:
        """Connect. Every rank calls this, on a thread whose current device is the group's."""
        return cls()

    @abstractmethod
    def broadcast(self, tensor: Tensor, source: int) -> None:
        """Overwrite `tensor` with that of the group-local rank `source`."""

    @abstractmethod
    def all_gather(self, gathered: Tensor, part: Tensor) -> None:
        """Fill flat `gathered` with every rank's flat `part`, in group order."""

    def all_reduce(self, tensor: Tensor, size: int) -> None:
        """Overwrite flat int32 `tensor` with its sum over the group's `size` ranks.

        Override it if the library can add: this default moves `size` times the bytes.
        """
        import torch

        gathered = tensor.new_empty((size, len(tensor)))
        self.all_gather(gathered.flatten().view(torch.uint8), tensor.view(torch.uint8))
        torch.sum(gathered, 0, dtype=tensor.dtype, out=tensor)

    def abort(self) -> None:  # noqa: B027
        """End kernels that wait for a peer. May block."""

    def release(self) -> None:  # noqa: B027
        """Free the communicator. May block."""


def why_no_gpu() -> str | None:
    """Why this process has no GPU, or None."""
    import torch

    if torch.version.cuda is None:
        return "this build of torch has no CUDA"
    return None if torch.cuda.is_available() else "torch sees no GPU"
