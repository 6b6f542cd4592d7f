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

from collections.abc import Iterator

import numpy as np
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
_CPU_INDICES_AT_ONCE = 1 << 15  # so that the temporaries stay in the cache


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
        into.numpy()[:] = _decode(code, some.numpy().view(np.uint8))


def _encode(code: RowCode, positions: np.ndarray, coded: np.ndarray) -> None:
    (k, low_bits), groups, rows = code, code.groups, len(positions)
    highs = positions >> low_bits
    fits = highs < k  # -1 does not, and a spare row may hold anything
    bitmap = np.zeros((rows, 2 * GROUP_SIZE * groups), np.bool_)
    bitmap.ravel()[(highs + _first_bits(bitmap, k))[fits].astype(np.intp)] = True
    coded[:, : 2 * groups] = np.packbits(bitmap, 1, bitorder="little")

    lows = np.zeros((rows, GROUP_SIZE * groups), np.uint16)
    lows[:, :k] = (positions.astype(np.uint16) & (1 << low_bits) - 1) * fits
    members, low_bytes = (
        lows.reshape(rows, -1, groups),
        np.zeros((low_bits, rows, groups), np.uint16),
    )
    for member, byte, shift in _overlaps(low_bits):
        low_bytes[byte] |= _shift_left(members[:, member], -shift)
    coded[:, 2 * groups : (2 + low_bits) * groups] = np.hstack(list(low_bytes))


def _decode(code: RowCode, coded: np.ndarray) -> np.ndarray:
    (k, low_bits), groups, rows = code, code.groups, len(coded)
    low_bytes = coded[:, 2 * groups : (2 + low_bits) * groups].astype(np.uint16)
    low_bytes, members = (
        low_bytes.reshape(rows, -1, groups),
        np.zeros((GROUP_SIZE, rows, groups), np.uint16),
    )
    for member, byte, shift in _overlaps(low_bits):
        members[member] |= _shift_left(low_bytes[:, byte], shift)
    lows = np.hstack(list(members))[:, :k] & (1 << low_bits) - 1

    bitmap = np.unpackbits(coded[:, : 2 * groups], 1, bitorder="little").view(np.bool_)
    set_bits = np.flatnonzero(bitmap)
    counts = np.diff(np.searchsorted(set_bits, np.arange(rows + 1) * bitmap.shape[1]))
    is_padding = np.arange(k, dtype=np.int32) >= counts.astype(np.int32)[:, None]
    positions = np.empty((rows, k), np.int32)
    positions[~is_padding] = set_bits.astype(np.int32)
    positions -= _first_bits(bitmap, k).view(np.int32)
    positions <<= low_bits
    positions |= lows
    positions[is_padding] = -1
    return positions


def _first_bits(bitmap: np.ndarray, k: int) -> np.ndarray:
    """Return the bit of the flattened bitmap that each column would set for a high part of 0."""
    starts = np.arange(0, bitmap.size, bitmap.shape[1], dtype=np.uint32)
    return starts[:, None] + np.arange(k, dtype=np.uint32)


def _overlaps(low_bits: int) -> Iterator[tuple[int, int, int]]:
    """Yield each member of a group, each byte with bits of it, and where that byte starts in it."""
    for member in range(GROUP_SIZE):
        first = member * low_bits
        for byte in range(first // 8, (first + low_bits - 1) // 8 + 1):
            yield member, byte, 8 * byte - first


def _shift_left(values: np.ndarray, bits: int) -> np.ndarray:
    shifted: np.ndarray = values << bits if bits >= 0 else values >> -bits
    return shifted
