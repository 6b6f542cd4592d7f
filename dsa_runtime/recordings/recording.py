"""`Recording`: the token positions that every layer selected."""

import copyreg
import json
import sys
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, SupportsIndex

import numpy as np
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
from dsa_runtime.config.limits import MAX_ROWS
from dsa_runtime.errors import ArgumentError
from dsa_runtime.files import replacing
from dsa_runtime.recordings import file_format
from dsa_runtime.recordings.comparison import Difference, compare
from dsa_runtime.recordings.contents import Contents, DenseIndices, PackedIndices
from dsa_runtime.recordings.errors import RecordingError, needing_memory
from dsa_runtime.recordings.file_format import (
    MAX_MODEL_BYTES,
    SIZES,
    UNKNOWN_TOKEN,
    StoredRecording,
)
from dsa_runtime.recordings.joining import join
from dsa_runtime.tracing import between_graphs


class Recording:
    """int32 `indices` of shape `(tokens, layers, k)`: positions in a sequence, padded with -1.

    A recording that is made from a tensor keeps that tensor. One from a recorder, a file or
    `packed()` stays compressed ("packed") until `indices` is read.

    Args:
        token_ids: `[tokens]`, the sequence's ids, so that a replay on other tokens is refused;
            -1 for a token that is not known.
        model: describes the model that selected: a mapping of up to 1 MiB as JSON.
        start: the position of the first token in its sequence; 0 unless this is a later part.
    """

    contents: Contents
    __iter__ = None  # without this, Python would iterate through `__getitem__`

    def __init__(
        self,
        indices: Tensor,
        *,
        token_ids: Tensor | None = None,
        model: Mapping[str, Any] | None = None,
        start: int = 0,
    ) -> None:
        self.indices = indices
        self.token_ids: Tensor | None = None
        if token_ids is not None:
            ids = check_tensor("token_ids", token_ids, INDEX_DTYPES, [self.shape[0]], None)
            self.token_ids = ids.to("cpu", torch.int64, copy=True)
        self.model = _check_model(model)
        self.start = check_integer("start", start, 0, MAX_ROWS)

    @classmethod
    def from_contents(
        cls,
        contents: Contents,
        token_ids: Tensor | None = None,
        model: dict[str, Any] | None = None,
        start: int = 0,
    ) -> "Recording":
        """For dsa-runtime's own recorders. The arguments are neither checked nor copied."""
        recording = cls.__new__(cls)
        recording.contents, recording.start = contents, start
        recording.token_ids, recording.model = token_ids, model
        return recording

    @property
    def indices(self) -> Tensor:
        """Unpacks everything, once. From then on this tensor is the recording, edits included."""
        unpacked = self.contents.unpacked()
        if isinstance(self.contents, PackedIndices):  # unless another thread was quicker
            self.contents = unpacked
        return self.contents.tensor

    @indices.setter
    def indices(self, indices: Tensor) -> None:
        self.contents = DenseIndices(check_tensor("indices", indices, (torch.int32,), SIZES, None))

    @property
    def shape(self) -> torch.Size:
        """`(tokens, layers, k)`, without unpacking."""
        return self.contents.shape

    @property
    def stop(self) -> int:
        """The position after the last token, which is where the next part starts."""
        return self.start + self.shape[0]

    @property
    def nbytes(self) -> int:
        """The memory that the indices take now."""
        return self.contents.nbytes

    @between_graphs
    def rows(
        self,
        layer: int,
        start: int = 0,
        stop: int | None = None,
        device: torch.device | str = "cpu",
    ) -> Tensor:
        """A copy of `indices[start:stop, layer]` on `device`. Nothing else is unpacked."""
        contents, (tokens, layers, _) = self.contents, self.shape
        layer = check_integer("layer", layer, 0, layers - 1)
        start = check_integer("start", start, 0, tokens)
        stop = tokens if stop is None else check_integer("stop", stop, start, tokens)
        with needing_memory(f"unpack {stop - start} rows"):
            rows = contents.rows(layer, start, stop, check_device(device))
            return rows.clone() if isinstance(contents, DenseIndices) else rows

    def __getitem__(self, tokens: slice) -> "Recording":
        """`recording[a:b]`: those rows, with their token ids and the model. Nothing is unpacked."""
        if not isinstance(tokens, slice) or tokens.step not in (None, 1):
            raise ArgumentError(
                f"a recording is sliced by consecutive tokens, as [a:b], not by {tokens!r}; "
                "rows() returns a layer's positions"
            )
        try:
            start, stop, _ = tokens.indices(self.shape[0])
        except TypeError:
            raise ArgumentError(f"a slice's bounds must be integers, got {tokens!r}") from None
        stop, ids = max(start, stop), self._token_ids()
        with torch.inference_mode(False), needing_memory("slice the recording"):
            contents = self.contents.between(start, stop)
            ids = None if ids is None else ids[start:stop].clone()
        return self.from_contents(contents, ids, _check_model(self.model), self.start + start)

    @classmethod
    def join(cls, parts: Iterable["Recording"]) -> "Recording":
        """One packed recording from the parts of a sequence, in order. Nothing is unpacked.

        Where parts overlap, the earlier one's rows stay.

        Raises:
            RecordingError: a gap, other token ids in an overlap, or another model, k or number
                of layers.
        """
        given = list(parts) if isinstance(parts, Iterable) else []
        if not given or not all(isinstance(part, Recording) for part in given):
            found = [type(part).__name__ for part in given] if given else repr(parts)
            raise ArgumentError(f"parts must be a list of one or more Recordings, got {found}")
        with torch.inference_mode(False), needing_memory("join the recordings"):
            return cls.from_contents(*join([part._stored() for part in given]))

    def packed(self) -> "Recording":
        """A packed copy in host memory, which later edits of this recording do not reach."""
        return self.from_contents(*self._stored())

    def compare(self, other: "Recording") -> Difference | None:
        """None if the indices are equal, order included. Neither recording is left unpacked.

        One of the two may have one more token at its end, since a rollout has no row for its last.

        Raises:
            RecordingError: they have other numbers of layers, or another k.
        """
        if not isinstance(other, Recording):
            raise ArgumentError(f"other must be a Recording, got {type(other).__name__}")
        return compare(self.contents, other.contents, (self.start, other.start))

    def check_tokens(self, token_ids: Tensor, first: int = 0) -> None:
        """Raise `RecordingError` if the tokens from position `first` on were not `token_ids`.

        Tokens that the recording does not know, or does not cover, pass.
        """
        given = check_tensor("token_ids", token_ids, INDEX_DTYPES, ["tokens"], None)
        first = check_integer("first", first, 0, sys.maxsize)
        if self.token_ids is None:
            return
        given, first = given[max(self.start - first, 0) :], max(first, self.start)
        known = self.token_ids[: self.shape[0]][first - self.start :][: len(given)]
        given = given[: len(known)].cpu()
        differs = (known != given) & (known != UNKNOWN_TOKEN)
        if differs.any():
            at = int(differs.nonzero()[0])
            raise RecordingError(
                f"the recording is of other tokens: token {first + at} was {int(known[at])} and "
                f"is now {int(given[at])}; give each sequence the recording that was made of it"
            )

    def to_bytes(self) -> bytes:
        """The bytes that `save` would write. They include the token ids."""
        with needing_memory("serialise the recording"):
            return b"".join(file_format.write(self._stored()))

    @classmethod
    def from_bytes(
        cls,
        data: bytes | bytearray | memoryview,
        *,
        tokens: int | None = None,
        layers: int | None = None,
        k: int | None = None,
    ) -> "Recording":
        """As `load`, from the result of `to_bytes` or the bytes of a saved file."""
        if not isinstance(data, bytes | bytearray | memoryview):
            hint = "; decode base64 text first" if isinstance(data, str) else ""
            raise ArgumentError(f"data must be bytes, got {type(data).__name__}{hint}")
        wanted = _wanted_sizes(tokens, layers, k)
        return cls.from_contents(*file_format.read("the recording", data, wanted))

    def save(self, path: PathLike) -> None:
        """Write a file. `path` holds the old file or the whole new one, never a part."""
        path = check_path("path", path)
        with needing_memory(f"write the recording {path}"):
            chunks = file_format.write(self._stored())
        try:
            with replacing(path) as partial, partial.open("wb") as file:
                file.writelines(chunks)
        except OSError as error:
            cause = error.strerror or error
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
        path, wanted = check_path("path", path), _wanted_sizes(tokens, layers, k)
        return cls.from_contents(*file_format.read(f"the recording {path}", path, wanted))

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        """A pickle holds `to_bytes()`, and any attributes that the user has added."""
        data: Any = self.to_bytes()
        # `torch.save` uses protocol 2, which would write bytes as text, half as large again.
        if int(protocol) < 3:
            data = torch.from_numpy(np.frombuffer(data, np.uint8).copy())
        added = {
            key: each for key, each in vars(self).items() if key not in StoredRecording._fields
        }
        return copyreg.__newobj__, (type(self),), (data, added)  # type: ignore[attr-defined]

    def __setstate__(self, state: tuple[bytes | Tensor, dict[str, Any]]) -> None:
        data, added = state
        vars(self).update(added)
        if isinstance(data, Tensor):  # in torch's older file format, it is not yet filled
            self._pickled = data
        else:
            self._unpickle(data)

    if not TYPE_CHECKING:  # which would otherwise accept any attribute

        def __getattr__(self, name: str) -> Any:
            """A recording from `torch.load` reads its bytes when it is first used."""
            if name in StoredRecording._fields and (data := vars(self).get("_pickled")) is not None:
                self._unpickle(data.cpu().numpy().tobytes())
                vars(self).pop("_pickled", None)
            return object.__getattribute__(self, name)

    def _unpickle(self, data: bytes) -> None:
        for name, value in file_format.read("the pickled recording", data, {})._asdict().items():
            vars(self).setdefault(name, value)

    def _stored(self) -> StoredRecording:
        """A packed snapshot. The public attributes may have been assigned, so they are checked."""
        start = check_integer("start", self.start, 0, MAX_ROWS)
        with needing_memory("pack the recording"):
            contents = self.contents.packed()
        return StoredRecording(contents, self._token_ids(), _check_model(self.model), start)

    def _token_ids(self) -> Tensor | None:
        """One id for each row: `indices` may have been replaced by fewer or more tokens."""
        if self.token_ids is None:
            return None
        known = check_tensor("token_ids", self.token_ids, INDEX_DTYPES, ["tokens"], None)
        ids = torch.full(self.shape[:1], UNKNOWN_TOKEN, dtype=torch.int64, device="cpu")
        ids[: len(known)] = known[: len(ids)]
        return ids


# Unpickling runs only the checked reader above, so `torch.load(weights_only=True)` may do it.
torch.serialization.add_safe_globals([Recording])


def _wanted_sizes(*sizes: int | None) -> dict[str, int]:
    given = zip(SIZES, sizes, strict=True)
    return {name: check_integer(name, n, 0, sys.maxsize) for name, n in given if n is not None}


def _check_model(model: object) -> dict[str, Any] | None:
    """A copy of `model`, as it will come back from a file."""
    if model is None:
        return None
    if not isinstance(model, Mapping):
        raise ArgumentError(f"model must be a mapping, got {type(model).__name__}")
    try:
        text = json.dumps(dict(model), allow_nan=False, default=_plain)
    except (TypeError, ValueError, RecursionError) as error:
        raise ArgumentError(f"model must hold only what JSON can: {error}") from None
    if len(text) > MAX_MODEL_BYTES:
        raise ArgumentError(f"model may take {MAX_MODEL_BYTES} bytes as JSON, got {len(text)}")
    return dict(json.loads(text))


def _plain(value: object) -> object:
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    raise TypeError(f"got a {type(value).__name__}")
