"""A recording as the metadata and tensors of a safetensors file. docs/replay.md specifies it.

Version 2 is written, and versions 1 and 2 are read. A reader trusts no size in the header: each is
compared with what the file holds, and none is used to allocate.
"""

import json
import re
import sys
import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dsa_runtime.recordings.contents import Contents, DenseIndices, PackedIndices
from dsa_runtime.recordings.errors import RecordingError
from dsa_runtime.recordings.packed_layer import PackedLayer

SIZES = ("tokens", "layers", "k")
_FORMAT, _VERSION = "dsa-runtime-indices", "2"

Metadata = Mapping[str, str]
Tensors = Mapping[str, Tensor]


class Saved(NamedTuple):
    """All that a file holds."""

    contents: Contents
    token_ids: Tensor | None = None
    model: dict[str, Any] | None = None


def write(saved: Saved) -> tuple[dict[str, str], dict[str, Tensor]]:
    """The metadata and the tensors of version 2."""
    packed = saved.contents.packed()
    metadata = {"format": _FORMAT, "version": _VERSION}
    metadata |= zip(SIZES, map(str, packed.shape), strict=True)
    if saved.model is not None:
        metadata["model"] = json.dumps(saved.model)
    tensors = {"sources": torch.tensor(packed.sources, dtype=torch.int32, device="cpu")}
    if saved.token_ids is not None:
        tensors["token_ids"] = _deflate(saved.token_ids.numpy().astype("<i8"))
    for number, layer in packed.stored.items():
        steps = np.diff(layer.table, prepend=0).astype("<i4")
        parts = _deflate(steps), *layer.streams
        tensors |= zip(_names(number), parts, strict=True)
    return metadata | {"crc32": _checksum(metadata, tensors)}, tensors


def check_version(name: str, metadata: Metadata) -> None:
    """Refuse what is no recording, or a later one, before its tensors are read."""
    if (found := metadata.get("format")) != _FORMAT:
        raise RecordingError(f"{name} is not a recording: its format is {found!r}, not {_FORMAT!r}")
    if (found := metadata.get("version")) not in _READERS:
        raise RecordingError(
            f"the recording {name} has format version {found}, "
            f"and this release of dsa-runtime reads versions {' and '.join(_READERS)}"
        )


def read(name: str, metadata: Metadata, tensors: Tensors) -> Saved:
    """What the CPU `tensors` hold, which it keeps. `name` is for messages."""
    check_version(name, metadata)
    try:
        return _READERS[metadata["version"]](metadata, tensors)
    except RecordingError as error:
        raise RecordingError(f"the recording {name} is damaged: {error}") from None


def _read_version_1(metadata: Metadata, tensors: Tensors) -> Saved:
    indices = _tensor(tensors, "indices", torch.int32, SIZES)
    _check_checksum(metadata, _checksum({}, {"indices": indices}))
    return Saved(DenseIndices(indices))


def _read_version_2(metadata: Metadata, tensors: Tensors) -> Saved:
    tokens, layers, k = (_size(metadata, name) for name in SIZES)
    sources = _tensor(tensors, "sources", torch.int32, (layers,))
    stored, expected = [], {"sources", "token_ids"}
    for number in map(int, np.flatnonzero(sources.numpy() == np.arange(layers))):
        *streams, verbatim = names = _names(number)
        for name in streams:
            _tensor(tensors, name, torch.uint8, ("bytes",))
        _tensor(tensors, verbatim, torch.int32, ("rows", k))
        stored.append(number)
        expected.update(names)
    if "token_ids" in tensors:
        _tensor(tensors, "token_ids", torch.uint8, ("bytes",))
    if unknown := set(tensors) - expected:
        raise RecordingError(f"it holds a tensor {min(unknown)!r}, which nothing refers to")
    _check_checksum(metadata, _checksum(metadata, tensors))

    packed = {number: _layer(tensors, number, tokens) for number in stored}
    for layer, source in enumerate(listed := sources.tolist()):
        if source > layer or source not in packed:
            raise RecordingError(
                f"layer {layer} repeats {source}, which is no stored layer before it"
            )
    token_ids = None
    if "token_ids" in tensors:
        ids = _inflate(tensors, "token_ids", tokens, 8).view("<i8")
        token_ids = torch.from_numpy(ids.astype(np.int64))
    contents = PackedIndices(torch.Size((tokens, layers, k)), listed, packed)
    return Saved(contents, token_ids, _model(metadata))


