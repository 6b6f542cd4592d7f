"""The codec of recordings: how a row is stored, and the CPU side. rice_gpu.py is the GPU side.

Each row is stored in the smallest of three forms, and a table has three numbers for each row:

| row                                | count     | width    | size            | also stored     |
| 0, 1, 2 and so on, and then -1     | positions | 0        | 0               | nothing         |
| other ascending positions, then -1 | positions | low bits | bytes of `high` | its Rice code   |
| anything else                      | -1        | 0        | 0               | the row, as is  |

A gap is how many positions are skipped before one that is taken. Its lowest `width` bits go to the
`low` stream, and the rest to the `high` stream in unary: that many zeros, then a one. With a width
of log2 of the mean gap, rounded down, a row takes at most 2 + log2(window / count) bits a position
wherever they lie. Any bits decode to an ascending row, so a reader need not check the order.

Bits fill each byte from its lowest, and every row starts on a new byte of both streams.
"""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

VERBATIM = -1
CODED_BELOW = 2**24  # positions; this keeps every width and count within the format's limits
MAX_WIDTH = 24  # a field that starts anywhere in a byte then fits an int32

Integers = NDArray[np.signedinteger[Any]]
Streams = tuple[Tensor, Tensor, Tensor]
"""uint8 `low` and `high`, and the int32 `[rows, k]` verbatim rows. All are contiguous."""


def low_bytes(counts: Integers, widths: Integers) -> Integers:
    return (counts.astype(np.int64) * widths + 7) >> 3


def stream_sizes(table: Integers) -> Integers:
    """int64 `[3, rows]`: each row's bytes of `low`, bytes of `high` and rows of `verbatim`."""
    counts, widths, sizes = table
    return np.stack([low_bytes(counts, widths), sizes, counts == VERBATIM])


def encode(rows: Tensor) -> tuple[Integers, Streams]:
    """The int32 `[3, rows]` table and the streams of int32 `[rows, k]`, which are not empty.

    Neither `low` nor `high` may reach 2^31 bits, here and in `decode`.
    """
    k, table = rows.shape[1], np.zeros((3, len(rows)), np.int32)
    gaps = rows.diff(prepend=torch.full_like(rows[:, :1], -1)).sub_(1)
    least, last = rows.amin(1), rows.amax(1)
    counts = torch.full_like(last, k)
    if least.min() < 0:
        counts = (rows >= 0).sum(1, dtype=torch.int32)
        padding = _range(k) >= counts[:, None]
        least = least.masked_fill(((rows == -1) != padding).any(1), -2)
        gaps.masked_fill_(padding, 0)
    ascends = (least >= -1) & (last < CODED_BELOW) & (gaps.amin(1) >= 0)
    table[0] = counts.where(ascends, VERBATIM).numpy()
    skipped = (last + 1 - counts).where(ascends, 0).numpy()
    low = high = rows.new_empty(0, dtype=torch.uint8)
    if len(coded := np.flatnonzero(skipped)):
        table[1, coded] = np.frexp(np.maximum(skipped[coded] // table[0, coded], 1))[1] - 1
        own = gaps if len(coded) == len(gaps) else gaps[torch.from_numpy(coded)]
        table[2, coded], low, high = _encode_gaps(own, table[0, coded], table[1, coded])
    return table, (low, high, rows[~ascends].contiguous())


def decode(table: Integers, streams: Streams, out: Tensor) -> None:
    """The reverse of `encode`, into int32 `[rows, k]`."""
    (low, high, verbatim), k = streams, out.shape[1]
    coded = np.flatnonzero(table[2])
    if len(coded) == len(out):
        out.copy_(_decode_gaps(table, low, high, k))
        return
    out.copy_(_range(k)).masked_fill_(_range(k) >= _column(table[0]), -1)
    if len(coded):
        out[torch.from_numpy(coded)] = _decode_gaps(table[:, coded], low, high, k)
    if len(verbatim):
        out[torch.from_numpy(np.flatnonzero(table[0] == VERBATIM))] = verbatim


def _encode_gaps(
    gaps: Tensor, counts: Integers, widths: Integers
) -> tuple[Integers, Tensor, Tensor]:
    """The sizes, `low` and `high` of int32 `[rows, k]` gaps, which are 0 past `counts`."""
    k = gaps.shape[1]
    width, columns = _column(widths), _columns(counts, k)
    ones = (gaps >> width).cumsum(1, dtype=torch.int32).add_(columns)
    sizes = ones[:, -1].numpy() // 8 + 1
    marks = np.zeros(8 * sizes.sum(), np.bool_)
    marks[ones.add_(_first_bits(sizes)).long().numpy()] = True
    high = torch.from_numpy(np.packbits(marks, bitorder="little"))
    fields, low_sizes = gaps & ((1 << width) - 1), low_bytes(counts, widths)
    bits = (columns * width).add_(_first_bits(low_sizes))
    return sizes, _write_fields(fields, bits, int(widths.max()), int(low_sizes.sum())), high


def _decode_gaps(table: Integers, low: Tensor, high: Tensor, k: int) -> Tensor:
    """int32 `[rows, k]` positions and then -1, for rows that all have a code."""
    counts, widths, sizes = table
    width, columns, full = _column(widths), _columns(counts, k), counts.min() == k
    marks = np.unpackbits(high.numpy(), bitorder="little").view(np.bool_)
    ones = torch.from_numpy(np.flatnonzero(marks)).int()
    ones = ones.view(-1, k) if full else ones[columns + _column(np.cumsum(counts) - counts)]
    positions = ones.sub_(_first_bits(sizes)).sub_(columns)
    positions.bitwise_left_shift_(width).add_(columns)
    if widest := int(widths.max()):
        bits = (columns * width).add_(_first_bits(low_bytes(counts, widths)))
        fields = _read_fields(low, bits, widest).bitwise_and_((1 << width) - 1)
        positions += fields.cumsum(1, dtype=torch.int32)
    return positions if full else positions.masked_fill_(columns != _range(k), -1)


def _column(values: Integers) -> Tensor:
    return torch.from_numpy(values.astype(np.int32))[:, None]


def _range(k: int) -> Tensor:
    return torch.arange(k, dtype=torch.int32, device="cpu")


def _columns(counts: Integers, k: int) -> Tensor:
    """Each column's index. Padding repeats its row's last index, to stay inside the row's bits."""
    return _range(k) if counts.min() == k else _range(k).minimum(_column(counts - 1))


def _first_bits(sizes: Integers) -> Tensor:
    """`[rows, 1]`: the bit where each row starts, in a stream of rows of `sizes` bytes."""
    return _column(8 * (np.cumsum(sizes) - sizes))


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
