"""Ascending rows as Rice codes, in torch operations that run on either device.

A gap is how many positions are skipped before one that is taken. Its lowest `width` bits go to the
`low` stream, and the rest to the `high` stream in unary: that many zeros, then a one. With a width
of log2 of the mean gap, rounded down, a row takes at most 2 + log2(window / count) bits a position
wherever they lie. Any bits decode to an ascending row, so a reader need not check the order.

Bits fill each byte from its lowest, and every row starts on a new byte of both streams.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

MAX_WIDTH = 24  # a field that starts anywhere in a byte then fits an int32

Integers = NDArray[np.signedinteger[Any]]


class RiceRows(NamedTuple):
    """Rows of at least one position. Neither stream may reach 2^31 bits."""

    counts: Integers
    """`[rows]` positions."""
    widths: Integers
    """`[rows]` low bits of each gap."""
    sizes: Integers
    """`[rows]` bytes of `high`."""
    low: Tensor
    high: Tensor


def encode(gaps: Tensor, counts: Integers, skipped: Integers) -> RiceRows:
    """Code int32 `[rows, k]` gaps, which are 0 past `counts` and add up to `skipped`."""
    device, k = gaps.device, gaps.shape[1]
    widths = np.frexp(np.maximum(skipped // counts, 1))[1] - 1
    width, columns = _column(widths, device), _columns(counts, k, device)
    ones = (gaps >> width).cumsum(1, dtype=torch.int32).add_(columns)
    sizes = ones[:, -1].cpu().numpy() // 8 + 1
    ones += _column(8 * _starts(sizes), device)
    marks = (torch.arange(k, dtype=torch.int32, device=device) == columns).int()
    high = _write_fields(marks, ones, 1, int(sizes.sum()))
    fields, low_sizes = gaps & ((1 << width) - 1), low_bytes(counts, widths)
    bits = (columns * width).add_(_column(8 * _starts(low_sizes), device))
    low = _write_fields(fields, bits, int(widths.max()), int(low_sizes.sum()))
    return RiceRows(counts, widths, sizes, low, high)


def decode(rows: RiceRows, k: int) -> Tensor:
    """int32 `[rows, k]` positions and then -1, on the streams' device, without waiting for it."""
    counts, widths, sizes, low, high = rows
    device, full = low.device, counts.min() == k
    width, columns = _column(widths, device), _columns(counts, k, device)
    ones = _find_ones(high, int(counts.sum()))
    ones = ones.view(-1, k) if full else ones[columns + _column(_starts(counts), device)]
    positions = ones.sub_(_column(8 * _starts(sizes), device)).sub_(columns)
    positions.bitwise_left_shift_(width).add_(columns)
    if widest := int(widths.max()):
        bits = (columns * width).add_(_column(8 * _starts(low_bytes(counts, widths)), device))
        fields = _read_fields(low, bits, widest).bitwise_and_((1 << width) - 1)
        positions += fields.cumsum(1, dtype=torch.int32)
    return positions if full else positions.masked_fill_(columns != _range(k, device), -1)


def low_bytes(counts: Integers, widths: Integers) -> Integers:
    return (counts.astype(np.int64) * widths + 7) // 8


def upload(values: NDArray[Any], device: torch.device) -> Tensor:
    """An array on `device`, without waiting for it."""
    tensor = torch.from_numpy(values)
    return tensor if device.type == "cpu" else tensor.pin_memory().to(device, non_blocking=True)


def _column(values: Integers, device: torch.device) -> Tensor:
    return upload(values.astype(np.int32), device)[:, None]


def _range(k: int, device: torch.device) -> Tensor:
    return torch.arange(k, dtype=torch.int32, device=device)


def _columns(counts: Integers, k: int, device: torch.device) -> Tensor:
    """Each column's index. Padding repeats its row's last index, to stay inside the row's bits."""
    columns = _range(k, device)
    return columns if counts.min() == k else columns.minimum(_column(counts - 1, device))


def _starts(sizes: Integers) -> Integers:
    return np.cumsum(sizes) - sizes


def _spill(width: int) -> range:
    """The offsets of the bytes after its first that a field of `width` bits can reach."""
    return range(1, (width + 14) // 8)


def _write_fields(fields: Tensor, bits: Tensor, widest: int, size: int) -> Tensor:
    """`size` bytes with each field at its bit. Fields share no bit, so adding them joins them."""
    words = torch.zeros(size + 1, dtype=torch.int32, device=bits.device)
    if widest:
        words.index_add_(0, (bits >> 3).flatten(), (fields << (bits & 7)).flatten())
    stream = words[:size].to(torch.uint8)
    for byte in _spill(widest):
        stream[byte:] |= (words[:size][:-byte] >> 8 * byte).to(torch.uint8)
    return stream


def _read_fields(stream: Tensor, bits: Tensor, widest: int) -> Tensor:
    """At least `widest` bits of `stream` from each offset in `bits`, which is overwritten."""
    padded = torch.nn.functional.pad(stream, (0, 1)).int()
    words = padded.clone()
    for byte in _spill(widest):
        words[:-byte] |= padded[byte:] << 8 * byte
    found = words.index_select(0, (bits >> 3).flatten()).view_as(bits)
    return found.bitwise_right_shift_(bits.bitwise_and_(7))


def _find_ones(stream: Tensor, count: int) -> Tensor:
    """Where the `count` bits that are set lie, as int32."""
    if not stream.is_cpu:
        return find_ones_in_torch(stream, count)
    bits = np.unpackbits(stream.numpy(), bitorder="little").view(np.bool_)
    return torch.from_numpy(np.flatnonzero(bits)).int()


def find_ones_in_torch(stream: Tensor, count: int) -> Tensor:
    """`_find_ones` for a GPU. On the CPU, NumPy is several times faster."""
    masks = 1 << torch.arange(8, dtype=torch.uint8, device=stream.device)
    return torch.nonzero_static((stream[:, None] & masks).flatten(), size=count)[:, 0].int()
