"""The safetensors container: a header's length, the header as JSON, and the tensors' bytes.

The safetensors library is not used, for three reasons. It writes metadata in a random order, while
equal recordings should have equal bytes. It does not return the metadata of bytes in memory. And
when memory runs out, its Rust code panics where we need an error.
"""

import io
import json
import math
import operator
from collections.abc import Mapping
from typing import Any, BinaryIO

import numpy as np
import torch
from torch import Tensor

from dsa_runtime.recordings.errors import RecordingError

_MAX_HEADER_BYTES = 100_000_000  # the safetensors format's own limit
_DTYPES: dict[str, np.dtype[Any]] = {"I32": np.dtype("<i4"), "U8": np.dtype("u1")}
_DTYPE_NAMES = {torch.int32: "I32", torch.uint8: "U8"}
_MALFORMED = (ValueError, TypeError, KeyError, AttributeError, RecursionError)

Metadata = Mapping[str, str]
Tensors = Mapping[str, Tensor]


def write(metadata: Metadata, tensors: Tensors) -> list[bytes | memoryview]:
    """The file in consecutive chunks. int32 tensors come first, so that they are aligned."""
    names = sorted(tensors, key=lambda name: (-tensors[name].element_size(), name))
    header: dict[str, object] = {"__metadata__": metadata}
    end = 0
    for name in names:
        tensor = tensors[name]
        offsets = end, (end := end + tensor.nbytes)
        dtype = _DTYPE_NAMES[tensor.dtype]
        header[name] = {"dtype": dtype, "shape": tensor.shape, "data_offsets": offsets}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return [len(text).to_bytes(8, "little"), text, *(bytes_of(tensors[name]) for name in names)]


def read_header(name: str, stream: BinaryIO) -> tuple[Metadata, dict[str, Any]]:
    """The metadata, and the tensors' entries for `read_tensors`. `name` is for error messages."""
    try:
        if (size := int.from_bytes(start := stream.read(8), "little")) > _MAX_HEADER_BYTES:
            raise ValueError(f"it starts with {start!r}, which is not the size of a header")
        if len(text := stream.read(size)) < size:
            raise ValueError(f"it has {len(text)} of its header's {size} bytes")
        entries = json.loads(text.decode())
        metadata = entries.pop("__metadata__", None) or {}
        # Encoding refuses a lone surrogate, which JSON can hold and the checksum cannot.
        return {k.encode().decode(): v.encode().decode() for k, v in metadata.items()}, entries
    except _MALFORMED as error:
        raise RecordingError(f"{name} is cut off, or is no safetensors file: {error}") from None


def read_tensors(name: str, stream: BinaryIO, entries: Mapping[str, Any]) -> Tensors:
    """The tensors must be exactly the rest of the stream, which bounds the memory they take."""
    start, tensors = stream.tell(), {}
    size, end = stream.seek(0, io.SEEK_END) - start, 0
    stream.seek(start)
    try:
        for key, entry in sorted(entries.items(), key=lambda item: item[1]["data_offsets"]):
            if (dtype := _DTYPES.get(entry["dtype"])) is None:
                raise ValueError(f"{key!r} must hold int32 or uint8, but holds {entry['dtype']}")
            shape = [operator.index(each) for each in entry["shape"]]
            offsets = [end, end := end + math.prod(shape) * dtype.itemsize]
            if entry["data_offsets"] != offsets or end > size:
                raise ValueError(f"{key!r} does not lie where its header says")
            tensors[key] = torch.from_numpy(np.empty(shape, dtype))
            stream.readinto(bytes_of(tensors[key]))  # type: ignore[attr-defined]
        if end != size:
            raise ValueError(f"{size - end} bytes follow its tensors")
    except _MALFORMED as error:
        raise RecordingError(f"{name} is cut off, or holds no indices: {error}") from None
    return tensors


def bytes_of(tensor: Tensor) -> memoryview:
    """A view of a contiguous CPU tensor."""
    return tensor.numpy().reshape(-1).view(np.uint8).data
