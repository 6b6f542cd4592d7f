"""`PackedLayer`: one layer's rows, compressed. In this package "packed" always means compressed.

Each row is stored in the smallest of three forms, and a table has three numbers for each row:

| row                                | count     | width    | size            | also stored     |
| 0, 1, 2 and so on, and then -1     | positions | 0        | 0               | nothing         |
| other ascending positions, then -1 | positions | low bits | bytes of `high` | its Rice code   |
| anything else                      | -1        | 0        | 0               | the row, as is  |
"""

import functools
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from dsa_runtime.recordings import rice
from dsa_runtime.recordings.rice import Integers, RiceRows

_VERBATIM = -1
_CODED_BELOW = 2**24  # positions; this keeps every width and count within the format's limits
# Positions handled at once. A CPU block fits the cache; a GPU needs more to hide its launches.
_CPU_BLOCK, _GPU_BLOCK = 2**18, 2**24
_OFFSET_EVERY = 1024  # rows between cached stream offsets: trades memory against lookup time
_ONES_IN_BYTE = np.array([byte.bit_count() for byte in range(256)], np.uint8)


def blocks(start: int, stop: int, k: int, device: torch.device) -> Iterator[slice]:
    """Cut a range of rows into blocks that each need little scratch memory."""
    step = max((_CPU_BLOCK if device.type == "cpu" else _GPU_BLOCK) // max(k, 1), 1)
    return (slice(first, min(first + step, stop)) for first in range(start, stop, step))


class PackedLayer:
    """An immutable layer of `tokens` rows.

    Args:
        table: int32 `[3, tokens]` counts, widths and sizes. It stays on the host.
        low, high: uint8, the streams of the coded rows.
        verbatim: int32 `[rows, k]`.
    """

    def __init__(self, table: Integers, low: Tensor, high: Tensor, verbatim: Tensor) -> None:
        self.table, self.low, self.high, self.verbatim = table, low, high, verbatim
        self.tokens: int = table.shape[1]
        self.k = verbatim.shape[1]

    @classmethod
    def pack(cls, rows: Tensor) -> "PackedLayer":
        """Compress int32 `[tokens, k]` on their device into host memory. This waits for the GPU."""
        tokens, k = rows.shape
        table = np.zeros((3, tokens), np.int32)
        nothing = torch.empty(0, dtype=torch.uint8, device="cpu")
        parts = [(nothing, nothing, rows[:0].cpu())]
        if k:
            parts += [_pack(rows[b], table[:, b]) for b in blocks(0, tokens, k, rows.device)]
        return cls(table, *(torch.cat(each) for each in zip(*parts, strict=True)))

    @classmethod
    def join(cls, parts: Sequence["PackedLayer"]) -> "PackedLayer":
        """The rows of all `parts`, in order. Rows start on whole bytes, so nothing is decoded."""
        streams = zip(*(part.streams for part in parts), strict=True)
        return cls(np.concatenate([part.table for part in parts], 1), *map(torch.cat, streams))

    def __getitem__(self, rows: slice) -> "PackedLayer":
        """A view of consecutive rows. `join` makes a copy that holds no other rows' memory."""
        start, stop, _ = rows.indices(self.tokens)
        rows = slice(start, max(start, stop))
        return PackedLayer(self.table[:, rows], *self._streams_of(rows))

    @property
    def streams(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.low, self.high, self.verbatim

    @property
    def nbytes(self) -> int:
        return self.table.nbytes + sum(stream.nbytes for stream in self.streams)

    @property
    def is_verbatim(self) -> Tensor:
        """bool `[tokens]`, on the CPU."""
        return torch.from_numpy(self.table[0] == _VERBATIM)

    def to(self, device: torch.device) -> "PackedLayer":
        return PackedLayer(self.table, *(stream.to(device) for stream in self.streams))

    def same_as(self, other: "PackedLayer") -> bool:
        same_streams = map(torch.equal, self.streams, other.streams)
        return np.array_equal(self.table, other.table) and all(same_streams)

    def unpack(self, start: int, out: Tensor) -> None:
        """Fill `out` with the rows from `start` on. No wait if the streams are on its device."""
        device, k = out.device, self.k
        for block in blocks(start, start + len(out), k, device):
            target, table = out[block.start - start : block.stop - start], self.table[:, block]
            low, high, verbatim = (part.to(device) for part in self._streams_of(block))
            coded = np.flatnonzero(table[2])
            if len(coded) < len(target):
                columns = torch.arange(k, dtype=torch.int32, device=device)
                counts = rice.upload(table[0].copy(), device)
                target.copy_(columns).masked_fill_(columns >= counts[:, None], -1)
            if len(coded):
                counts_of, widths, sizes = table[:, coded]
                _place(target, coded, rice.decode(RiceRows(counts_of, widths, sizes, low, high), k))
            if len(verbatim):
                _place(target, np.flatnonzero(table[0] == _VERBATIM), verbatim)

    def fault(self) -> str | None:
        """Why a layer that was read from a file cannot be unpacked; None if it can."""
        tokens, cpu = self.tokens, torch.device("cpu")
        for block in blocks(0, tokens, 1, cpu):
            if len(wrong := np.flatnonzero(~_is_possible(self.table[:, block], self.k))):
                token = block.start + int(wrong[0])
                count, width, size = self.table[:, token]
                return f"token {token} cannot have count {count}, width {width} and size {size}"
        names = "low bytes", "high bytes", "verbatim rows"
        for name, promised, stream in zip(names, self._offsets(tokens), self.streams, strict=True):
            if promised != len(stream):
                return f"its table promises {promised} {name}, but it holds {len(stream)}"
        for block in blocks(0, tokens, self.k // 8, cpu):
            if len(coded := block.start + np.flatnonzero(self.table[2, block])):
                counts, _, sizes = self.table[:, coded]
                ones = _ONES_IN_BYTE[self._streams_of(block)[1].numpy()]
                found = np.add.reduceat(ones, np.cumsum(sizes) - sizes, dtype=np.int32)
                if len(wrong := np.flatnonzero(found != counts)):
                    row = wrong[0]
                    return f"token {coded[row]} has {found[row]} positions, not {counts[row]}"
        return None

    def _streams_of(self, rows: slice) -> list[Tensor]:
        starts, stops = self._offsets(rows.start), self._offsets(rows.stop)
        return [each[a:b] for each, a, b in zip(self.streams, starts, stops, strict=True)]

    def _offsets(self, token: int) -> list[int]:
        """Where a token's row starts in each stream."""
        number, rest = divmod(token, _OFFSET_EVERY)
        before = _stream_sizes(self.table[:, token - rest : token]).sum(1)
        return list(map(int, before + (self._cached_offsets[:, number - 1] if number else 0)))

    @functools.cached_property
    def _cached_offsets(self) -> Integers:
        """`[3, n]`: where each run of `_OFFSET_EVERY` rows ends in each stream."""
        firsts = np.arange(0, self.tokens, _OFFSET_EVERY)
        offsets: Integers = np.add.reduceat(_stream_sizes(self.table), firsts, 1).cumsum(1)
        return offsets


def _stream_sizes(table: Integers) -> Integers:
    """int64 `[3, rows]`: how much of each stream each row takes."""
    counts, widths, sizes = table
    return np.stack([rice.low_bytes(counts, widths), sizes, counts == _VERBATIM])


def _is_possible(table: Integers, k: int) -> Integers:
    """The limits keep every position, and the number of every bit in a block, within int32."""
    counts, widths, sizes = table.astype(np.int64)
    uncoded = (sizes == 0) & (widths == 0) & (counts >= _VERBATIM)
    coded = (sizes > 0) & (sizes <= counts) & (counts <= _CODED_BELOW)
    coded &= (widths >= 0) & (widths <= rice.MAX_WIDTH)
    coded &= sizes << widths.clip(0, rice.MAX_WIDTH) <= 2**28
    possible: Integers = (uncoded | coded) & (counts <= k)
    return possible


def _pack(rows: Tensor, table: Integers) -> tuple[Tensor, Tensor, Tensor]:
    """Fill in the rows' `table`, and return their three streams in host memory."""
    device, k = rows.device, rows.shape[1]
    gaps = rows.diff(prepend=torch.full_like(rows[:, :1], -1)).sub_(1)
    least, last = rows.amin(1), rows.amax(1)
    counts = torch.full_like(last, k)
    if least.min() < 0:
        counts = (rows >= 0).sum(1, dtype=torch.int32)
        padding = torch.arange(k, device=device) >= counts[:, None]
        least = least.masked_fill(((rows == -1) != padding).any(1), -2)
        gaps.masked_fill_(padding, 0)
    ascends = (least >= -1) & (last < _CODED_BELOW) & (gaps.amin(1) >= 0)
    facts = counts.where(ascends, _VERBATIM), (last + 1 - counts).where(ascends, 0)
    table[0], skipped = torch.stack(facts).cpu().numpy()
    low = high = torch.empty(0, dtype=torch.uint8, device="cpu")
    if len(coded := np.flatnonzero(skipped)):
        own = gaps if len(coded) == len(gaps) else gaps[rice.upload(coded, device)]
        _, table[1, coded], table[2, coded], low, high = rice.encode(
            own, table[0, coded], skipped[coded]
        )
    return low.cpu(), high.cpu(), rows[~ascends].cpu()


def _place(target: Tensor, places: Integers, rows: Tensor) -> None:
    if places[-1] - places[0] + 1 == len(places):
        target[places[0] : places[-1] + 1] = rows
    else:
        target[rice.upload(places, target.device)] = rows
