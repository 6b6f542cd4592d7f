"""Copies a batch's arrays to this rank's device, and its indices back to the host."""

import functools
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from dsa_runtime.protocol.tensors import Array, to_tensor
from dsa_runtime.service.config import MIB

# Enough for a full batch of decode steps. For larger batches, allocating costs less than copying.
_BLOCK_BYTES = 4 * MIB
_ALIGNMENT = 256
_CACHED_VIEWS = 2048
_BYTE, _INDEX = np.dtype(np.uint8), np.dtype(np.int32)


class Staging:
    """The tensors from `upload` and `output` are valid only until the next batch."""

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
        """Wait for the device, and return the indices in memory that no later batch reuses."""
        return indices.cpu().numpy()

    def wait(self) -> None:
        """Wait for the device."""


class PinnedStaging(Staging):
    """For a GPU. A small batch takes one copy each way, between buffers that are allocated once."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._stream = torch.cuda.current_stream(device)
        self._inputs, self._outputs = _Block(device), _Block(device)
        self._uploading = False

    def upload(self, arrays: dict[str, Array]) -> dict[str, Tensor]:
        size = sum(_aligned(values.nbytes) for values in arrays.values())
        if not 0 < size <= _BLOCK_BYTES:
            return super().upload(arrays)
        if self._uploading:  # the last command was refused, and its copy may not have run yet
            self.wait()
        tensors, offset = {}, 0
        for name, values in arrays.items():
            views = self._inputs.views(values.dtype, values.shape, offset)
            views.array[...], tensors[name] = values, views.on_device
            offset += _aligned(values.nbytes)
        used = self._inputs.views(_BYTE, (size,), 0)
        used.on_device.copy_(used.pinned, non_blocking=True)
        self._uploading = True
        return tensors

    def output(self, rows: int, k: int) -> Tensor:
        if rows * k * _INDEX.itemsize > _BLOCK_BYTES:
            return super().output(rows, k)
        return self._outputs.views(_INDEX, (rows, k), 0).on_device

    def download(self, indices: Tensor) -> Array:
        if not 0 < indices.nbytes <= _BLOCK_BYTES:
            self.wait()
            return super().download(indices)
        views = self._outputs.views(_INDEX, indices.shape, 0)
        views.pinned.copy_(indices)  # waits for the stream
        self._uploading = False
        return views.array.copy()

    def wait(self) -> None:
        self._stream.synchronize()
        self._uploading = False


class _Views(NamedTuple):
    array: Array
    pinned: Tensor  # the same memory as `array`
    on_device: Tensor


class _Block:
    """A pinned buffer and a device buffer. Views are cached: making one costs as much as a copy."""

    def __init__(self, device: torch.device) -> None:
        self._pinned = torch.zeros(_BLOCK_BYTES, dtype=torch.uint8, pin_memory=True)
        self._on_device = self._pinned.to(device)
        self.views = functools.lru_cache(_CACHED_VIEWS)(self._views)

    def _views(self, dtype: np.dtype[Any], shape: tuple[int, ...], offset: int) -> _Views:
        array: Array = np.ndarray(shape, dtype, self._pinned.numpy(), offset)
        like = to_tensor(array)
        pinned, on_device = (
            block.view(like.dtype).as_strided(shape, like.stride(), offset // dtype.itemsize)
            for block in (self._pinned, self._on_device)
        )
        return _Views(array, pinned, on_device)


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT
