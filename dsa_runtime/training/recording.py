"""`Recording`: the token positions that every layer selected, and its file format."""

import sys
import zlib
from collections.abc import Mapping
from pathlib import Path

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from dsa_runtime.arguments import INDEX_DTYPES, PathLike, check_integer, check_path, check_tensor
from dsa_runtime.errors import DSAError
from dsa_runtime.files import replacing

_FORMAT, _VERSION, _TENSOR = "dsa-runtime-indices", "1", "indices"
UNKNOWN_TOKEN = -1


class RecordingError(DSAError, ValueError):
    """A recording cannot be written or read, or does not match the run that replays it."""


class Recording:
    """int32 `indices` of shape `(tokens, layers, k)`: positions in a sequence, padded with -1.

    Args:
        token_ids: `[tokens]`, what the sequence was, so that a replay on other tokens is refused;
            -1 for a token that is not known. They are kept in memory, and not saved.
    """

    token_ids: Tensor | None = None  # also for a recording that was pickled without them

    def __init__(self, indices: Tensor, *, token_ids: Tensor | None = None) -> None:
        shape = ["tokens", "layers", "k"]
        self.indices = check_tensor("indices", indices, (torch.int32,), shape, None)
        if token_ids is not None:
            ids = check_tensor("token_ids", token_ids, INDEX_DTYPES, [len(self.indices)], None)
            self.token_ids = ids.to("cpu", torch.int64, copy=True)

    def check_tokens(self, token_ids: Tensor, first: int = 0) -> None:
        """Raise `RecordingError` if the tokens from position `first` on were not `token_ids`.

        Tokens that the recording does not know, or does not reach, pass.
        """
        given = check_tensor("token_ids", token_ids, INDEX_DTYPES, ["tokens"], None)
        first = check_integer("first", first, 0, sys.maxsize)
        if self.token_ids is None:
            return
        known = self.token_ids[: len(self.indices)][first:][: len(given)]
        given = given[: len(known)].cpu()
        differs = (known != given) & (known != UNKNOWN_TOKEN)
        if differs.any():
            at = int(differs.nonzero()[0])
            raise RecordingError(
                f"the recording is of other tokens: token {first + at} was {int(known[at])} and "
                f"is now {int(given[at])}; give each sequence the recording that was made of it"
            )

    def save(self, path: PathLike) -> None:
        """Write a safetensors file. `path` holds the old file or the whole new one, never part."""
        path = check_path("path", path)
        indices = self.indices.cpu().contiguous()
        metadata = {"format": _FORMAT, "version": _VERSION, "crc32": _checksum(indices)}
        try:
            with replacing(path) as partial:
                safetensors.torch.save_file({_TENSOR: indices}, partial, metadata)
        except (OSError, safetensors.SafetensorError) as error:
            cause = getattr(error, "strerror", None) or error
            raise RecordingError(f"cannot write the recording {path}: {cause}") from error

    @classmethod
    def load(
        cls,
        path: PathLike,
        *,
        tokens: int | None = None,
        layers: int | None = None,
        k: int | None = None,
    ) -> "Recording":
        """Read a file onto the CPU. Refuse it if it is damaged, or differs from a size given."""
        path = check_path("path", path)
        wanted = {
            name: None if size is None else check_integer(name, size, 0, sys.maxsize)
            for name, size in {"tokens": tokens, "layers": layers, "k": k}.items()
        }
        try:
            path.open("rb").close()  # safetensors misnames these failures
            with (
                torch.inference_mode(False),
                torch.device("cpu"),
                safetensors.safe_open(path, framework="pt") as file,
            ):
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
        for (name, size), found in zip(wanted.items(), indices.shape, strict=True):
            if size not in (None, found):
                raise RecordingError(f"the recording {path} has {name}={found}, not {size}")
        return cls(indices)


def _check_format(path: Path, metadata: Mapping[str, str]) -> None:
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
