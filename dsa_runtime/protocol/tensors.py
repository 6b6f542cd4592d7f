"""Tensors as the Open Inference Protocol writes them: a datatype, a shape, and JSON or bytes.

They are read as numpy arrays, whose small operations cost a fraction of torch's.
"""

import itertools
import math
import re
from collections.abc import Callable
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from dsa_runtime.protocol.refusal import ServiceError, quoted, unknown

Array = npt.NDArray[Any]
Reserve = Callable[[int], None]
"""Called with the size in bytes of each new array. It raises if that memory is not allowed."""

BF16 = np.dtype("<u2")
"""numpy has no bfloat16, so uint16 holds its bits. A real UINT16 input is widened to int64."""
FP8 = np.dtype("u1")
"""The protocol has no FP8, so UINT8 keys and queries hold the bits of FP8 e4m3."""
FLOATS = frozenset({np.dtype("<f4"), np.dtype("<f2"), BF16})
"""The types that the kernels read as they are."""

_STORAGE: dict[str, np.dtype[Any]] = {
    "FP16": np.dtype("<f2"),
    "BF16": BF16,
    "FP32": np.dtype("<f4"),
    "FP64": np.dtype("<f8"),
    **{f"INT{8 * size}": np.dtype(f"<i{size}") for size in (1, 2, 4, 8)},
    **{f"UINT{8 * size}": np.dtype(f"<u{size}") for size in (1, 2, 4, 8)},
}
_WIDENED = frozenset({"UINT16", "UINT32", "UINT64"})  # few torch operators take these
_MAX_DIMENSIONS = 4
_MAX_EXTENT = 2**31 - 1
_MAX_SPAN = 2**48  # strides must fit 64 bits even in an empty tensor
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


def to_tensor(values: Array) -> Tensor:
    """A tensor on the array's memory, in which `BF16` becomes bfloat16."""
    if values.dtype == BF16:
        return torch.from_numpy(values.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(values)


DATATYPES = {
    to_tensor(np.empty(0, dtype)).dtype: name
    for name, dtype in _STORAGE.items()
    if name not in _WIDENED
}
"""The protocol's name for each torch dtype that it can carry."""


def to_floats(values: Array | Tensor) -> Tensor:
    """A view of keys or queries, in which UINT8 is FP8."""
    tensor = values if isinstance(values, Tensor) else to_tensor(values)
    return tensor.view(torch.float8_e4m3fn) if tensor.dtype == torch.uint8 else tensor


def to_array(tensor: Tensor) -> Array:
    """The reverse of `to_tensor`."""
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(BF16)
    return tensor.numpy()


def to_bytes(values: Array) -> memoryview:
    """The elements in row order; a view if they are contiguous."""
    return values.ravel().view(np.uint8).data


def from_binary(
    name: str, datatype: object, shape: object, data: memoryview, reserve: Reserve
) -> Array:
    """Read little-endian bytes, without a copy if they are aligned and writeable."""
    datatype, extents = _datatype(name, datatype), _shape(name, shape)
    needed = math.prod(extents) * _STORAGE[datatype].itemsize
    if len(data) != needed:
        raise ServiceError(
            f"{name} is {datatype} {extents}, which takes {needed} bytes, "
            f"but its binary_data_size is {len(data)}"
        )
    values: Array = np.ndarray(extents, _STORAGE[datatype], data)
    if datatype in _WIDENED:
        reserve(8 * values.size)
    elif not values.flags.behaved:
        reserve(values.nbytes)
        values = values.copy()
    return _widened(name, datatype, values)


def from_json(name: str, datatype: object, shape: object, data: object, null_is_nan: bool) -> Array:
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
    if null_is_nan:
        flat = [math.nan if value is None else value for value in flat]
    values = _numbers(name, flat).reshape(extents)
    if datatype is None:
        return values
    datatype = _datatype(name, datatype)
    if datatype == "BF16":
        return to_array(torch.from_numpy(values).to(torch.bfloat16))
    with np.errstate(over="ignore", invalid="ignore"):
        cast = values.astype(_STORAGE[datatype], copy=False)
    if "INT" in datatype and (changed := cast != values).any():
        raise ServiceError(f"{name} holds {values[changed][0]}, which is not a valid {datatype}")
    return _widened(name, datatype, cast)


def _widened(name: str, datatype: str, values: Array) -> Array:
    if datatype not in _WIDENED:
        return values
    if values.max(initial=0) >= 2**63:
        raise ServiceError(f"{name} holds {values.max()}, which is past INT64")
    return values.astype(np.int64)


def _datatype(name: str, datatype: object) -> str:
    if not isinstance(datatype, str) or datatype.upper() not in _STORAGE:
        raise unknown(f"{name} datatype", datatype, _STORAGE)
    return datatype.upper()


def _shape(name: str, shape: object) -> list[int]:
    if isinstance(shape, list) and len(shape) <= _MAX_DIMENSIONS:
        extents, span = [], 1
        for extent in shape:
            extent = as_number(extent)
            if type(extent) not in (int, float) or not 0 <= extent <= _MAX_EXTENT or extent % 1:
                break
            extents.append(int(extent))
            span *= extent or 1
        if len(extents) == len(shape) and span <= _MAX_SPAN:
            return extents
    raise ServiceError(
        f"{name} needs a shape of at most {_MAX_DIMENSIONS} whole numbers, none negative or "
        f"beyond any memory, got {quoted(shape)}"
    )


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


def _numbers(name: str, flat: list[Any]) -> Array:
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
