"""Launches merge_splits.cu."""

import dataclasses
from typing import Any

from torch import Tensor

from dsa_runtime.config.settings import KernelConfig
from dsa_runtime.errors import KernelError
from dsa_runtime.jit.gpu import describe_gpu
from dsa_runtime.jit.launch import Launch, Launcher
from dsa_runtime.jit.loader import Grid
from dsa_runtime.kernels.common.floats import float_defines
from dsa_runtime.kernels.common.sources import kernel_source

HEAD_SIZE = 512
_THREADS, _HEADS_A_BLOCK = 256, 4
MERGE_SPLITS = kernel_source("attention_splits/merge_splits.cu", "merge_splits")


def launch_merge_splits(
    split_outputs: Tensor, split_lse: Tensor, output: Tensor, lse: Tensor, config: KernelConfig
) -> None:
    """Merge each row's splits, for as many heads as `output` has. All tensors are contiguous.

    Args:
        split_outputs: bfloat16 `[rows, splits, padded heads, 512]`.
        split_lse: float32 `[rows, splits, padded heads]`, the natural logarithms of the softmax's
            denominators. A split that has no key has an infinite one, and is not read.
        output: bfloat16 `[rows, heads, 512]`.
        lse: float32 `[rows, heads]`.
    """
    _merge((split_outputs, split_lse, output, lse), config)


@Launcher
def _merge(tensors: Any, config: KernelConfig) -> Launch:
    split_outputs, _, output, _ = tensors
    rows, splits, padded_heads, size = split_outputs.shape
    if size != HEAD_SIZE or not all(each.is_contiguous() for each in tensors):
        layouts = [(tuple(each.shape), each.stride()) for each in tensors]
        raise KernelError(f"merge_splits needs contiguous heads of {HEAD_SIZE}, and got {layouts}")
    heads = output.shape[1]
    arguments = MERGE_SPLITS.arguments(rows=rows, heads=heads, padded_heads=padded_heads)
    # There is no programmatic dependent launch here. FlashMLA's last kernel returns without
    # waiting for the kernel before it, which is the one that writes our input.
    gpu = dataclasses.replace(describe_gpu(output.get_device(), config), hopper=False)
    kernel = MERGE_SPLITS.load(gpu, {**float_defines(output.dtype), "DSA_SPLITS": splits})
    grid = Grid(-(-rows * heads // _HEADS_A_BLOCK), _THREADS)
    return Launch(kernel, grid, arguments, ("split_outputs", "split_lse", "output", "lse"))
