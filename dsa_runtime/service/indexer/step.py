"""Reads and checks one request to the `indexer` model: a step of a sequence."""

import hashlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from dsa_runtime.cache.fp8 import FP8_KEYS
from dsa_runtime.protocol.messages import InferRequest, Signature
from dsa_runtime.protocol.refusal import ServiceError, quoted
from dsa_runtime.protocol.tensors import BF16, FLOATS, Array, to_array, to_tensor
from dsa_runtime.service.abilities import Options
from dsa_runtime.settings.limits import MAX_COLUMNS

SIGNATURE = Signature(
    name="indexer",
    inputs={
        "keys": ("BF16", [-1, FP8_KEYS.head_size]),
        "queries": ("BF16", [-1, -1, FP8_KEYS.head_size]),
        "weights": ("FP32", [-1, -1]),
    },
    required=(),
    parameters=(
        *("sequence_id", "sequence_start", "sequence_end"),
        *("k", "layer", "position", "phase", "group", "verify"),
    ),
)
_MAX_LAYER = 1023
_MAX_NAME_LENGTH = 256
# Each float type's +inf as a signed integer, and -inf as an unsigned one. Only NaNs lie above them.
_INFINITIES: dict[np.dtype[Any], list[tuple[type, int]]] = {
    np.dtype(np.float32): [(np.int32, 0x7F800000), (np.uint32, 0xFF800000)],
    np.dtype(np.float16): [(np.int16, 0x7C00), (np.uint16, 0xFC00)],
    BF16: [(np.int16, 0x7F80), (np.uint16, 0xFF80)],
}
_FP8 = np.dtype(np.uint8)
_NO_KEYS = np.empty((0, FP8_KEYS.head_size), np.float32)


class SequenceStep(NamedTuple):
    """A step's parameters. `position` is None if the client leaves it to the server."""

    sequence: str
    start: bool
    end: bool
    layer: int
    position: int | None
    options: Options
    verify: bool


class Tokens(NamedTuple):
    """A step's tensors: `[T, D]`, and `[T, H, D]` and `[T, H]` unless it only appends."""

    keys: Array
    queries: Array | None
    weights: Array | None

    def part(self, first: int, count: int) -> "Tokens":
        own = slice(first, first + count)
        if self.queries is None or self.weights is None:
            return Tokens(self.keys[own], None, None)
        return Tokens(self.keys[own], self.queries[own], self.weights[own])


def read_step(request: InferRequest, options: Options) -> SequenceStep:
    name = request.parameters.get("sequence_id")
    if isinstance(name, float) and name.is_integer() and abs(name) < 2**53:
        name = int(name)
    if type(name) not in (str, int) or not 0 < len(str(name)) <= _MAX_NAME_LENGTH:
        raise ServiceError(
            f"sequence_id must be an integer or a string of 1 to {_MAX_NAME_LENGTH} characters, "
            f"got {quoted(name)}"
        )
    start, position = request.flag("sequence_start"), request.integer("position", 0, MAX_COLUMNS)
    if start and position:
        raise ServiceError(f"sequence_start begins at position 0, but position is {position}")
    end, layer = request.flag("sequence_end"), request.integer("layer", 0, _MAX_LAYER) or 0
    if "keys" not in request.inputs and (request.inputs or not (start or end)):
        raise ServiceError("model 'indexer' needs the input 'keys'")
    position = 0 if start else position
    return SequenceStep(str(name), start, end, layer, position, options, request.flag("verify"))


def read_tokens(inputs: dict[str, Array]) -> tuple[Tokens, bytes]:
    """The tokens, and what tells their keys from those of another step.

    A single token still needs `check_finite`, which costs much less for a whole batch.
    """
    tokens = _read_shapes(inputs)
    if len(tokens.keys) == 1:
        return tokens, tokens.keys.tobytes()
    check_finite(tokens)
    return tokens, hashlib.sha256(tokens.keys.data).digest()


def check_finite(tokens: Tokens) -> None:
    for name, values in zip(Tokens._fields, tokens, strict=True):
        if values is None or not values.size:
            continue
        for kind, infinity in _INFINITIES[values.dtype]:
            bits: Array = values.view(kind)
            if bits.item(bits.argmax()) >= infinity:  # max() takes longer to start
                raise _not_finite(name, to_tensor(values))


def _not_finite(name: str, values: torch.Tensor) -> ServiceError:
    first = values.isfinite().numpy().argmin()
    place = [int(i) for i in np.unravel_index(first, values.shape)]
    return ServiceError(f"{name}{place} is {float(values[tuple(place)])}; it must be finite")


def _read_shapes(inputs: dict[str, Array]) -> Tokens:
    size = FP8_KEYS.head_size
    keys = _floats("keys", inputs.get("keys", _NO_KEYS), ["tokens", size], "")
    if ("queries" in inputs) != ("weights" in inputs):
        raise ServiceError("send both 'queries' and 'weights' to select, or neither to only append")
    if "queries" not in inputs:
        return Tokens(keys, None, None)
    shape = len(keys), "heads", size
    queries = _floats("queries", inputs["queries"], shape, ", one row for each key")
    FP8_KEYS.check_heads(queries.shape[1])
    if inputs["weights"].dtype == _FP8:
        raise ServiceError("weights cannot be UINT8, which stands for FP8; send FP32")
    weights = _floats("weights", inputs["weights"], queries.shape[:2], ", one for each query head")
    return Tokens(keys, queries, weights)


def _floats(name: str, values: Array, shape: Sequence[int | str], why: str) -> Array:
    """An input in a dtype that the library takes. A name in `shape` stands for any size."""
    if values.ndim == len(shape) - 1:  # a single token
        values = values[None]
    sizes = zip(values.shape, shape, strict=False)
    if values.ndim != len(shape) or any(type(want) is int and size != want for size, want in sizes):
        wanted = ", ".join(map(str, shape))
        raise ServiceError(f"{name} must have shape [{wanted}]{why}, got {list(values.shape)}")
    if values.dtype in FLOATS:
        return values
    if values.dtype == _FP8:
        return to_array(torch.from_numpy(values).view(torch.float8_e4m3fn).bfloat16())
    return torch.from_numpy(values).float().numpy()
