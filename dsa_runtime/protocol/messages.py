"""Inference requests and responses of the Open Inference Protocol, with its binary extension."""

import functools
import json
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from dsa_runtime.protocol.document import parse_document, parse_flat
from dsa_runtime.protocol.refusal import ServiceError, quoted, unknown
from dsa_runtime.protocol.tensors import Array, Binary, Span, as_number, from_json

JSON_LENGTH_HEADER = "Inference-Header-Content-Length"
OUTPUT = "indices"
_MEMBERS = ("id", "inputs", "outputs", "parameters", "model_name", "model_version")
# Standard clients may add these to any request. Only the first has an effect.
_STANDARD_PARAMETERS = ("binary_data_output", "priority", "timeout", "content_type")
_MAX_ID_LENGTH = 1024
_VALUES_AT_ONCE = 1 << 16
_PARAMETERS = b'"parameters"'
_SHORT_TEXT = 2048


@dataclass(frozen=True, eq=False)
class Signature:
    """What a model takes. `inputs` gives each one's usual datatype and shape."""

    name: str
    inputs: dict[str, tuple[str, list[int]]]
    required: tuple[str, ...]
    parameters: tuple[str, ...]

    def metadata(self) -> dict[str, Any]:
        inputs = [
            {"name": name, "datatype": datatype, "shape": shape}
            for name, (datatype, shape) in self.inputs.items()
        ]
        return {
            "name": self.name,
            "versions": ["1"],
            "platform": "dsa-runtime",
            "inputs": inputs,
            "outputs": [{"name": OUTPUT, "datatype": "INT32", "shape": [-1, -1]}],
        }


@dataclass(slots=True)
class InferRequest:
    """A request that is well formed. Whether its values make sense is the model's to say."""

    inputs: dict[str, Array]
    parameters: dict[str, Any]
    id: str | int | None = None
    binary_output: bool = False

    def integer(self, name: str, least: int, most: int) -> int | None:
        """A parameter given as 8, 8.0 or "8", or None if it is absent."""
        value = self.parameters.get(name)
        if value is None or (type(value) is int and least <= value <= most):
            return value
        value = as_number(value)
        if isinstance(value, float) and value.is_integer():
            value = int(value)
        if type(value) is not int or not least <= value <= most:
            raise ServiceError(
                f"{name} must be a whole number from {least} to {most}, got {quoted(value)}"
            )
        return value

    def choice(self, name: str, choices: tuple[str, ...]) -> str | None:
        """A parameter that is one of `choices` in any letter case, or None if it is absent."""
        value = self.parameters.get(name)
        if value is None:
            return None
        if not isinstance(value, str) or value.strip().lower() not in choices:
            listed = " or ".join(map(repr, choices))
            raise ServiceError(f"{name} must be {listed}, got {quoted(value)}")
        return value.strip().lower()

    def flag(self, name: str) -> bool:
        return name in self.parameters and _boolean(name, self.parameters[name])


class _Form(NamedTuple):
    """All that a request's JSON says, besides its parameters."""

    spans: tuple[Span, ...]
    arrays: dict[str, Array]
    """The inputs that came as JSON."""
    id: str | int | None
    binary_output: bool | None
    """None leaves it to the parameters."""


def decode_request(signature: Signature, text: bytes, binary: Binary) -> InferRequest:
    """Read a body's JSON part and the binary data that follows it."""
    size = len(binary)
    known = _read_repeated(signature, text, size) if size and len(text) <= _SHORT_TEXT else None
    if known is None:
        document = parse_document(text)
        known = _read_form(signature, document, size), _parameters(document)
    (spans, arrays, identifier, binary_output), parameters = known
    for name in parameters:
        if name not in signature.parameters and name not in _STANDARD_PARAMETERS:
            raise unknown("parameter", name, signature.parameters)
    inputs = arrays.copy()
    for span in spans:
        inputs[span.name] = span.read(binary)
    if binary_output is None:
        binary_output = _boolean("binary_data_output", parameters.get("binary_data_output"))
    return InferRequest(inputs, parameters, identifier, binary_output)


def encode_response(
    model: str, request: InferRequest, indices: Array, parameters: dict[str, int]
) -> tuple[bytes, memoryview | None]:
    """The JSON part of an answer, and its binary data if the request asked for that."""
    members = ", ".join([f'"{name}": {value}' for name, value in parameters.items()]).lower()
    identifier = "" if request.id is None else f'"id": {json.dumps(request.id)}, '
    rows, k = indices.shape
    text = (
        f'{{"model_name": "{model}", "model_version": "1", "parameters": {{{members}}}, '
        f'{identifier}"outputs": [{{"name": "{OUTPUT}", "datatype": "INT32", '
        f'"shape": [{rows}, {k}], '
    )
    values = indices.ravel()
    if request.binary_output:
        data = values.view(np.uint8).data
        return f'{text}"parameters": {{"binary_data_size": {len(data)}}}}}]}}'.encode(), data
    pieces = (  # in pieces, to bound the memory in Python ints and to let other threads run
        json.dumps(values[first : first + _VALUES_AT_ONCE].tolist())[1:-1]
        for first in range(0, len(values), _VALUES_AT_ONCE)
    )
    return f'{text}"data": [{", ".join(pieces)}]}}]}}\n'.encode(), None


