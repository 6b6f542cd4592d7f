"""What the public API accepts as an integer, a flag, a path, a tensor or a device.

NumPy scalars are accepted as Python numbers, and NumPy arrays as CPU tensors. Each function
returns the converted value, or raises an `ArgumentError` that names the argument.
"""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from dsa_comm import SetupError
from dsa_comm.devices import resolve_device
from dsa_comm.numbers import as_int
from dsa_runtime.errors import ArgumentError

FLOAT_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
INDEX_DTYPES = (torch.int32, torch.int64)
_ARRAYS = (Tensor, np.ndarray)

PathLike = str | bytes | os.PathLike[str] | os.PathLike[bytes]


def check_integer(name: str, value: object, least: int, most: int) -> int:
    """Accept any type of integer from `least` to `most`, but not `True` or `8.0`."""
    number = value if type(value) is int or isinstance(value, torch.SymInt) else as_int(value)
    if number is None:
        raise ArgumentError(f"{name} must be an int, got {value!r} ({type(value).__name__})")
    if not least <= number <= most:
        raise ArgumentError(f"{name} must be from {least} to {most}, got {number}")
    return cast(int, number)


def check_flag(name: str, value: object) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise ArgumentError(f"{name} must be True or False, got {value!r}")
    return bool(value)


def check_path(name: str, value: object) -> Path:
    """A string, bytes or a path object. `~` is the home folder."""
    if not isinstance(value, str | bytes | os.PathLike):
        raise ArgumentError(f"{name} must be a path, got {value!r} ({type(value).__name__})")
    if "\0" in (text := os.fsdecode(value)):
        raise ArgumentError(f"{name} must be a path with no NUL character, got {text!r}")
    return Path(os.path.expanduser(text))


def check_device(device: torch.device | str) -> torch.device:
    """The CPU, or a GPU that exists, with its index filled in."""
    try:
        return resolve_device(device)
    except SetupError as error:
        raise ArgumentError(str(error)) from error


def as_tensor(name: str, values: Any, *, written: bool = False) -> Tensor:
    """A tensor as it is, or a NumPy array as a CPU tensor.

    An array whose memory torch cannot use is copied. If the array is to be `written`, it is
    refused instead, since the caller would not see what is written to the copy.
    """
    if isinstance(values, Tensor):
        return values
    if not isinstance(values, np.ndarray) or isinstance(values, np.ma.MaskedArray):
        traced = isinstance(values, torch.fx.Proxy)
        hint = "; torch.fx cannot trace this call, so mark it with torch.fx.wrap" if traced else ""
        raise ArgumentError(f"{name} must be a tensor, got {type(values).__name__}{hint}")
    usable_strides = all(step >= 0 and not step % (values.itemsize or 1) for step in values.strides)
    if not (values.flags.behaved and values.dtype.isnative and usable_strides):
        if written:
            raise ArgumentError(
                f"{name} is an array that torch cannot write in place: it is read-only, reversed, "
                "unaligned or of the other byte order"
            )
        values = np.array(values, values.dtype.newbyteorder("="), order="C")
    try:
        return torch.from_numpy(values)
    except TypeError:
        raise ArgumentError(f"{name} has dtype {values.dtype}, which torch lacks") from None


def count_rows(*candidates: tuple[object, int]) -> int | None:
    """The length of the first `(values, dimensions)` that is a tensor of that many dimensions."""
    for values, dimensions in candidates:
        if isinstance(values, _ARRAYS) and len(shape := values.shape) == dimensions:
            return int(shape[0])
    return None


def check_tensor(
    name: str,
    values: object,
    dtypes: Sequence[torch.dtype],
    shape: Sequence[int | str],
    device: torch.device | None,
) -> Tensor:
    """Like `as_tensor`, and check dtype, shape and device. A string in `shape` allows any size."""
    tensor = as_tensor(name, values)
    if tensor.dtype not in dtypes:
        names = " or ".join(str(dtype).removeprefix("torch.") for dtype in dtypes)
        raise ArgumentError(f"{name} must be {names}, got {tensor.dtype}")
    if tensor.dim() != len(shape) or any(
        size != wanted
        for size, wanted in zip(tensor.shape, shape, strict=True)
        if not isinstance(wanted, str)
    ):
        wanted = ", ".join(map(str, shape))
        raise ArgumentError(f"{name} must have shape [{wanted}], got {list(tensor.shape)}")
    if device is not None and tensor.device != device:
        raise ArgumentError(f"{name} is on {tensor.device}, but must be on {device}")
    return tensor
