"""Inference requests and responses of the Open Inference Protocol, with its binary extension."""

import json
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from dsa_runtime.protocol.document import Text, parse_document
from dsa_runtime.protocol.refusal import ServiceError, quoted, unknown
from dsa_runtime.protocol.tensors import Array, Reserve, as_number, from_binary, from_json, to_bytes

JSON_LENGTH_HEADER = "Inference-Header-Content-Length"
OUTPUT = "indices"
_MEMBERS = ("id", "inputs", "outputs", "parameters", "model_name", "model_version")
# Triton's and MLServer's clients may add these to any request, and MLServer's the last two to any
# tensor. They are not passed on to the model.
_STANDARD_PARAMETERS = ("binary_data_output", "priority", "timeout", "content_type", "headers")
# MLServer's codecs for NumPy and pandas write NaN, and nothing else, as null.
_NULL_IS_NAN = ("np", "pd")
_MAX_CHARACTERS = 1024
_VALUES_AT_ONCE = 1 << 16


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
    """A well-formed request. The model checks whether its values make sense."""

    inputs: dict[str, Array]
    parameters: dict[str, Any]
    id: str | int | None
    binary_output: bool

    @property
    def values(self) -> int:
        """The number of values to check. An empty input counts as its largest dimension."""
        return sum(values.size or max(values.shape) for values in self.inputs.values())

    def rows_of(self, name: str, dimensions: int) -> int:
        """How many rows an input has. A single row may come without its first dimension."""
        values = self.inputs.get(name)
        return 0 if values is None else len(values) if values.ndim >= dimensions else 1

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
        return _boolean(name, self.parameters.get(name))


def decode_request(
    signature: Signature, text: Text, binary: memoryview, reserve: Reserve
) -> InferRequest:
    """Read a body's JSON part and the binary data that follows it."""
    document = parse_document(text)
    for member in document:
        if member in signature.parameters or member in signature.inputs:
            home = "inputs" if member in signature.inputs else "parameters"
            raise ServiceError(f"{member!r} belongs inside {home!r}, not beside it")
        if member not in _MEMBERS:
            raise unknown("request member", member, _MEMBERS)
    identifier = document.get("id")
    if type(identifier) not in (str, int, type(None)) or len(str(identifier)) > _MAX_CHARACTERS:
        raise ServiceError(
            f"id must be a string of at most {_MAX_CHARACTERS} characters, got {quoted(identifier)}"
        )
    inputs = _read_inputs(document, signature.inputs, binary, reserve)
    for name in signature.required:
        if name not in inputs:
            raise ServiceError(f"model {signature.name!r} needs the input {name!r}")
    parameters = {}
    for name, value in _parameters(document).items():
        if name in _STANDARD_PARAMETERS or name.startswith("triton_"):  # Triton reserves these
            continue
        if name not in signature.parameters:
            raise unknown("parameter", name, signature.parameters)
        if isinstance(value, list | dict) or len(str(value)) > _MAX_CHARACTERS:
            raise ServiceError(
                f"{name} must be a number, a boolean or a short string, got {quoted(value)}"
            )
        if value is not None:
            parameters[name] = value
    return InferRequest(inputs, parameters, identifier, _wants_binary(document))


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
        data = to_bytes(values)
        return f'{text}"parameters": {{"binary_data_size": {len(data)}}}}}]}}'.encode(), data
    chunks = (  # in chunks, to bound the memory in Python ints and to let other threads run
        json.dumps(values[first : first + _VALUES_AT_ONCE].tolist())[1:-1]
        for first in range(0, len(values), _VALUES_AT_ONCE)
    )
    return f'{text}"data": [{", ".join(chunks)}]}}]}}\n'.encode(), None


def _read_inputs(
    document: dict[str, Any], known: Collection[str], binary: memoryview, reserve: Reserve
) -> dict[str, Array]:
    inputs: dict[str, Array] = {}
    default_codec = _parameters(document).get("content_type")
    for entry in _entries(document, "inputs"):
        name, datatype, shape = entry.get("name"), entry.get("datatype"), entry.get("shape")
        if not isinstance(name, str) or name not in known:
            raise unknown("input", name, known)
        if name in inputs:
            raise ServiceError(f"the input {name!r} is given twice")
        size = _parameters(entry).get("binary_data_size")
        if (size is None) == (entry.get("data") is None):
            raise ServiceError(f"{name} needs exactly one of 'data' and 'binary_data_size'")
        if size is None:
            codec = _parameters(entry).get("content_type") or default_codec
            inputs[name] = from_json(name, datatype, shape, entry["data"], codec in _NULL_IS_NAN)
            reserve(inputs[name].nbytes)
        elif type(size) is int and 0 <= size <= len(binary):
            inputs[name] = from_binary(name, datatype, shape, binary[:size], reserve)
            binary = binary[size:]
        else:
            raise ServiceError(
                f"the binary_data_size of {name} is {quoted(size)}, but {len(binary)} "
                f"bytes are left after the JSON, whose length {JSON_LENGTH_HEADER} gives"
            )
    if binary:
        raise ServiceError(f"the body ends with {len(binary)} bytes that no input claims")
    return inputs


def _wants_binary(document: dict[str, Any]) -> bool:
    name, choice = "binary_data_output", _parameters(document).get("binary_data_output")
    for entry in _entries(document, "outputs"):
        if entry.get("name") != OUTPUT:
            raise unknown("output", entry.get("name"), [OUTPUT])
        options = _parameters(entry)
        for option in options.keys() - {"binary_data", "content_type", "headers"}:
            raise unknown("output parameter", option, ["binary_data"])
        if options.get("binary_data") is not None:
            name, choice = "binary_data", options["binary_data"]
    return _boolean(name, choice)


def _entries(document: dict[str, Any], member: str) -> list[dict[str, Any]]:
    entries = document.get(member)
    if entries is None:
        return []
    if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        raise ServiceError(f"{member!r} must be a list of objects, got {quoted(entries)}")
    return entries


def _parameters(entry: dict[str, Any]) -> dict[str, Any]:
    parameters = entry.get("parameters")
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