def _read_repeated(
    signature: Signature, text: bytes, size: int
) -> tuple[_Form, dict[str, Any]] | None:
    """Read a request that ends with its parameters, as most do. None for any other, or a bad one.

    From step to step a client changes little else, so what comes before them is read only once.
    If both halves are JSON objects once completed, the cut lies between two members of the whole.
    """
    cut = text.rfind(_PARAMETERS)
    if cut < 0 or (form := _read_opening(signature, text[:cut], size)) is None:
        return None
    ending = parse_flat(b"{" + text[cut:])
    return None if ending is None or len(ending) > 1 else (form, _parameters(ending))


@functools.lru_cache(maxsize=1024)
def _read_opening(signature: Signature, opening: bytes, size: int) -> _Form | None:
    try:
        return _read_form(signature, parse_document(opening + _PARAMETERS + b":null}"), size)
    except ServiceError:
        return None


def _read_form(signature: Signature, document: dict[str, Any], size: int) -> _Form:
    for member in document:
        if member in signature.parameters or member in signature.inputs:
            home = "inputs" if member in signature.inputs else "parameters"
            raise ServiceError(f"{member!r} belongs inside {home!r}, not beside it")
        if member not in _MEMBERS:
            raise unknown("request member", member, _MEMBERS)
    identifier = document.get("id")
    if type(identifier) not in (str, int, type(None)) or len(str(identifier)) > _MAX_ID_LENGTH:
        raise ServiceError(
            f"id must be a string of at most {_MAX_ID_LENGTH} characters, got {quoted(identifier)}"
        )
    spans, arrays = _read_inputs(_entries(document, "inputs"), signature.inputs, size)
    for name in signature.required:
        if name not in spans and name not in arrays:
            raise ServiceError(f"model {signature.name!r} needs the input {name!r}")
    return _Form(tuple(spans.values()), arrays, identifier, _wants_binary(document))


def _read_inputs(
    entries: list[dict[str, Any]], known: Collection[str], binary_size: int
) -> tuple[dict[str, Span], dict[str, Array]]:
    spans: dict[str, Span] = {}
    arrays: dict[str, Array] = {}
    used = 0
    for entry in entries:
        name, datatype, shape = entry.get("name"), entry.get("datatype"), entry.get("shape")
        if not isinstance(name, str) or name not in known:
            raise unknown("input", name, known)
        if name in spans or name in arrays:
            raise ServiceError(f"the input {name!r} is given twice")
        size = _parameters(entry).get("binary_data_size")
        if (size is None) == (entry.get("data") is None):
            raise ServiceError(f"{name} needs exactly one of 'data' and 'binary_data_size'")
        if size is None:
            arrays[name] = from_json(name, datatype, shape, entry["data"])
            continue
        if type(size) is not int or not 0 <= size <= binary_size - used:
            raise ServiceError(
                f"the binary_data_size of {name} is {quoted(size)}, but {binary_size - used} "
                f"bytes are left after the JSON, whose length {JSON_LENGTH_HEADER} gives"
            )
        spans[name] = Span.checked(name, datatype, shape, used, size)
        used += size
    if used < binary_size:
        raise ServiceError(f"the body ends with {binary_size - used} bytes that no input claims")
    return spans, arrays


def _wants_binary(document: dict[str, Any]) -> bool | None:
    choice = None
    for entry in _entries(document, "outputs"):
        if entry.get("name") != OUTPUT:
            raise unknown("output", entry.get("name"), [OUTPUT])
        options = _parameters(entry)
        for name in options.keys() - {"binary_data", "content_type"}:
            raise unknown("output parameter", name, ["binary_data"])
        choice = options.get("binary_data", choice)
    return None if choice is None else _boolean("binary_data", choice)


def _entries(document: dict[str, Any], member: str) -> list[dict[str, Any]]:
    entries = document.get(member)
    if entries is None:
        return []
    if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        raise ServiceError(f"{member!r} must be a list of objects, got {quoted(entries)}")
    return entries


def _parameters(owner: dict[str, Any]) -> dict[str, Any]:
    parameters = owner.get("parameters")
    if parameters is None:
        return {}
    if not isinstance(parameters, dict):
        raise ServiceError(f"'parameters' must be an object, got {quoted(parameters)}")
    return parameters


def _boolean(name: str, value: object) -> bool:
    if value is None or isinstance(value, bool):
        return bool(value)
    spelling = str(value).strip().lower() if isinstance(value, str | int) else None
    if spelling not in ("true", "false", "1", "0"):
        raise ServiceError(f"{name} must be true or false, got {quoted(value)}")
    return spelling in ("true", "1")