_READERS = {"1": _read_version_1, "2": _read_version_2}


def _names(layer: int) -> list[str]:
    return [f"{layer}.{part}" for part in ("table", "low", "high", "verbatim")]


def _layer(tensors: Tensors, number: int, tokens: int) -> PackedLayer:
    table, *streams = _names(number)
    steps = _inflate(tensors, table, tokens, 12).view("<i4").reshape(3, tokens)
    layer = PackedLayer(steps.cumsum(1, dtype=np.int32), *(tensors[name] for name in streams))
    if fault := layer.fault():
        raise RecordingError(f"in layer {number}, {fault}")
    return layer


def _size(metadata: Metadata, name: str) -> int:
    if not re.fullmatch("[0-9]{1,18}", metadata.get(name, "")):
        raise RecordingError(f"its header gives {name} as {metadata.get(name)!r}, which is no size")
    return int(metadata[name])


def _model(metadata: Metadata) -> dict[str, Any] | None:
    if "model" not in metadata:
        return None
    try:
        model = json.loads(metadata["model"])
    except (ValueError, RecursionError) as error:
        raise RecordingError(f"its model is no JSON: {error}") from None
    if not isinstance(model, dict):
        raise RecordingError(f"its model must be a JSON object, but is a {type(model).__name__}")
    return model


def _tensor(
    tensors: Tensors, name: str, dtype: torch.dtype, shape: tuple[int | str, ...]
) -> Tensor:
    """A name in `shape` stands for any size."""
    if (tensor := tensors.get(name)) is None:
        raise RecordingError(f"it lacks the tensor {name!r}")
    sizes = zip(shape, tensor.shape, strict=False)
    fits = all(isinstance(wanted, str) or wanted == size for wanted, size in sizes)
    if tensor.dtype != dtype or tensor.dim() != len(shape) or not fits:
        raise RecordingError(
            f"{name!r} must hold {str(dtype).removeprefix('torch.')} "
            f"({', '.join(map(str, shape))}), but holds {tensor.dtype} {tuple(tensor.shape)}"
        )
    return tensor


def _deflate(values: NDArray[Any]) -> Tensor:
    return torch.frombuffer(bytearray(zlib.compress(values.tobytes())), dtype=torch.uint8)


def _inflate(tensors: Tensors, name: str, tokens: int, token_bytes: int) -> NDArray[np.uint8]:
    """The buffer grows as the stream delivers, and stops just past the promised size."""
    inflater, size = zlib.decompressobj(), tokens * token_bytes
    try:
        data = inflater.decompress(tensors[name].numpy().data, min(size + 1, sys.maxsize))
    except zlib.error as error:
        raise RecordingError(f"{name!r} is no zlib stream: {error}") from None
    if len(data) != size or not inflater.eof or inflater.unused_data:
        held = len(data) // token_bytes if len(data) < size else "something else"
        raise RecordingError(f"its header promises {tokens} tokens, but {name!r} holds {held}")
    return np.frombuffer(data, np.uint8)


def _checksum(metadata: Metadata, tensors: Tensors) -> str:
    lines = (f"{key}={metadata[key]}\n" for key in sorted(metadata) if key != "crc32")
    checksum = zlib.crc32("".join(lines).encode())
    for name in sorted(tensors):
        checksum = zlib.crc32(tensors[name].numpy().reshape(-1).data, checksum)
    return f"{checksum:08x}"


def _check_checksum(metadata: Metadata, checksum: str) -> None:
    if checksum != metadata.get("crc32"):
        raise RecordingError("its checksum does not match")
