"""`PackedLayer`: one layer's rows, compressed. In this package "packed" always means compressed."""

import functools
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from dsa_runtime.kernels.packing.layers import launch_decoding
from dsa_runtime.recordings import rice, rice_gpu
from dsa_runtime.recordings.rice import CODED_BELOW, VERBATIM, Integers, Streams, stream_sizes
from dsa_runtime.tracing import between_graphs

# Positions handled at once. A CPU block fits the cache; a GPU needs more to hide its launches.
_CPU_BLOCK, _GPU_BLOCK = 2**18, 2**24
_OFFSET_EVERY = 1024  # rows between cached stream offsets: trades memory against lookup time
_ONES_IN_BYTE = np.array([byte.bit_count() for byte in range(256)], np.uint8)


def blocks(start: int, stop: int, k: int, device: torch.device) -> Iterator[slice]:
    """Cut a range of rows into blocks that each need little scratch memory."""
    step = max((_CPU_BLOCK if device.type == "cpu" else _GPU_BLOCK) // max(k, 1), 1)
    return (slice(first, min(first + step, stop)) for first in range(start, stop, step))


class PackedLayer:
    """An immutable layer of `tokens` rows, as rice.py describes them.

    Args:
        table: int32 `[3, tokens]` counts, widths and sizes. It stays on the host.
        low, high: uint8, the streams of the coded rows.
        verbatim: contiguous int32 `[rows, k]`.
    """

    def __init__(self, table: Integers, low: Tensor, high: Tensor, verbatim: Tensor) -> None:
        self.table, self.low, self.high, self.verbatim = table, low, high, verbatim
        self.tokens: int = table.shape[1]
        self.k = verbatim.shape[1]
        self._directory: Tensor | None = None  # only `to` makes one, on a GPU

    @classmethod
    @between_graphs
    def pack(cls, rows: Tensor) -> "PackedLayer":
        """Compress int32 `[tokens, k]` on their device into host memory. This waits for the GPU."""
        tokens, k = rows.shape
        if not rows.numel():
            nothing = torch.empty(0, dtype=torch.uint8, device="cpu")
            return cls(
                np.zeros((3, tokens), np.int32), nothing, nothing, rows[:0].to("cpu", copy=True)
            )
        if rows.is_cuda:
            table, streams = rice_gpu.encode(rows)
            return cls(table, *streams)
        parts = (rice.encode(rows[block]) for block in blocks(0, tokens, k, rows.device))
        return cls.join([cls(table, *streams) for table, streams in parts])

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
    def streams(self) -> Streams:
        return self.low, self.high, self.verbatim

    @property
    def nbytes(self) -> int:
        return self.table.nbytes + sum(stream.nbytes for stream in self.streams)

    @property
    def is_verbatim(self) -> Tensor:
        """bool `[tokens]`, on the CPU."""
        return torch.from_numpy(self.table[0] == VERBATIM)

    def to(self, device: torch.device) -> "PackedLayer":
        """This waits for the copy, so that `unpack` need not wait, on whichever stream it runs."""
        moved = PackedLayer(self.table, *(rice_gpu.transfer(each, device) for each in self.streams))
        if device.type == "cuda":
            moved._directory = rice_gpu.upload_directory(self.table, device)
        return moved

    def same_as(self, other: "PackedLayer") -> bool:
        same_streams = map(torch.equal, self.streams, other.streams)
        return np.array_equal(self.table, other.table) and all(same_streams)

    def unpack(self, start: int, out: Tensor) -> None:
        """Fill `out` with the rows from `start` on. After `to(out.device)`, this does not wait."""
        if not out.numel():
            return
        stop = start + len(out)
        if not 0 <= start < stop <= self.tokens or out.shape[1] != self.k:
            raise IndexError(f"no {list(out.shape)} rows from {start} in {[self.tokens, self.k]}")
        if not out.is_cuda:
            for block in blocks(start, stop, self.k, out.device):
                part = self[block].to(out.device)
                rice.decode(part.table, part.streams, out[block.start - start : block.stop - start])
        elif self._directory is not None and self._directory.device == out.device:
            launch_decoding(out, self._directory, start, self.streams)
        else:
            self[start:stop].to(out.device).unpack(0, out)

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
        before = stream_sizes(self.table[:, token - rest : token]).sum(1)
        return list(map(int, before + (self._cached_offsets[:, number - 1] if number else 0)))

    @functools.cached_property
    def _cached_offsets(self) -> Integers:
        """`[3, n]`: where each run of `_OFFSET_EVERY` rows ends in each stream."""
        firsts = np.arange(0, self.tokens, _OFFSET_EVERY)
        offsets: Integers = np.add.reduceat(stream_sizes(self.table), firsts, 1).cumsum(1)
        return offsets


def _is_possible(table: Integers, k: int) -> Integers:
    """The limits keep every position, and the number of every bit in a block, within int32."""
    counts, widths, sizes = table.astype(np.int64)
    uncoded = (sizes == 0) & (widths == 0) & (counts >= VERBATIM)
    coded = (sizes > 0) & (sizes <= counts) & (counts <= CODED_BELOW)
    coded &= (widths >= 0) & (widths <= rice.MAX_WIDTH)
    coded &= sizes << widths.clip(0, rice.MAX_WIDTH) <= 2**28
    possible: Integers = (uncoded | coded) & (counts <= k)
    return possible
