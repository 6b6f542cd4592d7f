"""A NCCL communicator of our own, through CuPy. The only module here that imports CuPy."""

import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from dsa_comm.transports.base import Transport

NAME = "cupy"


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


def obstacle() -> str | None:
    """Why this process cannot use CuPy's NCCL, or None."""
    try:
        _load()
    except Exception as error:  # a broken install raises almost anything
        return f"CuPy's NCCL does not load ({type(error).__name__}: {error})"
    if len(libraries := loaded_libraries()) > 1:
        return f"the process has more than one NCCL library ({', '.join(libraries)})"
    return None


def new_id() -> list[int]:
    """A communicator's id, as JSON can carry it. It never enters a store, so it is never stale."""
    return list(_load().get_unique_id())


class CupyTransport(Transport):
    name = NAME
    owned = True

    def __init__(self, identifier: list[int], index: int, size: int, device: torch.device) -> None:
        import cupy

        nccl = _load()
        pack = bytes if int(cupy.__version__.split(".")[0]) >= 14 else tuple
        with cupy.cuda.Device(device.index):
            self._communicator = nccl.NcclCommunicator(size, pack(identifier), index)
        self._byte = nccl.NCCL_UINT8
        self._device_index = device.index

    def broadcast(self, tensor: Tensor, source: int) -> None:
        address = tensor.data_ptr()
        stream = torch._C._cuda_getCurrentRawStream(self._device_index)
        self._communicator.broadcast(address, address, tensor.nbytes, self._byte, source, stream)

    def all_gather(self, gathered: Tensor, part: Tensor) -> None:
        stream = torch._C._cuda_getCurrentRawStream(self._device_index)
        self._communicator.allGather(
            part.data_ptr(), gathered.data_ptr(), part.nbytes, self._byte, stream
        )

    def abort(self) -> None:
        self._communicator.abort()

    def release(self) -> None:
        self._communicator.destroy()
