"""A recording's stored form, a safetensors file. docs/recordings.md specifies it.

Version 1 is only read. Version 2 holds a recording that starts at token 0. Version 3 adds `start`,
for a later part: a reader of version 2 refuses it, where it would ignore a new metadata key.
"""

import io
import json
import re
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dsa_runtime.config.limits import MAX_COLUMNS, MAX_ROWS
from dsa_runtime.recordings import container
from dsa_runtime.recordings.container import Metadata, Tensors, bytes_of
from dsa_runtime.recordings.contents import Contents, DenseIndices, PackedIndices
from dsa_runtime.recordings.errors import RecordingError, needing_memory
from dsa_runtime.recordings.packed_layer import PackedLayer
from dsa_runtime.reuse import MAX_LAYER

SIZES = ("tokens", "layers", "k")
MAX_MODEL_BYTES = 2**20
UNKNOWN_TOKEN = -1
_LIMITS = {"tokens": MAX_ROWS, "layers": MAX_LAYER, "k": MAX_COLUMNS, "start": MAX_ROWS}
_FORMAT, _VERSIONS = "dsa-runtime-indices", ("1", "2", "3")


class StoredRecording(NamedTuple):
    """Everything that a file holds."""

    contents: Contents
    token_ids: Tensor | None = None
    model: dict[str, Any] | None = None
    start: int = 0


def write(recording: StoredRecording) -> list[bytes | memoryview]:
    """The file's bytes, in consecutive chunks. The large ones are views of the packed layers."""
    packed = recording.contents.packed()
    metadata = {"format": _FORMAT, "version": "2"}
    metadata |= zip(SIZES, map(str, packed.shape), strict=True)
    if recording.start:
        metadata |= {"version": "3", "start": str(recording.start)}
    _sizes(metadata)  # never write a file that `read` would refuse
    if recording.model is not None:
        metadata["model"] = json.dumps(recording.model)
    tensors = {"sources": torch.tensor(packed.sources, dtype=torch.int32, device="cpu")}
    if recording.token_ids is not None:
        tensors["token_ids"] = _deflate(recording.token_ids.numpy().astype("<i8"))
    for number, layer in packed.stored.items():
        differences = np.diff(layer.table, prepend=0).astype("<i4")
        tensors |= zip(_names(number), (_deflate(differences), *layer.streams), strict=True)
    return container.write(metadata | {"crc32": _checksum(metadata, tensors)}, tensors)


def read(
    name: str, source: Path | bytes | bytearray | memoryview, wanted: Mapping[str, int]
) -> StoredRecording:
    """Read a file or its bytes. The header is checked before any tensor is read or inflated.

    Args:
        name: what error messages call the source, such as "the recording a.safetensors".
        wanted: any of `SIZES` that the recording must have.
    """
    with needing_memory(f"load {name}"), torch.inference_mode(False), torch.device("cpu"):
        try:
            with source.open("rb") if isinstance(source, Path) else io.BytesIO(source) as stream:
                metadata, entries = container.read_header(name, stream)
                sizes = _check_header(name, metadata, wanted)
                tensors = container.read_tensors(name, stream, entries)
        except OSError as error:
            raise RecordingError(f"cannot read {name}: {error}") from error
        try:
            if metadata["version"] == "1":
                recording = _read_version_1(metadata, tensors)
            else:
                recording = _read_packed(metadata, sizes, tensors)
        except RecordingError as error:
            raise RecordingError(f"{name} is damaged: {error}") from None
    _check_wanted(name, dict(zip(SIZES, recording.contents.shape, strict=True)), wanted)
    return recording


def _check_header(name: str, metadata: Metadata, wanted: Mapping[str, int]) -> dict[str, int]:
    """Returns the header's sizes. Version 1 has none, and nothing to inflate."""
    if (found := metadata.get("format")) != _FORMAT:
        raise RecordingError(f"{name} is not a recording: its format is {found!r}, not {_FORMAT!r}")
    if (version := metadata.get("version")) not in _VERSIONS:
        raise RecordingError(
            f"{name} has format version {version}, "
            f"and this release of dsa-runtime reads versions 1 to {_VERSIONS[-1]}"
        )
    try:
        sizes = {} if version == "1" else _sizes(metadata)
    except RecordingError as error:
        raise RecordingError(f"{name} is damaged: {error}") from None
    _check_wanted(name, sizes, wanted)
    return sizes


