"""A NCCL communicator of our own, through CuPy. The only module here that imports CuPy."""

from __future__ import annotations

import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dsa_comm.transports.base import GroupSetup, Transport, why_no_gpu

if TYPE_CHECKING:
    from torch import Tensor


def _load() -> Any:
    with warnings.catch_warnings(record=True) as caught:  # CuPy gives the cause as a warning
        warnings.simplefilter("always")
        from cupy.cuda import nccl
    if not nccl.available:
        causes = (" ".join(str(warning.message).split()) for warning in caught)
        raise ImportError(" ".join(causes) or "CuPy found no NCCL library")
    return nccl


def loaded_libraries() -> list[str]:
    """The NCCL libraries that this process has mapped."""
    maps = Path("/proc/self/maps")
    lines = maps.read_text(errors="replace").splitlines() if maps.exists() else []
    return sorted({line.split(maxsplit=5)[-1] for line in lines if "/libnccl.so" in line})


def why_no_cupy() -> str | None:
    """Why this process cannot use CuPy's NCCL, or None."""
    try:
        _load()
    except Exception as error:  # a broken install raises almost anything
        return f"CuPy's NCCL does not load ({type(error).__name__}: {error})"
    if len(libraries := loaded_libraries()) > 1:
        return f"the process has more than one NCCL library ({', '.join(libraries)})"
    return None


class CupyTransport(Transport):
    name = "cupy"
    owned = True

    def __init__(self, identifier: list[int], index: int, size: int, device_index: int) -> None:
        import cupy

        from dsa_comm.torch_private import raw_stream

        nccl = _load()
        pack = bytes if int(cupy.__version__.split(".")[0]) >= 14 else tuple
        with cupy.cuda.Device(device_index):
            self._communicator = nccl.NcclCommunicator(size, pack(identifier), index)
        self._byte = nccl.NCCL_UINT8
        self._sum_of_int32 = nccl.NCCL_INT32, nccl.NCCL_SUM
        self._device_index = device_index
        self._raw_stream = raw_stream

    @classmethod
    def availability(cls) -> dict[str, str | None]:
        return {cls.name: why_no_gpu() or why_no_cupy()}

    @classmethod
    def why_unusable(cls, setup: GroupSetup) -> str | None:
        # Ranks of a gloo group may share a GPU, where NCCL would refuse to start.
        if not setup.by_name and not setup.members.on_nccl:
            return "the group is not a NCCL group"
        return why_no_cupy()

    @classmethod
    def open(cls, setup: GroupSetup) -> Transport:
        members = setup.members
        # The id is sent as a message. In a store, a restarted job could read the previous id.
        mine = list(_load().get_unique_id()) if members.index == 0 else None
        return cls(setup.exchange(mine)[0], members.index, members.size, setup.device.index)

    def broadcast(self, tensor: Tensor, source: int) -> None:
        address = tensor.data_ptr()
        stream = self._raw_stream(self._device_index)
        self._communicator.broadcast(address, address, tensor.nbytes, self._byte, source, stream)

    def all_gather(self, gathered: Tensor, part: Tensor) -> None:
        stream = self._raw_stream(self._device_index)
        self._communicator.allGather(
            part.data_ptr(), gathered.data_ptr(), part.nbytes, self._byte, stream
        )

    def all_reduce(self, tensor: Tensor, size: int) -> None:
        address = tensor.data_ptr()
        stream = self._raw_stream(self._device_index)
        self._communicator.allReduce(address, address, tensor.numel(), *self._sum_of_int32, stream)

    def abort(self) -> None:
        self._communicator.abort()

    def release(self) -> None:
        self._communicator.destroy()
