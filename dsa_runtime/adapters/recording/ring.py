"""`Ring`: shared memory that the engine's process fills with packed rows, and the writer empties.

A row of the ring is one token. It holds the token's cache slot, id and position, and a record for
each layer that selects: a header of four int32, then the low and the high bytes of its Rice code.
The header is `PackedLayer`'s count, width and size, and one past the last position. The count is 0
until a layer writes the record, and -1 for positions that do not ascend or do not fit.
"""

import functools
import mmap
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dsa_runtime.config.settings import KernelConfig
from dsa_runtime.jit.gpu import call_driver, describe_gpu
from dsa_runtime.kernels.packing.launcher import (
    BEGIN_STEP,
    PACK_ROWS,
    PackingSettings,
    launch_begin_step,
    launch_packing,
)
from dsa_runtime.recordings.packed_layer import PackedLayer
from dsa_runtime.recordings.rice import Integers, low_bytes

HEADER_BYTES = 16
_COUNTER_BYTES = 128  # the count of emptied rows, padded so that the records stay aligned
_TOKEN_BYTES = 3 * 4  # a row's slot, id and position; these follow all the records
_MAPPED_FOR_ALL_DEVICES = 3  # CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP

StepTokens = tuple[Tensor, Tensor, Tensor]
"""The cache slots, token ids and positions of a step's rows, each int32 or int64.

The ids and the positions may be padded beyond the slots."""


class RingShape(NamedTuple):
    rows: int
    layers: int
    record_bytes: int

    @classmethod
    def of(cls, rows: int, layers: int, k: int, context: int) -> "RingShape":
        """Room for any k of `context` keys: each takes its low bits, and under three more."""
        bits = max(context // k, 1).bit_length() + 2
        return cls(rows, layers, HEADER_BYTES + -(-(k * bits + 16) // 128) * 16)

    @property
    def tokens_start(self) -> int:
        return _COUNTER_BYTES + self.rows * self.layers * self.record_bytes

    @property
    def nbytes(self) -> int:
        return self.tokens_start + self.rows * _TOKEN_BYTES


class Ring:
    """A place is a row number that never wraps. `descriptor` is the shared memory."""

    def __init__(self, shape: RingShape, descriptor: int) -> None:
        self.shape = shape
        self.memory = np.frombuffer(mmap.mmap(descriptor, shape.nbytes), np.uint8)
        self.records = self.memory[_COUNTER_BYTES : shape.tokens_start].reshape(shape)
        self.tokens = self.memory[shape.tokens_start :].view(np.int32).reshape(shape.rows, -1)
        self._headers = self.records[..., :HEADER_BYTES].view(np.int32)
        self._emptied = self.memory[:8].view(np.int64)
        self._reserved = 0

    def reserve(self, rows: int) -> int | None:
        """The engine's side: the place of `rows` consecutive rows. None: there is no room now."""
        size, place = self.shape.rows, self._reserved
        if place % size + rows > size:
            place += -place % size
        if place + rows - int(self._emptied[0]) > size:
            return None
        self._reserved = place + rows
        return place

    def take(self, place: int, rows: int) -> tuple[Integers, list[bytes]]:
        """The writer's side: `[3, rows]` slots, ids and positions, and each token's records."""
        own = slice(place % self.shape.rows, place % self.shape.rows + rows)
        # A token's records are all cut to the length of its longest.
        used = HEADER_BYTES + code_bytes(self._headers[own]).sum(0).max(1)
        pairs = zip(self.records[own], used.tolist(), strict=True)
        taken = self.tokens[own].T.copy(), [token[:, :size].tobytes() for token, size in pairs]
        self._headers[own] = 0
        self._emptied[0] = place + rows
        return taken


def code_bytes(headers: Integers) -> Integers:
    """For `[..., 4]` headers, `[2, ...]` sizes: of the low bytes, and of the high ones."""
    return np.stack([low_bytes(headers[..., 0], headers[..., 1]), headers[..., 2]])


class CpuPacker:
    """Writes a layer's rows into the ring, at the place that `begin_step` was given."""

    def __init__(self, ring: Ring) -> None:
        self._ring, self._rows = ring, ring.records[:0]

    def begin_step(self, place: int, tokens: StepTokens) -> None:
        first = place % self._ring.shape.rows
        own = slice(first, first + len(tokens[0]))
        self._rows = self._ring.records[own]
        self._ring.tokens[own] = torch.stack([each[: len(tokens[0])] for each in tokens], 1).numpy()

    def end_step(self) -> None:
        """Until the next `begin_step`, nothing is written."""
        self._rows = self._ring.records[:0]

    def pack(self, column: int, positions: Tensor) -> None:
        positions = positions[: len(self._rows)]
        layer = PackedLayer.pack(positions)
        headers = np.vstack([layer.table, positions.amax(1).numpy() + 1]).T.copy()
        low, high = (
            np.split(stream.numpy(), sizes.cumsum())
            for stream, sizes in zip(layer.streams, code_bytes(headers), strict=False)
        )
        for row, header in enumerate(headers):
            record: NDArray[np.uint8] = np.concatenate([header.view(np.uint8), low[row], high[row]])
            if header[0] < 0 or len(record) > self._ring.shape.record_bytes:
                record = np.array([-1, 0, 0, 0], np.int32).view(np.uint8)
            self._rows[row, column, : len(record)] = record

    def close(self) -> None:
        self.end_step()


class GpuPacker:
    """`CpuPacker` on the current CUDA stream, which it never waits for. `pack` may be captured."""

    def __init__(self, ring: Ring, device: torch.device, kernels: KernelConfig) -> None:
        self._ring, self._gpu = ring, describe_gpu(device.index, kernels)
        _, layers, record_bytes = ring.shape
        self._settings = PackingSettings(self._gpu, record_bytes, layers * record_bytes)
        PACK_ROWS.load(self._gpu, {})
        BEGIN_STEP.load(self._gpu, {})
        with torch.inference_mode(False):
            self._step = torch.zeros(1, dtype=torch.int64, device=device)
            no_rows = launch_begin_step.prepared((self._step, *[self._step[:0]] * 3), self._gpu)
        self._end_step = functools.partial(no_rows, (self._step.data_ptr(), 0, 0, 0, 0, 0))
        memory = ring.memory.ctypes.data
        with self._gpu.made_current():
            call_driver("cuMemHostRegister", memory, ring.shape.nbytes, _MAPPED_FOR_ALL_DEVICES)
            mapped = call_driver("cuMemHostGetDevicePointer", memory, 0)
        self._records = int(mapped) + _COUNTER_BYTES
        self._tokens = int(mapped) + ring.shape.tokens_start

    def begin_step(self, place: int, tokens: StepTokens) -> None:
        launch_begin_step(
            (self._step, *tokens), self._gpu, (self._tokens, place % self._ring.shape.rows)
        )

    def end_step(self) -> None:
        self._end_step()

    def pack(self, column: int, positions: Tensor) -> None:
        records = self._records + column * self._ring.shape.record_bytes
        launch_packing(positions, self._step, records, self._settings)

    def close(self) -> None:
        self.end_step()
        torch.cuda.synchronize(self._step.device)
        with self._gpu.made_current():
            call_driver("cuMemHostUnregister", self._ring.memory.ctypes.data)
