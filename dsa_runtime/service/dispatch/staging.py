"""Carries a launch's arrays to this rank's device, and its indices back."""

import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dsa_runtime.protocol.tensors import Array, to_tensor
from dsa_runtime.service.config import MIB

# Holds a full batch of decode steps. For more, the copy itself is what takes the time.
_BLOCK_BYTES = 4 * MIB
_ALIGNMENT = 256
_COPY_STEP = 16 << 10
_VIEWS = 2048


class Staging:
    """What `upload` and `output` return is valid until the next command."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def upload(self, arrays: dict[str, Array]) -> dict[str, Tensor]:
        return {
            name: to_tensor(values).to(self._device, non_blocking=True)
            for name, values in arrays.items()
        }

    def output(self, rows: int, k: int) -> Tensor:
        return torch.empty(rows, k, dtype=torch.int32, device=self._device)

    def download(self, indices: Tensor) -> Array:
        """Wait for the launch, and return its indices to keep."""
        return indices.cpu().numpy()

    def wait(self) -> None:
        """Wait for the launch."""


class PinnedStaging(Staging):
    """For a GPU: a small launch takes one copy each way, between blocks that are made once.

    Views of the blocks are kept too, since making one costs as much host time as a copy.
    """

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._stream = torch.cuda.current_stream(device)
        self._inputs, self._outputs = _Block(device), _Block(device)
        self._uploading = False

    def upload(self, arrays: dict[str, Array]) -> dict[str, Tensor]:
        size = sum([_aligned(values.nbytes) for values in arrays.values()])
        if not 0 < size <= _BLOCK_BYTES:
            return super().upload(arrays)
        if self._uploading:  # the last command was refused, and its copy may not have run yet
            self.wait()
        tensors, offset = {}, 0
        for name, values in arrays.items():
            host, tensors[name] = self._inputs.arrays(values.dtype, values.shape, offset)
            host[...] = values
            offset += _aligned(values.nbytes)
        pinned, on_device = self._inputs.tensors((-(-size // _COPY_STEP) * _COPY_STEP // 4,))
        on_device.copy_(pinned, non_blocking=True)
        self._uploading = True
        return tensors

    def output(self, rows: int, k: int) -> Tensor:
        if 4 * rows * k > _BLOCK_BYTES:
            return super().output(rows, k)
        return self._outputs.tensors((rows, k))[1]

    def shared_output(self, rows: int, k: int) -> Tensor:
        """A small output in host memory, for which `download` needs no copy from the device."""
        return self._outputs.shared(rows, k)

    def download(self, indices: Tensor) -> Array:
        rows, k = indices.shape
        if not 0 < 4 * rows * k <= _BLOCK_BYTES:
            self.wait()
            return super().download(indices)
        if indices.data_ptr() == self._outputs.address:
            self.wait()
        else:
            self._outputs.tensors((rows, k))[0].copy_(indices)
            self._uploading = False
        return self._outputs.host[: rows * k].reshape(rows, k).copy()

    def wait(self) -> None:
        self._stream.synchronize()
        self._uploading = False


class _Block:
    """Pinned memory, and as much on the device. Its views come in pairs, the host's first."""

    def __init__(self, device: torch.device) -> None:
        self.host, self._shared = shared_block((_BLOCK_BYTES // 4,), torch.int32, device)
        self._pinned = torch.from_numpy(self.host)
        self._on_device = self._pinned.to(device)
        self.address = self._pinned.data_ptr()
        self.shared = functools.lru_cache(_VIEWS)(self._shared_rows)
        self.arrays = functools.lru_cache(_VIEWS)(self._arrays)
        self.tensors = functools.lru_cache(_VIEWS)(self._tensors)

    def _shared_rows(self, rows: int, k: int) -> Tensor:
        return self._shared[: rows * k].view(rows, k)

    def _arrays(
        self, dtype: np.dtype[Any], shape: tuple[int, ...], offset: int
    ) -> tuple[Array, Tensor]:
        host: Array = np.ndarray(shape, dtype, self.host, offset)
        like = to_tensor(host)
        typed = self._on_device.view(like.dtype)
        return host, typed.as_strided(shape, like.stride(), offset // dtype.itemsize)

    def _tensors(self, shape: tuple[int, ...]) -> tuple[Tensor, Tensor]:
        host, on_device = self._arrays(self.host.dtype, shape, 0)
        return self._pinned[: host.size].view(shape), on_device


def shared_block(
    shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> tuple[Array, Tensor]:
    """Pinned host memory, as an array that owns it and as a tensor that kernels can use."""
    pinned = torch.zeros(shape, dtype=dtype, pin_memory=True)
    # With unified addressing, every GPU reaches pinned memory at the host's address.
    storage = torch._C._construct_storage_from_data_pointer(
        pinned.data_ptr(), device, pinned.nbytes
    )
    return pinned.numpy(), torch.empty(0, dtype=dtype, device=device).set_(storage).view(shape)


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT
