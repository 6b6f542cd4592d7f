"""`Recording`: the token positions that every layer selected, and its file format."""

import os
import zlib
from collections.abc import Mapping
from pathlib import Path

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from dsa_runtime.arguments import check_tensor
from dsa_runtime.errors import DSAError
from dsa_runtime.files import replacing

_FORMAT, _VERSION, _TENSOR = "dsa-runtime-indices", "1", "indices"


class RecordingError(DSAError, ValueError):
    """A recording cannot be written or read, or does not match the run that replays it."""


class Recording:
    """int32 `indices` of shape `(tokens, layers, k)`: positions in a sequence, padded with -1."""

    def __init__(self, indices: Tensor) -> None:
        shape = ["tokens", "layers", "k"]
        self.indices = check_tensor("indices", indices, (torch.int32,), shape, None)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a safetensors file. `path` holds the old file or the whole new one, never part."""
        indices = self.indices.cpu().contiguous()
        metadata = {"format": _FORMAT, "version": _VERSION, "crc32": _checksum(indices)}
        try:
            with replacing(Path(path).expanduser()) as partial:
                safetensors.torch.save_file({_TENSOR: indices}, partial, metadata)
        except (OSError, safetensors.SafetensorError) as error:
            cause = getattr(error, "strerror", None) or error
            raise RecordingError(f"cannot write the recording {path}: {cause}") from error

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        *,
        tokens: int | None = None,
        layers: int | None = None,
        k: int | None = None,
    ) -> "Recording":
        """Read a file onto the CPU. Refuse it if it is damaged, or differs from a size given."""
        source = Path(path).expanduser()
        try:
            source.open("rb").close()  # safetensors misnames these failures
            with safetensors.safe_open(source, framework="pt") as file:
                metadata = file.metadata() or {}
                _check_format(path, metadata)
                indices = file.get_tensor(_TENSOR).clone()  # not a view of a file that may change
        except OSError as error:
            raise RecordingError(f"cannot read the recording {path}: {error}") from error
        except safetensors.SafetensorError as error:
            raise RecordingError(
                f"the recording {path} is cut off, or is no safetensors file of indices: {error}"
            ) from error
        if indices.dtype != torch.int32 or indices.dim() != 3:
            raise RecordingError(
                f"the recording {path} must hold int32 (tokens, layers, k), "
                f"but holds {indices.dtype} {tuple(indices.shape)}"
            )
        if _checksum(indices) != metadata.get("crc32"):
            raise RecordingError(f"the recording {path} is damaged: its checksum does not match")
        wanted = {"tokens": tokens, "layers": layers, "k": k}
        for (name, size), found in zip(wanted.items(), indices.shape, strict=True):
            if size not in (None, found):
                raise RecordingError(f"the recording {path} has {name}={found}, not {size}")
        return cls(indices)


def _check_format(path: object, metadata: Mapping[str, str]) -> None:
    if metadata.get("format") != _FORMAT:
        raise RecordingError(
            f"{path} is not a recording: its format is {metadata.get('format')!r}, not {_FORMAT!r}"
        )
    if metadata.get("version") != _VERSION:
        raise RecordingError(
            f"the recording {path} has format version {metadata.get('version')}, "
            f"and this release of dsa-runtime reads version {_VERSION}"
        )


def _checksum(indices: Tensor) -> str:
    return f"{zlib.crc32(indices.numpy().reshape(-1).data):08x}"
