"""The checks that the indexer's tensor arguments share."""

from collections.abc import Sequence

import torch
from torch import Tensor

from dsa_runtime.errors import ArgumentError

FLOAT_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


def check_tensor(
    name: str,
    values: object,
    dtypes: Sequence[torch.dtype],
    shape: Sequence[int | str],
    device: torch.device | None,
) -> Tensor:
    """Return `values` if it is such a tensor. A name in `shape` stands for any size."""
    if not isinstance(values, Tensor):
        raise ArgumentError(f"{name} must be a tensor, got {type(values).__name__}")
    if values.dtype not in dtypes:
        names = " or ".join(str(dtype).removeprefix("torch.") for dtype in dtypes)
        raise ArgumentError(f"{name} must be {names}, got {values.dtype}")
    if values.dim() != len(shape) or any(
        size != wanted
        for size, wanted in zip(values.shape, shape, strict=True)
        if not isinstance(wanted, str)
    ):
        wanted = ", ".join(map(str, shape))
        raise ArgumentError(f"{name} must have shape [{wanted}], got {list(values.shape)}")
    if device is not None and values.device != device:
        raise ArgumentError(f"{name} is on {values.device}, but must be on {device}")
    return values


def resolve_device(device: torch.device | str) -> torch.device:
    """`device` with its index filled in, if it is a CPU or a GPU that is there."""
    try:
        device = torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise ArgumentError(f"device must be cpu, cuda or cuda:N, got {device!r}") from error
    if device.type == "cpu":
        return torch.device("cpu")
    if device.type != "cuda":
        raise ArgumentError(f"device must be cpu, cuda or cuda:N, got {device}")
    if (device.index or 0) >= (found := torch.cuda.device_count()):
        raise ArgumentError(f"device is {device}, but torch finds {found} CUDA devices")
    return device if device.index is not None else torch.device("cuda", torch.cuda.current_device())
