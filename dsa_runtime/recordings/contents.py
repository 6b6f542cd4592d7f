"""A recording's `(tokens, layers, k)` indices, as one tensor or packed, behind one interface."""

import functools
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from dsa_runtime.recordings.errors import needing_memory
from dsa_runtime.recordings.packed_layer import PackedLayer, blocks
from dsa_runtime.recordings.possible_rows import malformed
from dsa_runtime.tracing import between_graphs


class DenseIndices(NamedTuple):
    tensor: Tensor

    @property
    def shape(self) -> torch.Size:
        return self.tensor.shape

    @property
    def nbytes(self) -> int:
        return self.tensor.nbytes

    def between(self, start: int, stop: int) -> "DenseIndices":
        return DenseIndices(self.tensor[start:stop])

    def to(self, device: torch.device) -> "DenseIndices":
        return DenseIndices(self.tensor.to(device))

    def rows(self, layer: int, start: int, stop: int, device: torch.device) -> Tensor:
        """A view, if the tensor is on `device`."""
        return self.tensor[start:stop, layer].to(device)

    def malformed_rows(self) -> Sequence[Tensor]:
        """For each layer, bool `[tokens]` on the CPU: which rows cannot be a selection."""
        tokens, layers, k = self.shape
        wrong = torch.empty(tokens, layers, dtype=torch.bool, device="cpu")
        for block in blocks(0, tokens, layers * k, self.tensor.device):
            wrong[block] = malformed(self.tensor[block]).cpu()
        return wrong.unbind(1)

    def unpacked(self) -> "DenseIndices":
        return self

    def packed(self) -> "PackedIndices":
        """A packed copy in host memory. This waits for the tensor's device."""
        if not self.shape[1]:
            return PackedIndices(self.shape, [], {})
        return PackedIndices.of(self._packed_layers())

    def _packed_layers(self) -> Iterator[PackedLayer]:
        for layer, rows in enumerate(self.tensor.unbind(1)):
            # A layer that reuses a selection equals the one before it, and is not packed again.
            if not (layer and torch.equal(rows, self.tensor[:, layer - 1])):
                own = PackedLayer.pack(rows)
            yield own


class PackedIndices(NamedTuple):
    shape: torch.Size
    sources: Sequence[int]
    """For each layer, the stored layer that has its rows: itself or an earlier one."""
    stored: Mapping[int, PackedLayer]
    """The layers that are their own source."""

    @classmethod
    @between_graphs
    def of(cls, layers: Iterable[PackedLayer]) -> "PackedIndices":
        """From at least one layer, all in host memory. Equal ones are stored once."""
        stored: dict[int, PackedLayer] = {}
        by_sizes: dict[tuple[int, ...], int] = {}
        by_checksum: dict[int, int] = {}
        stored_checksum = functools.cache(lambda layer: _checksum(stored[layer]))
        sources: list[int] = []
        previous = None
        for layer, own in enumerate(layers):
            if own is not previous:
                # A checksum takes longer than packing on a GPU, so the sizes are compared first.
                source = by_sizes.setdefault(tuple(map(len, own.streams)), layer)
                if source != layer:
                    by_checksum.setdefault(stored_checksum(source), source)
                    source = by_checksum.setdefault(_checksum(own), layer)
                if source == layer or not own.same_as(stored[source]):
                    source, stored[layer] = layer, own
            sources.append(source)
            previous = own
        return cls(torch.Size((own.tokens, len(sources), own.k)), sources, stored)

    @classmethod
    def join(cls, parts: Sequence[tuple["PackedIndices", slice]]) -> "PackedIndices":
        """A copy of the given tokens of each part. A layer repeats only if it does in all parts."""
        stored: dict[int, PackedLayer] = {}
        first_with: dict[tuple[int, ...], int] = {}
        sources = []
        for layer, own in enumerate(zip(*(part.sources for part, _ in parts), strict=True)):
            sources.append(first_with.setdefault(own, layer))
            if sources[layer] == layer:
                views = [part.stored[part.sources[layer]][rows] for part, rows in parts]
                stored[layer] = PackedLayer.join(views)
        tokens = sum(len(range(part.shape[0])[rows]) for part, rows in parts)
        return cls(torch.Size((tokens, *parts[0][0].shape[1:])), sources, stored)

    @property
    def nbytes(self) -> int:
        return sum(layer.nbytes for layer in self.stored.values())

    def between(self, start: int, stop: int) -> "PackedIndices":
        return PackedIndices.join([(self, slice(start, stop))])

    def to(self, device: torch.device) -> "PackedIndices":
        return self._replace(stored={n: layer.to(device) for n, layer in self.stored.items()})

    def rows(self, layer: int, start: int, stop: int, device: torch.device) -> Tensor:
        out = torch.empty(stop - start, self.shape[2], dtype=torch.int32, device=device)
        self.stored[self.sources[layer]].unpack(start, out)
        return out

    def malformed_rows(self) -> Sequence[Tensor]:
        found = {}
        for number, layer in self.stored.items():
            own = DenseIndices(layer.verbatim[:, None]).malformed_rows()[0]
            found[number] = torch.zeros_like(layer.is_verbatim)
            found[number][layer.is_verbatim] = own
        return [found[source] for source in self.sources]

    @between_graphs
    def unpacked(self) -> DenseIndices:
        purpose = f"unpack a recording of shape {tuple(self.shape)}; read parts with rows()"
        # Outside inference mode, so that the caller can edit the tensor in any mode.
        with torch.inference_mode(False), needing_memory(purpose):
            tensor = torch.empty(self.shape, dtype=torch.int32, device="cpu")
            for layer, source in enumerate(self.sources):
                if source == layer:
                    self.stored[layer].unpack(0, tensor[:, layer])
                else:
                    tensor[:, layer] = tensor[:, source]
        return DenseIndices(tensor)

    def packed(self) -> "PackedIndices":
        return self


Contents = DenseIndices | PackedIndices


def _checksum(layer: PackedLayer) -> int:
    checksum = zlib.crc32(layer.table.tobytes())
    for stream in layer.streams:
        checksum = zlib.crc32(stream.numpy().reshape(-1).data, checksum)
    return checksum
