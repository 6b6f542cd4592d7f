"""The interface of a transport."""

from abc import ABC, abstractmethod

from torch import Tensor


class Transport(ABC):
    """Collectives on contiguous tensors. CUDA tensors travel on the current stream."""

    name: str
    can_capture = True

    @abstractmethod
    def broadcast(self, tensor: Tensor, source: int) -> None:
        """Overwrite `tensor` with that of the group-local rank `source`."""

    @abstractmethod
    def all_gather(self, gathered: Tensor, part: Tensor) -> None:
        """Fill flat `gathered` with every rank's flat `part`, in group order."""

    def abort(self) -> None:  # noqa: B027
        """End kernels that wait for a peer, if the communicator is ours. May block."""

    def release(self) -> None:  # noqa: B027
        """Free the communicator, if it is ours. May block."""
