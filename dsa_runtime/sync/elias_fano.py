"""The Elias-Fano code in which ranks send large selections, in under half the bytes of int32.

A row is up to k ascending positions below a bound n. Each is split into its `low_bits` lowest bits,
where that is ceil(log2(n / k)), and a high part, which is then below k. A coded row has a fixed
size, as a captured collective needs, of `2 + low_bits` bits for each column:

- A bitmap of two bits for each column, in which column i sets bit `i + high part`. A column of -1
  sets none, so a row of zeros is empty.
- The low bits. With g = ceil(k / 8), group t is the eight columns t, t + g, t + 2 g and so on. Its
  low bits, end to end, are `low_bits` bytes. Every group's first byte comes first, then every
  group's second, and so on.

Bits and bytes are little-endian. kernels/elias_fano has the same code for a GPU.
"""

import numpy as np
import torch
from torch import Tensor

from dsa_runtime.config.settings import KernelConfig
from dsa_runtime.kernels.elias_fano.launcher import (
    GROUP_SIZE,
    MAX_LOW_BITS,
    RowCode,
    launch_encoding,
)

# A smaller result takes little more than the collective's latency, and is sent as it is.
_MIN_CODED_INDICES = 256 * 2048
_CPU_INDICES_AT_ONCE = 1 << 17  # so that the temporaries stay in the cache


def choose_code(rows: int, k: int, bound: int) -> RowCode | None:
    """Return the code for positions below `bound`, or None if coding would not pay."""
    if rows * k < _MIN_CODED_INDICES:
        return None
    low_bits = max((-(-bound // k) - 1).bit_length(), 1)
    return RowCode(k, low_bits) if low_bits <= MAX_LOW_BITS else None


def encode(code: RowCode, positions: Tensor, coded: Tensor, config: KernelConfig) -> None:
    """Write int32 `[rows, k]` positions to a contiguous int32 `[rows, row_words]`."""
    if positions.is_cuda:
        launch_encoding(code, positions, coded, config)
        return
    step = _CPU_INDICES_AT_ONCE // code.k
    for some, into in zip(positions.split(step), coded.split(step), strict=True):
        _encode(code, some.numpy().view(np.uint32), into.numpy().view(np.uint8))


def decode_on_cpu(code: RowCode, coded: Tensor, positions: Tensor) -> None:
    """The reverse of `encode`. A GPU decodes in the kernel that maps."""
    step = _CPU_INDICES_AT_ONCE // code.k
    for some, into in zip(coded.split(step), positions.split(step), strict=True):
        into.copy_(torch.from_numpy(_decode(code, some.numpy().view(np.uint8))))


def _encode(code: RowCode, positions: np.ndarray, coded: np.ndarray) -> None:
    (k, low_bits), groups, rows = code, code.groups, len(positions)
    highs = positions >> low_bits
    fits = highs < k  # -1 does not, and a spare row may hold anything
    # Whatever does not fit sets a bit past the end of the bitmap.
    bitmap = np.zeros((rows, 2 * GROUP_SIZE * groups + 1), np.bool_)
    np.put_along_axis(bitmap, np.where(fits, highs + np.arange(k), -1), True, 1)
    coded[:, : 2 * groups] = np.packbits(bitmap[:, :-1], 1, bitorder="little")

    lows = np.zeros((rows, GROUP_SIZE * groups), np.uint64)
    lows[:, :k] = (positions & (1 << low_bits) - 1) * fits
    halves = np.bitwise_or.reduce(lows.reshape(rows, 2, 4, groups) << _shifts(low_bits), 2)
    first, second, half_bits = halves[:, 0], halves[:, 1], np.uint64(4 * low_bits)
    words = np.stack([first | second << half_bits, second >> np.uint64(64) - half_bits], 2)
    by_byte = words.view(np.uint8)[:, :, :low_bits].transpose(0, 2, 1)
    coded[:, 2 * groups : (2 + low_bits) * groups] = by_byte.reshape(rows, -1)


def _decode(code: RowCode, coded: np.ndarray) -> np.ndarray:
    (k, low_bits), groups, rows = code, code.groups, len(coded)
    by_group = np.zeros((rows, groups, 16), np.uint8)
    by_byte = coded[:, 2 * groups : (2 + low_bits) * groups].reshape(rows, low_bits, groups)
    by_group[:, :, :low_bits] = by_byte.transpose(0, 2, 1)
    words, half_bits = by_group.view(np.uint64), np.uint64(4 * low_bits)
    first, second = words[:, :, 0], words[:, :, 1]
    halves = np.stack([first, first >> half_bits | second << np.uint64(64) - half_bits], 1)
    lows = (halves[:, :, None] >> _shifts(low_bits)).astype(np.int32).reshape(rows, -1)[:, :k]

    bitmap = np.unpackbits(coded[:, : 2 * groups], 1, bitorder="little").view(np.bool_)
    columns = np.arange(k, dtype=np.int32)
    is_position = columns < np.count_nonzero(bitmap, 1)[:, None]
    set_bits = np.zeros((rows, k), np.int32)
    set_bits[is_position] = np.flatnonzero(bitmap) % bitmap.shape[1]
    positions = (set_bits - columns) << low_bits | lows & (1 << low_bits) - 1
    return np.where(is_position, positions, -1)


def _shifts(low_bits: int) -> np.ndarray:
    """Return where each of four positions' low bits are in half of a group's."""
    return np.arange(4, dtype=np.uint64)[:, None] * np.uint64(low_bits)
