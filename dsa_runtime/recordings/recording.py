"""`Recording`: the token positions that every layer selected."""

import json
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.torch
import torch
from torch import Tensor

from dsa_runtime.arguments import (
    INDEX_DTYPES,
    PathLike,
    check_device,
    check_integer,
    check_path,
    check_tensor,
)
from dsa_runtime.errors import ArgumentError
from dsa_runtime.files import replacing
from dsa_runtime.recordings import file_format
from dsa_runtime.recordings.comparison import Difference, compare
from dsa_runtime.recordings.contents import Contents, DenseIndices, PackedIndices
from dsa_runtime.recordings.errors import RecordingError
from dsa_runtime.recordings.file_format import SIZES, Saved
from dsa_runtime.tracing import between_graphs

__all__ = ["UNKNOWN_TOKEN", "Recording", "RecordingError"]

UNKNOWN_TOKEN = -1
_MAX_MODEL_BYTES = 2**20

# Release 0.1.0 had `Recording` in this module, which its pickles name.
sys.modules.setdefault("dsa_runtime.indexer.recording", sys.modules[__name__])


class Recording:
    """int32 `indices` of shape `(tokens, layers, k)`: positions in a sequence, padded with -1.

    One made from a tensor keeps that tensor. One from a `Recorder`, a file of version 2 or
    `packed()` stays packed until `indices` is read.

    Args:
        token_ids: `[tokens]`, what the sequence was, so that a replay on other tokens is refused;
            -1 for a token that is not known.
        model: describes the model that selected: a mapping of up to 1 MiB as JSON.
    """

    # The defaults are for a recording that was pickled without them.
    token_ids: Tensor | None = None
    model: dict[str, Any] | None = None
    _contents: Contents

    def __init__(
        self,
        indices: Tensor,
        *,
        token_ids: Tensor | None = None,
        model: Mapping[str, Any] | None = None,
    ) -> None:
        self.indices = indices
        if token_ids is not None:
            ids = check_tensor("token_ids", token_ids, INDEX_DTYPES, [self.shape[0]], None)
            self.token_ids = ids.to("cpu", torch.int64, copy=True)
        self.model = _check_model(model)

    @property
    def indices(self) -> Tensor:
        """Unpacks once. From then on this tensor is the recording, edits included."""
        unpacked = self._contents.unpacked()
        if isinstance(self._contents, PackedIndices):  # unless another thread was quicker
            self._contents = unpacked
        return self._contents.tensor

    @indices.setter
    def indices(self, indices: Tensor) -> None:
        self._contents = DenseIndices(check_tensor("indices", indices, (torch.int32,), SIZES, None))

    @property
    def shape(self) -> torch.Size:
        """`(tokens, layers, k)`, without unpacking."""
        return self._contents.shape

    @property
    def nbytes(self) -> int:
        """The memory that the indices take now."""
        return self._contents.nbytes

    @between_graphs
    def rows(
        self,
        layer: int,
        start: int = 0,
        stop: int | None = None,
        device: torch.device | str = "cpu",
    ) -> Tensor:
        """A copy of `indices[start:stop, layer]` on `device`. Nothing else is unpacked."""
        contents, (tokens, layers, _) = self._contents, self.shape
        layer = check_integer("layer", layer, 0, layers - 1)
        start = check_integer("start", start, 0, tokens)
        stop = tokens if stop is None else check_integer("stop", stop, start, tokens)
        rows = contents.rows(layer, start, stop, check_device(device))
        return rows.clone() if isinstance(contents, DenseIndices) else rows

    def packed(self) -> "Recording":
        """A packed copy in host memory, which later edits of this one do not reach."""
        return Recording._holding(self._saved())

    def compare(self, other: "Recording") -> Difference | None:
        """None if the indices are equal, order included. Neither recording is left unpacked.

        Raises:
            RecordingError: they have other numbers of layers, or another k.
        """
        if not isinstance(other, Recording):
            raise ArgumentError(f"other must be a Recording, got {type(other).__name__}")
        return compare(self._contents, other._contents)

    def check_tokens(self, token_ids: Tensor, first: int = 0) -> None:
        """Raise `RecordingError` if the tokens from position `first` on were not `token_ids`.

        Tokens that the recording does not know, or does not reach, pass.
        """
        given = check_tensor("token_ids", token_ids, INDEX_DTYPES, ["tokens"], None)
        first = check_integer("first", first, 0, sys.maxsize)
        if self.token_ids is None:
            return
        known = self.token_ids[: self.shape[0]][first:][: len(given)]
        given = given[: len(known)].cpu()
        differs = (known != given) & (known != UNKNOWN_TOKEN)
        if differs.any():
            at = int(differs.nonzero()[0])
            raise RecordingError(
                f"the recording is of other tokens: token {first + at} was {int(known[at])} and "
                f"is now {int(given[at])}; give each sequence the recording that was made of it"
            )

    def save(self, path: PathLike) -> None:
        """Write format version 2. `path` holds the old file or the whole new one, never part."""
        path = check_path("path", path)
        metadata, tensors = file_format.write(self._saved())
        try:
            with replacing(path) as partial:
                safetensors.torch.save_file(tensors, partial, metadata)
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
            for name, size in zip(SIZES, (tokens, layers, k), strict=True)
        }
        with torch.inference_mode(False), torch.device("cpu"):
            saved = file_format.read(str(path), *_read_file(path))
        for (name, size), found in zip(wanted.items(), saved.contents.shape, strict=True):
            if size not in (None, found):
                raise RecordingError(f"the recording {path} has {name}={found}, not {size}")
        return cls._holding(saved)

    def __getstate__(self) -> dict[str, Any]:
        """Plain types only, so that a pickle outlives our classes. What is packed stays so."""
        state = dict(vars(self))
        if isinstance(contents := state.pop("_contents"), DenseIndices):
            return state | {"indices": contents.tensor}
        return state | {"_file": file_format.write(Saved(contents))}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if "indices" in state:
            self.indices = vars(self).pop("indices")
        else:
            self._contents = file_format.read("in a pickle", *vars(self).pop("_file")).contents

    @classmethod
    def _holding(cls, saved: Saved) -> "Recording":
        if cls.__init__ is Recording.__init__:
            recording = cls.__new__(cls)
            recording._contents = saved.contents
        else:  # a subclass's own constructor expects the tensor
            recording = cls(saved.contents.unpacked().tensor)
        recording.token_ids, recording.model = saved.token_ids, saved.model
        return recording

    def _saved(self) -> Saved:
        """Packed. `indices` may have been replaced by fewer or more tokens than there are ids."""
        ids, tokens = None, self.shape[0]
        if self.token_ids is not None:
            known = check_tensor("token_ids", self.token_ids, INDEX_DTYPES, ["tokens"], None)
            ids = torch.full((tokens,), UNKNOWN_TOKEN, dtype=torch.int64, device="cpu")
            ids[: len(known)] = known[:tokens]
        model = _check_model(self.model)
        return Saved(self._contents.packed(), ids, model)


