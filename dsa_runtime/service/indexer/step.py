"""Reads and checks one request to the `indexer` model: a step of a sequence."""

import hashlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from dsa_runtime.cache.fp8 import FP8_KEYS
from dsa_runtime.cache.grouping import MAX_TOKENS_PER_KEY, Expansion, Grouping
from dsa_runtime.config.limits import MAX_COLUMNS
from dsa_runtime.protocol.messages import InferRequest, Signature
from dsa_runtime.protocol.refusal import ServiceError, quoted
from dsa_runtime.protocol.tensors import BF16, FLOATS, FP8, Array, to_array, to_floats
from dsa_runtime.service.backend_support import SelectOptions

SIGNATURE = Signature(
    name="indexer",
    inputs={
        "keys": ("BF16", [-1, FP8_KEYS.head_size]),
        "queries": ("BF16", [-1, -1, FP8_KEYS.head_size]),
        "weights": ("FP32", [-1, -1]),
    },
    required=(),
    parameters=(
        *("sequence_id", "sequence_start", "sequence_end", "sequence_owner", "truncate"),
        *("k", "keep_first", "keep_last", "layer", "position", "phase", "group", "verify"),
        *("tokens_per_key", "expansion", "sees_own_group", "tokens"),
    ),
)
UNPOOLED = Grouping()
_EXPANSIONS = tuple(each.value for each in Expansion)
_MAX_LAYER = 1023
_MAX_NAME_LENGTH = 256
# For each float type, the bits of +inf as a signed integer and of -inf as an unsigned one (NaN's
# for FP8, which has no infinity). A value is finite if it is below both, read in the same ways.
_INFINITIES: dict[np.dtype[Any], list[tuple[type, int]]] = {
    np.dtype(np.float32): [(np.int32, 0x7F800000), (np.uint32, 0xFF800000)],
    np.dtype(np.float16): [(np.int16, 0x7C00), (np.uint16, 0xFC00)],
    BF16: [(np.int16, 0x7F80), (np.uint16, 0xFF80)],
    FP8: [(np.int8, 0x7F), (np.uint8, 0xFF)],
}
# What each input stands for when it is `[]`, which is how JSON writes any shape of no rows.
_EMPTY: dict[str, Array] = {
    "keys": np.empty((0, FP8_KEYS.head_size), BF16),
    "queries": np.empty((0, 64, FP8_KEYS.head_size), np.float32),
    "weights": np.empty((0, 64), np.float32),
}


class SequenceStep(NamedTuple):
    """A step's parameters. A field is None if the request leaves that parameter out."""

    sequence: str
    owner: str | None
    request_id: str | int | None
    start: bool
    end: bool
    truncate: int | None
    named_layer: int | None
    position: int | None
    options: SelectOptions
    verify: bool
    grouping: Grouping
    tokens: int | None

    @property
    def layer(self) -> int:
        return self.named_layer or 0


class Tokens(NamedTuple):
    """A step's keys `[T, D]`, and its queries `[T, H, D]` and weights `[T, H]` if it selects.

    With pooling, `keys` has one row for each pooled key that the step completes, so fewer than T.
    """

    keys: Array
    queries: Array | None
    weights: Array | None

    def length(self, step: SequenceStep) -> int:
        if self.queries is not None:
            return len(self.queries)
        return len(self.keys) * step.grouping.tokens_per_key if step.tokens is None else step.tokens

    def with_key_per_token(self, position: int, size: int) -> "Tokens":
        """Spread pooled keys over T rows: each in the row of its last token, zeros elsewhere."""
        if self.queries is None or size == 1:
            return self
        keys = np.zeros((len(self.queries), self.keys.shape[1]), self.keys.dtype)
        keys[size - 1 - position % size :: size] = self.keys
        return self._replace(keys=keys)

    def are_in(self, *dtypes: np.dtype[Any]) -> bool:
        """Whether the keys and queries each have one of `dtypes`."""
        return all(each is None or each.dtype in dtypes for each in (self.keys, self.queries))

    def part(self, first: int, count: int) -> "Tokens":
        own = slice(first, first + count)
        if self.queries is None or self.weights is None:
            return Tokens(self.keys[own], None, None)
        return Tokens(self.keys[own], self.queries[own], self.weights[own])


def read_name(request: InferRequest, parameter: str) -> str:
    name = request.parameters.get(parameter)
    if isinstance(name, float) and name.is_integer() and abs(name) < 2**53:
        name = int(name)
    if type(name) not in (str, int) or not 0 < len(str(name)) <= _MAX_NAME_LENGTH:
        raise ServiceError(
            f"{parameter} must be an integer or a string of 1 to {_MAX_NAME_LENGTH} characters, "
            f"got {quoted(name)}"
        )
    return str(name)


