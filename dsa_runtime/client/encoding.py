"""Turns a client's arguments into a binary request, and a response into indices or an error."""

import json
from typing import Any

import numpy as np
import torch
from torch import Tensor
from urllib3 import BaseHTTPResponse

from dsa_comm.numbers import as_int
from dsa_runtime.arguments import as_tensor
from dsa_runtime.errors import ArgumentError, GroupError
from dsa_runtime.protocol.messages import JSON_LENGTH_HEADER, OUTPUT
from dsa_runtime.protocol.refusal import ServiceError
from dsa_runtime.protocol.tensors import DATATYPES, from_binary, to_array, to_bytes, to_tensor


def without_none(members: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in members.items() if value is not None}


def encode_request(
    inputs: dict[str, Any], parameters: dict[str, Any], request_id: str | None
) -> list[Any]:
    """The parts of a request's body: its JSON, then each input's bytes. None means absent."""
    entries, parts = [], []
    for name, values in without_none(inputs).items():
        tensor = to_host_tensor(name, values)
        try:
            parts.append(to_bytes(to_array(tensor)))
        except (MemoryError, ValueError) as error:  # a view, such as an expanded one, is copied
            raise ArgumentError(f"{name} is too large to send: {error}") from None
        entry = {"name": name, "datatype": DATATYPES[tensor.dtype], "shape": tensor.shape}
        entries.append({**entry, "parameters": {"binary_data_size": len(parts[-1])}})
    parameters = {**without_none(parameters), "binary_data_output": True}
    document = without_none({"id": request_id, "inputs": entries, "parameters": parameters})
    return [json.dumps(document, default=_python_scalar).encode(), *parts]


def to_host_tensor(name: str, values: Any) -> Tensor:
    """A tensor, an array or nested lists as a CPU tensor of a dtype that the protocol has."""
    if not isinstance(values, Tensor | np.ndarray):
        try:
            values = np.array(values)
        except (TypeError, ValueError, RuntimeError, MemoryError) as error:
            raise ArgumentError(
                f"{name} must be a tensor, or numbers that form one: {error}"
            ) from None
    tensor = as_tensor(name, values)
    if tensor.is_meta or tensor.is_nested or tensor.layout != torch.strided:
        raise ArgumentError(f"{name} must be a dense tensor with data, not meta, nested or sparse")
    if tensor.dtype == torch.float8_e4m3fn and name in ("keys", "queries"):
        tensor = tensor.view(torch.uint8)
    if tensor.dtype not in DATATYPES:
        raise ArgumentError(f"{name} has dtype {tensor.dtype}, which the service does not take")
    return tensor.detach().cpu().resolve_neg()


def decode_response(url: str, response: BaseHTTPResponse) -> Tensor:
    """The indices in a response whose status is 200."""
    try:
        json_length = int(response.headers[JSON_LENGTH_HEADER])
        document = json.loads(response.data[:json_length])
        output, parameters = document["outputs"][0], document["parameters"]
        data = memoryview(response.data)[json_length:]
        array = from_binary(OUTPUT, output["datatype"], output["shape"], data, lambda _: None)
        ranks_agree = parameters.get("ranks_agree", True)
    except (ValueError, LookupError, TypeError, AttributeError, ServiceError) as error:
        raise ServiceError(f"{url} did not answer as dsa-runtime does", 200) from error
    if not ranks_agree:
        raise GroupError(f"the ranks of group {parameters['group']} hold different indices")
    return to_tensor(array)


def decode_error(response: BaseHTTPResponse) -> ServiceError:
    """The error in a response of any other status."""
    try:
        message = str(json.loads(response.data)["error"])
    except (ValueError, LookupError, TypeError):  # a page from a proxy, or from another server
        page = response.data[:200].decode(errors="replace")
        message = f"{response.status} {response.reason}: {page}"
    wait = response.headers.get("Retry-After", "")
    return ServiceError(message, response.status, int(wait) if wait.isdecimal() else None)


def _python_scalar(value: object) -> object:
    if (whole := as_int(value)) is not None:
        return whole
    if isinstance(value, np.generic) or (isinstance(value, Tensor) and value.numel() == 1):
        return value.item()
    raise ArgumentError(f"a parameter must be a number, string or boolean, got {value!r}")