def _sizes(metadata: Metadata) -> dict[str, int]:
    """`SIZES`, and `start` in version 3, each within its limit."""
    sizes = {}
    for key in _LIMITS if metadata["version"] == "3" else SIZES:
        if not re.fullmatch("[0-9]{1,18}", metadata.get(key, "")):
            raise RecordingError(f"its header gives {key} as {metadata.get(key)!r}, no size")
        sizes[key] = int(metadata[key])
        if sizes[key] > _LIMITS[key]:
            raise RecordingError(f"{key}={sizes[key]} is over the format's limit, {_LIMITS[key]}")
    return sizes


def _check_wanted(name: str, sizes: Mapping[str, int], wanted: Mapping[str, int]) -> None:
    for key, size in wanted.items():
        if sizes.get(key, size) != size:
            raise RecordingError(f"{name} has {key}={sizes[key]}, not {size}")


def _read_version_1(metadata: Metadata, tensors: Tensors) -> StoredRecording:
    indices = _tensor(tensors, "indices", torch.int32, SIZES)
    _sizes({"version": "1"} | dict(zip(SIZES, map(str, indices.shape), strict=True)))
    _check_checksum(metadata, _checksum({}, {"indices": indices}))
    return StoredRecording(DenseIndices(indices))


def _read_packed(metadata: Metadata, sizes: Mapping[str, int], tensors: Tensors) -> StoredRecording:
    """Versions 2 and 3. Every check that needs no memory comes before anything is inflated."""
    tokens, layers, k = (sizes[key] for key in SIZES)
    sources = _tensor(tensors, "sources", torch.int32, (layers,)).tolist()
    stored = []
    for layer, source in enumerate(sources):
        if not 0 <= source <= layer or sources[source] != source:
            raise RecordingError(f"layer {layer} repeats {source}, no stored layer before it")
        if source == layer:
            *byte_streams, verbatim = _names(layer)
            for name in byte_streams:
                _tensor(tensors, name, torch.uint8, ("bytes",))
            _tensor(tensors, verbatim, torch.int32, ("rows", k))
            stored.append(layer)
    if "token_ids" in tensors:
        _tensor(tensors, "token_ids", torch.uint8, ("bytes",))
    if unknown := set(tensors).difference(("sources", "token_ids"), *map(_names, stored)):
        raise RecordingError(f"it holds a tensor {min(unknown)!r}, which nothing refers to")
    _check_checksum(metadata, _checksum(metadata, tensors))
    model = _model(metadata)

    packed = {layer: _layer(tensors, layer, tokens) for layer in stored}
    token_ids = None
    if "token_ids" in tensors:
        ids = _inflate(tensors, "token_ids", tokens, 8).view("<i8")
        token_ids = torch.from_numpy(ids.astype(np.int64))
    contents = PackedIndices(torch.Size((tokens, layers, k)), sources, packed)
    return StoredRecording(contents, token_ids, model, sizes.get("start", 0))


def _names(layer: int) -> Iterator[str]:
    return (f"{layer}.{part}" for part in ("table", "low", "high", "verbatim"))


def _layer(tensors: Tensors, number: int, tokens: int) -> PackedLayer:
    table, *streams = _names(number)
    differences = _inflate(tensors, table, tokens, 12).view("<i4").reshape(3, tokens)
    layer = PackedLayer(differences.cumsum(1, dtype=np.int32), *(tensors[name] for name in streams))
    if fault := layer.fault():
        raise RecordingError(f"in layer {number}, {fault}")
    return layer


def _model(metadata: Metadata) -> dict[str, Any] | None:
    if (text := metadata.get("model")) is None:
        return None
    if len(text) > MAX_MODEL_BYTES:
        raise RecordingError(f"its model takes {len(text)} bytes; the limit is {MAX_MODEL_BYTES}")
    try:
        model = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise RecordingError(f"its model is no JSON: {error}") from None
    if not isinstance(model, dict):
        raise RecordingError(f"its model must be a JSON object, but is a {type(model).__name__}")
    return model


def _tensor(
    tensors: Tensors, name: str, dtype: torch.dtype, shape: tuple[int | str, ...]
) -> Tensor:
    """The tensor `name`, checked. A string in `shape` stands for any size."""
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
    """Memory grows only as the zlib stream delivers, and stops just past the promised size."""
    inflater, size = zlib.decompressobj(), tokens * token_bytes
    try:
        data = inflater.decompress(bytes_of(tensors[name]), size + 1)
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
        checksum = zlib.crc32(bytes_of(tensors[name]), checksum)
    return f"{checksum:08x}"


def _check_checksum(metadata: Metadata, checksum: str) -> None:
    if checksum != metadata.get("crc32"):
        raise RecordingError("its checksum does not match")
