"""The interface of a transport."""

from abc import ABC, abstractmethod

from torch import Tensor


class Transport(ABC):
    """Collectives on contiguous tensors. CUDA tensors travel on the current stream."""

    name: str
    can_capture = True
    owned = False
    """It holds a NCCL communicator that we made, and may therefore abort and must free."""

    @abstractmethod
    def broadcast(self, tensor: Tensor, source: int) -> None:
        """Overwrite `tensor` with that of the group-local rank `source`."""

    @abstractmethod
    def all_gather(self, gathered: Tensor, part: Tensor) -> None:
        """Fill flat `gathered` with every rank's flat `part`, in group order."""

    def abort(self) -> None:  # noqa: B027
        """End kernels that wait for a peer. May block."""

    def release(self) -> None:  # noqa: B027
        """Let go of the communicator. May block."""
