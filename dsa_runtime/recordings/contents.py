"""A recording's `(tokens, layers, k)` indices, as one tensor or packed, behind one interface."""

import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from dsa_runtime.recordings.errors import RecordingError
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

    def to(self, device: torch.device) -> "DenseIndices":
        return DenseIndices(self.tensor.to(device))

    def rows(self, layer: int, start: int, stop: int, device: torch.device) -> Tensor:
        """A view, if the tensor is on `device`."""
        return self.tensor[start:stop, layer].to(device)

    def malformed_rows(self) -> Sequence[Tensor]:
        """For each layer, bool `[tokens]` on the CPU: which rows are no selection."""
        tokens, layers, k = self.shape
        wrong = torch.empty(tokens, layers, dtype=torch.bool, device="cpu")
        for block in blocks(0, tokens, layers * k, self.tensor.device):
            wrong[block] = malformed(self.tensor[block]).cpu()
        return wrong.unbind(1)

    def unpacked(self) -> "DenseIndices":
        return self

    def packed(self) -> "PackedIndices":
        """In host memory. It waits for the tensor's device."""
        if not self.shape[1]:
            return PackedIndices(self.shape, [], {})
        return PackedIndices.of(self._packed_layers())

    def _packed_layers(self) -> Iterator[PackedLayer]:
        for layer, rows in enumerate(self.tensor.unbind(1)):
            # The usual way to repeat is found without packing.
            if not (layer and torch.equal(rows, self.tensor[:, layer - 1])):
                own = PackedLayer.pack(rows)
            yield own


class PackedIndices(NamedTuple):
    shape: torch.Size
    sources: Sequence[int]
    """For each layer, the first that has the same rows."""
    stored: Mapping[int, PackedLayer]
    """The layers that are their own source."""

    @classmethod
    def of(cls, layers: Iterable[PackedLayer]) -> "PackedIndices":
        """From at least one layer, all in host memory. Equal ones are stored once."""
        stored: dict[int, PackedLayer] = {}
        by_checksum: dict[int, int] = {}
        sources: list[int] = []
        previous = None
        for layer, own in enumerate(layers):
            if own is not previous:
                source = by_checksum.setdefault(_checksum(own), layer)
                if source == layer or not own.same_as(stored[source]):
                    source, stored[layer] = layer, own
            sources.append(source)
            previous = own
        return cls(torch.Size((own.table.shape[1], len(sources), own.k)), sources, stored)

    @property
    def nbytes(self) -> int:
        return sum(layer.nbytes for layer in self.stored.values())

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
        with torch.inference_mode(False):  # so that it can be edited in any mode
            try:
                tensor = torch.empty(self.shape, dtype=torch.int32, device="cpu")
            except RuntimeError as error:
                raise RecordingError(
                    f"there is no memory to unpack a recording of shape {tuple(self.shape)}; "
                    "read a part at a time with rows()"
                ) from error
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
    checksum = zlib.crc32(layer.table.data)
    for stream in layer.streams:
        checksum = zlib.crc32(stream.numpy().reshape(-1).data, checksum)
    return checksum
