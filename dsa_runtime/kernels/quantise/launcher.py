"""Launches quantise.cu."""

import functools
import struct

import torch
from torch import Tensor

from dsa_runtime.jit.compiler import SOURCES
from dsa_runtime.jit.loader import Kernel, describe_gpu
from dsa_runtime.kernels.common.arguments import pack_indices
from dsa_runtime.settings.config import KernelConfig

_THREADS = 256
_VECTORS_A_BLOCK = _THREADS // 16
_SOURCE = struct.Struct("P3q4i")
_PAGES = struct.Struct("P2q")
_QUERIES = struct.Struct("3P2q")

Flags = tuple[bool, bool]
"""Whether to rotate, and whether to round the scales up to powers of two."""


def launch_store_keys(
    keys: Tensor, slots: Tensor, pages: Tensor, flags: Flags, config: KernelConfig
) -> None:
    """Quantise `[tokens, 128]` keys into uint8 `[pages, 8448]`, on the current stream."""
    target = pack_indices(slots) + _PAGES.pack(pages.data_ptr(), pages.stride(0), len(pages))
    _launch("store_keys", keys[:, None], flags, target, config)


def launch_quantise_queries(
    queries: Tensor,
    weights: Tensor,
    out: Tensor,
    out_weights: Tensor,
    flags: Flags,
    config: KernelConfig,
) -> None:
    """Quantise `[rows, heads, 128]` queries, and multiply float32 weights by their scales."""
    addresses = out.data_ptr(), out_weights.data_ptr(), weights.data_ptr()
    _launch(
        "quantise_queries", queries, flags, _QUERIES.pack(*addresses, *weights.stride()), config
    )


def defines(dtype: torch.dtype) -> dict[str, int]:
    return {
        "DSA_FLOAT32": dtype == torch.float32,
        "DSA_BFLOAT16": dtype == torch.bfloat16,
        "DSA_ANY_ARGUMENTS": True,
    }


def _launch(name: str, vectors: Tensor, flags: Flags, target: bytes, config: KernelConfig) -> None:
    rows, heads, _ = vectors.shape
    address, (row_stride, head_stride, step) = vectors.data_ptr(), vectors.stride()
    aligned = step == 1 and not (address | (row_stride | head_stride) * vectors.element_size()) % 16
    count = rows * heads
    source = _SOURCE.pack(
        address, row_stride, head_stride, step, count, heads.bit_length() - 1, aligned, _bits(flags)
    )
    kernel = _kernel(name, vectors.get_device(), vectors.dtype, config)
    kernel.launch(source + target, -(-count // _VECTORS_A_BLOCK), _THREADS)


def _bits(flags: Flags) -> int:
    return flags[0] | flags[1] << 1


@functools.cache
def _kernel(name: str, device: int, dtype: torch.dtype, config: KernelConfig) -> Kernel:
    return Kernel(
        describe_gpu(device, config), SOURCES / "quantise/quantise.cu", name, defines(dtype)
    )
