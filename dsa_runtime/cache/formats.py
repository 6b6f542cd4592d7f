"""Looks up a key format by name, and views an engine's tensor as pages of that format."""

import torch
from torch import Tensor

from dsa_runtime.arguments import as_tensor, check_device, check_integer
from dsa_runtime.cache.arithmetic import Arithmetic
from dsa_runtime.cache.bf16 import BF16_KEYS
from dsa_runtime.cache.fp8 import FP8_KEYS, FP8_KEYS_WITH_BYTE_SCALES
from dsa_runtime.cache.key_format import PAGE_TOKENS, KeyFormat
from dsa_runtime.cache.mxfp4 import MXFP4_KEYS
from dsa_runtime.errors import ArgumentError

MAX_PAGES = 2**31 // PAGE_TOKENS  # a slot is an int32
_FORMATS: list[KeyFormat] = [FP8_KEYS, MXFP4_KEYS, *BF16_KEYS]
_TENSOR_DTYPES = {"fp8": torch.float8_e4m3fn, "mxfp4": torch.int8, "bf16": torch.bfloat16}
"""The dtype that an engine's tensor may have, besides uint8."""


def head_sizes(key_format: str) -> list[int]:
    return [each.head_size for each in _FORMATS if each.name == key_format]


def choose_format(how: Arithmetic, head_size: int) -> KeyFormat:
    head_size = check_integer("head_size", head_size, 1, 2**31)
    for each in _formats_for(how):
        if each.head_size == head_size:
            return each
    sizes = " or ".join(map(str, head_sizes(how.key_format)))
    raise ArgumentError(
        f"with key_format={how.key_format!r}, head_size must be {sizes}, got {head_size}"
    )


def as_pages(given: Tensor, how: Arithmetic, head_size: int | None) -> tuple[Tensor, KeyFormat]:
    """View `given` as uint8 `[pages, page_bytes]`. Its shape says what the head size is."""
    formats = _formats_for(how) if head_size is None else [choose_format(how, head_size)]
    name = how.key_format
    tensor = as_tensor("the cache", given, written=True)
    if tensor.dtype not in (torch.uint8, own := _TENSOR_DTYPES[name]):
        raise ArgumentError(
            f"with key_format={name!r}, the cache must be uint8 or "
            f"{str(own).removeprefix('torch.')}, got {tensor.dtype}"
        )
    check_device(tensor.device)
    shape, width = tensor.shape, tensor.element_size()
    page = tuple(extent for extent in shape[1:] if extent != 1)
    by_shape = {
        extents: each
        for each in formats
        for extents in ((each.page_bytes // width,), (PAGE_TOKENS, each.token_bytes // width))
    }
    if page not in by_shape or not 0 < shape[0] <= MAX_PAGES:
        shapes = " or ".join(f"[pages, {', '.join(map(str, extents))}]" for extents in by_shape)
        raise ArgumentError(
            f"with key_format={name!r}, the cache must have shape {shapes}, "
            f"for a page size of {PAGE_TOKENS} tokens, got {list(shape)}"
        )
    size, stride = by_shape[page].page_bytes, tensor.stride(0) * width
    if not tensor[0].is_contiguous() or stride < size:
        raise ArgumentError(f"the cache's pages must be contiguous, got strides {tensor.stride()}")
    if (tensor.data_ptr() | stride) % 16:
        raise ArgumentError(
            f"the cache's pages must start on 16-byte boundaries, got the address "
            f"{tensor.data_ptr():#x} and a stride of {stride}"
        )
    return tensor.detach().view(shape[0], size // width).view(torch.uint8), by_shape[page]


def _formats_for(how: Arithmetic) -> list[KeyFormat]:
    """One format for each head size."""
    if how.byte_scales:
        return [FP8_KEYS_WITH_BYTE_SCALES]
    return [each for each in _FORMATS if each.name == how.key_format]