def read_step(request: InferRequest, options: SelectOptions) -> SequenceStep:
    start, end = request.flag("sequence_start"), request.flag("sequence_end")
    position = request.integer("position", 0, MAX_COLUMNS)
    if start and position:
        raise ServiceError(f"sequence_start begins at position 0, but position is {position}")
    grouping, tokens = _read_grouping(request), request.integer("tokens", 0, MAX_COLUMNS)
    has_tokens = bool(request.inputs) or tokens is not None
    if (truncate := request.integer("truncate", 0, MAX_COLUMNS)) is not None:
        if has_tokens or start or end or position is not None:
            raise ServiceError(
                "truncate is a step of its own: it takes no inputs, tokens, position, "
                "sequence_start or sequence_end"
            )
    elif "keys" not in request.inputs and not (
        grouping.tokens_per_key > 1 if has_tokens else start or end
    ):
        raise ServiceError("model 'indexer' needs the input 'keys'")
    owned = "sequence_owner" in request.parameters
    return SequenceStep(
        sequence=read_name(request, "sequence_id"),
        owner=read_name(request, "sequence_owner") if owned else None,
        request_id=None if request.id == "" else request.id,
        start=start,
        end=end,
        truncate=truncate,
        named_layer=request.integer("layer", 0, _MAX_LAYER),
        position=position,
        options=options,
        verify=request.flag("verify"),
        grouping=grouping,
        tokens=tokens,
    )


def _read_grouping(request: InferRequest) -> Grouping:
    size = request.integer("tokens_per_key", 1, MAX_TOKENS_PER_KEY)
    expansion = request.choice("expansion", _EXPANSIONS)
    sees_own_group = "sees_own_group" not in request.parameters or request.flag("sees_own_group")
    if size is None and expansion is None and sees_own_group:
        return UNPOOLED
    return Grouping(size or 1, expansion or Expansion.NONE, sees_own_group)


def read_tokens(step: SequenceStep, inputs: dict[str, Array]) -> tuple[Tokens, bytes, bytes]:
    """The step's tensors, a digest of its keys, and its fingerprint, which identifies a retry.

    For a single token, `check_finite` is left until later, when it runs once for a batch.
    """
    keys, queries, weights = tokens = _read_shapes(inputs, step.grouping.tokens_per_key > 1)
    length = tokens.length(step)
    if step.tokens not in (None, length):
        raise ServiceError(f"tokens is {step.tokens}, but queries has {length} rows")
    if length != 1:
        check_finite(tokens)
    keys_digest = _digest(b"%d " % length, keys)
    if step.request_id is None and not (step.start or step.end):  # such a step is not remembered
        return tokens, keys_digest, b""
    return tokens, keys_digest, _digest(keys_digest + ascii(step).encode(), weights, queries)


def _digest(start: bytes, *arrays: Array | None) -> bytes:
    digest = hashlib.sha256(start)
    for values in arrays:
        if values is not None:
            digest.update(values.dtype.char.encode())
            digest.update(values.data)
    return digest.digest()


def check_finite(tokens: Tokens) -> None:
    for name, values in zip(Tokens._fields, tokens, strict=True):
        if values is None or not values.size:
            continue
        for kind, infinity in _INFINITIES[values.dtype]:
            bits: Array = values.view(kind)
            if bits.item(bits.argmax()) >= infinity:  # max() takes longer to start
                raise _not_finite(name, to_floats(values).float())


def _not_finite(name: str, values: torch.Tensor) -> ServiceError:
    first = values.isfinite().numpy().argmin()
    place = [int(i) for i in np.unravel_index(first, values.shape)]
    return ServiceError(f"{name}{place} is {float(values[tuple(place)])}; it must be finite")


def _read_shapes(inputs: dict[str, Array], pooled: bool) -> Tokens:
    size = FP8_KEYS.head_size
    inputs = {name: _EMPTY[name] if each.shape == (0,) else each for name, each in inputs.items()}
    keys = inputs.get("keys", _EMPTY["keys"])
    keys = _floats("keys", keys, ["groups" if pooled else "tokens", size], "")
    if keys.dtype == FP8:  # FP8 keys come without scales, so they are quantised again
        keys = to_array(to_floats(keys).bfloat16())
    if ("queries" in inputs) != ("weights" in inputs):
        raise ServiceError("send both 'queries' and 'weights' to select, or neither to only append")
    if "queries" not in inputs:
        return Tokens(keys, None, None)
    rows, why = ("tokens", "") if pooled else (len(keys), ", one row for each key")
    queries = _floats("queries", inputs["queries"], (rows, "heads", size), why)
    FP8_KEYS.check_heads(queries.shape[1])
    if inputs["weights"].dtype == FP8:
        raise ServiceError("weights cannot be UINT8, which stands for FP8; send FP32")
    weights = _floats("weights", inputs["weights"], queries.shape[:2], ", one for each query head")
    return Tokens(keys, queries, weights)


def _floats(name: str, values: Array, shape: Sequence[object], why: str) -> Array:
    """An input in a dtype that the library takes. A name in `shape` stands for any size."""
    if values.ndim == len(shape) - 1:  # a single token
        values = values[None]
    sizes = zip(values.shape, shape, strict=False)
    if values.ndim != len(shape) or any(type(want) is int and size != want for size, want in sizes):
        wanted = ", ".join(map(str, shape))
        raise ServiceError(f"{name} must have shape [{wanted}]{why}, got {list(values.shape)}")
    if values.dtype in FLOATS or values.dtype == FP8:
        return values
    return torch.from_numpy(values).float().numpy()