def _check_model(model: object) -> dict[str, Any] | None:
    """A copy, as it will come back from a file."""
    if model is None:
        return None
    if not isinstance(model, Mapping):
        raise ArgumentError(f"model must be a mapping, got {type(model).__name__}")
    try:
        text = json.dumps(dict(model), allow_nan=False, default=_plain)
    except (TypeError, ValueError, RecursionError) as error:
        raise ArgumentError(f"model must hold only what JSON can: {error}") from None
    if len(text) > _MAX_MODEL_BYTES:
        raise ArgumentError(f"model may take {_MAX_MODEL_BYTES} bytes as JSON, got {len(text)}")
    return dict(json.loads(text))


def _plain(value: object) -> object:
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    raise TypeError(f"got a {type(value).__name__}")


def _read_file(path: Path) -> tuple[dict[str, str], dict[str, Tensor]]:
    """safetensors refuses a header whose tensors are not exactly the rest of the file."""
    try:
        path.open("rb").close()  # safetensors misnames these failures
        with safetensors.safe_open(path, framework="pt") as file:
            metadata, names = file.metadata() or {}, file.keys()
            file_format.check_version(str(path), metadata)
            # Copies, not views of a file that may change.
            return metadata, {name: file.get_tensor(name).clone() for name in names}
    except OSError as error:
        raise RecordingError(f"cannot read the recording {path}: {error}") from error
    except safetensors.SafetensorError as error:
        raise RecordingError(
            f"the recording {path} is cut off, or is no safetensors file of indices: {error}"
        ) from error
