"""Tensors as the Open Inference Protocol writes them: a datatype, a shape, and JSON or bytes."""

import itertools
import math
import re
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from dsa_runtime.service.refusal import ServiceError, quoted, unknown

Bytes = npt.NDArray[np.uint8]

_STORAGE: dict[str, np.dtype[Any]] = {
    "FP16": np.dtype("<f2"),
    "BF16": np.dtype("<i2"),  # numpy has no such type, so it holds the bits
    "FP32": np.dtype("<f4"),
    "FP64": np.dtype("<f8"),
    **{f"INT{8 * size}": np.dtype(f"<i{size}") for size in (1, 2, 4, 8)},
    **{f"UINT{8 * size}": np.dtype(f"<u{size}") for size in (1, 2, 4, 8)},
}
DATATYPES = {
    torch.float16: "FP16",
    torch.bfloat16: "BF16",
    torch.float32: "FP32",
    torch.float64: "FP64",
    torch.int8: "INT8",
    torch.int16: "INT16",
    torch.int32: "INT32",
    torch.int64: "INT64",
    torch.uint8: "UINT8",
}
_MAX_DIMENSIONS = 4
_MAX_EXTENT = 2**31 - 1
# Protobuf and others write 64-bit integers, NaN and the infinities as strings.
_WHOLE_NUMBER = re.compile(r"[+-]?[0-9]{1,20}")
_REAL_NUMBER = re.compile(r"[+-]?([0-9]+(\.[0-9]*)?(e[+-]?[0-9]+)?|nan|inf|infinity)", re.I | re.A)


def as_number(value: Any) -> Any:
    """The number that a string spells; any other value as it is."""
    if isinstance(value, str):
        text = value.strip(" ")
        if _WHOLE_NUMBER.fullmatch(text):
            return int(text)
        if _REAL_NUMBER.fullmatch(text):
            return float(text)
    return value


def to_bytes(tensor: Tensor) -> Bytes:
    """A CPU tensor's elements in row order; a view if it is contiguous."""
    if tensor.numel() == 0:
        return np.empty(0, np.uint8)
    values = tensor.view(torch.int16) if tensor.dtype == torch.bfloat16 else tensor
    return np.ascontiguousarray(values.numpy()).reshape(-1).view(np.uint8)


def from_bytes(name: str, datatype: object, shape: object, data: Bytes) -> Tensor:
    """Read binary data, without a copy if it is aligned."""
    datatype, extents = _datatype(name, datatype), _shape(name, shape)
    needed = math.prod(extents) * _STORAGE[datatype].itemsize
    if len(data) != needed:
        raise ServiceError(
            f"{name} is {datatype} {extents}, which takes {needed} bytes, "
            f"but its binary_data_size is {len(data)}"
        )
    values = data.view(_STORAGE[datatype]).reshape(extents)
    if not (values.flags.aligned and values.flags.writeable):
        values = values.copy()
    tensor = _as_tensor(name, values)
    return tensor.view(torch.bfloat16) if datatype == "BF16" else tensor


def from_json(name: str, datatype: object, shape: object, data: object) -> Tensor:
    """Read flat or nested JSON data. A shape or datatype that is left out is the data's own."""
    flat, nesting = _flatten(name, data)
    extents = nesting if shape is None else _shape(name, shape)
    if len(flat) != math.prod(extents):
        raise ServiceError(
            f"{name} has shape {extents}, which holds {math.prod(extents)} values, "
            f"but its data has {len(flat)}"
        )
    if len(nesting) > 1 and [n for n in nesting if n != 1] != [n for n in extents if n != 1]:
        raise ServiceError(f"{name} has shape {extents}, but its data is nested as {nesting}")
    values = _numbers(name, flat).reshape(extents)
    if datatype is None:
        return torch.from_numpy(values)
    datatype = _datatype(name, datatype)
    if datatype == "BF16":
        return torch.from_numpy(values).to(torch.bfloat16)
    with np.errstate(over="ignore", invalid="ignore"):
        cast = values.astype(_STORAGE[datatype], copy=False)
    if "INT" in datatype and (changed := cast != values).any():
        raise ServiceError(f"{name} holds {values[changed][0]}, which is not a valid {datatype}")
    return _as_tensor(name, cast)


def whole_numbers(name: str, values: Tensor) -> Tensor:
    """An index input of any datatype as int32 or int64."""
    if values.dtype in (torch.int32, torch.int64):
        return values
    whole = values.long()
    if values.is_floating_point() and (changed := whole != values).any():
        raise ServiceError(f"{name} must hold whole numbers, got {float(values[changed][0])}")
    return whole


def _as_tensor(name: str, values: npt.NDArray[Any]) -> Tensor:
    if values.dtype.kind == "u" and values.itemsize > 1:  # torch can do little with these
        if values.max(initial=0) >= 2**63:
            raise ServiceError(f"{name} holds {values.max()}, which is past INT64")
        values = values.astype(np.int64)
    return torch.from_numpy(values)


def _datatype(name: str, datatype: object) -> str:
    if not isinstance(datatype, str) or datatype.upper() not in _STORAGE:
        raise unknown(f"{name} datatype", datatype, _STORAGE)
    return datatype.upper()


def _shape(name: str, shape: object) -> list[int]:
    if isinstance(shape, list):
        shape = [as_number(extent) for extent in shape[: _MAX_DIMENSIONS + 1]]
    if (
        not isinstance(shape, list)
        or len(shape) > _MAX_DIMENSIONS
        or not all(type(n) in (int, float) and 0 <= n <= _MAX_EXTENT and n % 1 == 0 for n in shape)
        or math.prod(n or 1 for n in shape) > 2**48
    ):
        raise ServiceError(
            f"{name} needs a shape of at most {_MAX_DIMENSIONS} whole numbers, none negative or "
            f"beyond any memory, got {quoted(shape)}"
        )
    return [int(n) for n in shape]


def _flatten(name: str, data: Any) -> tuple[list[Any], list[int]]:
    if not isinstance(data, list):
        return [data], []
    nesting = [len(data)]
    while data and isinstance(data[0], list):
        width = len(data[0])
        if any(not isinstance(row, list) or len(row) != width for row in data):
            raise ServiceError(
                f"the rows of {name} differ in length; pad them to one length "
                "(for scores, give each row's own in 'lengths')"
            )
        nesting.append(width)
        data = list(itertools.chain.from_iterable(data))
    return data, nesting


def _numbers(name: str, flat: list[Any]) -> npt.NDArray[Any]:
    kinds = set(map(type, flat))
    if not kinds <= {int, float}:
        flat = [as_number(value) for value in flat]
        kinds = set(map(type, flat))
        for place, value in enumerate(flat):
            if type(value) not in (int, float):
                hint = ", which could stand for NaN or either infinity" if value is None else ""
                shown = "null" if value is None else quoted(value)
                raise ServiceError(f"{name} must hold numbers, but value {place} is {shown}{hint}")
    try:
        try:
            return np.array(flat, np.int64 if kinds == {int} else np.float64)
        except OverflowError:  # JavaScript writes 1e20 as an integer
            return np.array(flat, np.float64)
    except OverflowError:
        raise ServiceError(f"{name} holds a number too large for any datatype") from None
