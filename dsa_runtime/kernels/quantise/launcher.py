"""Launches quantise.cu."""

from typing import NamedTuple

import torch
from torch import Tensor

from dsa_runtime.config.settings import KernelConfig
from dsa_runtime.jit.gpu import describe_gpu
from dsa_runtime.jit.launch import Launch, Launcher
from dsa_runtime.jit.loader import Grid, Kernel, KernelSource
from dsa_runtime.jit.structs import Struct
from dsa_runtime.kernels.common.floats import float_bits, float_defines
from dsa_runtime.kernels.common.mapping import describe_indices
from dsa_runtime.kernels.common.pages import PageLayout
from dsa_runtime.kernels.common.sources import cuda_struct, kernel_source

_THREADS = 256
_VALUES_PER_THREAD = 8

_Quantiser = cuda_struct("quantise/encodings.cuh", "Quantiser")
_Vectors = cuda_struct("quantise/quantise.cu", "Vectors")
STORE_KEYS = kernel_source("quantise/quantise.cu", "store_keys")
QUANTISE_QUERIES = kernel_source("quantise/quantise.cu", "quantise_queries")


class Quantiser(NamedTuple):
    """How a key or a query is quantised within its format. The CUDA struct has the same order."""

    hadamard: bool = False
    """Rotate first, which keeps dot products and spreads outliers over all the channels."""
    rounds_rotated: bool = True
    """Round the rotated values back to the input's dtype."""
    power_of_two: bool = False
    """Round the scale up to a power of two. MXFP4 always does."""
    reciprocal: bool = False
    """FP8 only: multiply by `1 / scale` instead of dividing by the scale."""
    ties_to_zero: bool = False
    """MXFP4 only: round a tie towards zero instead of to the even code."""
    least_amax: float = 1e-4
    """The scale is computed from the largest magnitude, or from this value if that is smaller."""


class Quantising(NamedTuple):
    layout: PageLayout
    quantiser: Quantiser
    config: KernelConfig


@Launcher
def launch_store_keys(tensors: tuple[Tensor, Tensor, Tensor], how: Quantising) -> Launch:
    """Quantise `[tokens, head_size]` keys into their `[tokens]` slots of the pages."""
    keys, slots, pages = tensors
    kernel, grid, vectors = _prepare(STORE_KEYS, keys[:, None], how)
    arguments = STORE_KEYS.arguments(
        keys=vectors, slots=describe_indices(slots), page_stride=pages.stride(0), pages=len(pages)
    )
    return Launch(kernel, grid, arguments, ("keys.data", "slots.data", "cache"))


@Launcher
def launch_quantise_queries(
    tensors: tuple[Tensor, Tensor, Tensor, Tensor], how: Quantising
) -> Launch:
    """Quantise `[rows, heads, head_size]` queries, and fold their scales into their weights.

    `tensors` holds the queries, float32 `[rows, heads]` weights, and a contiguous output for each.
    """
    queries, weights, _, _ = tensors
    kernel, grid, vectors = _prepare(QUANTISE_QUERIES, queries, how)
    arguments = QUANTISE_QUERIES.arguments(
        queries=vectors, weight_row_stride=weights.stride(0), weight_head_stride=weights.stride(1)
    )
    return Launch(kernel, grid, arguments, ("queries.data", "weights", "out", "out_weights"))


def defines(layout: PageLayout, dtype: torch.dtype) -> dict[str, int]:
    return {**layout.defines(), **float_defines(dtype), "DSA_ANY_ARGUMENTS": True}


def _prepare(source: KernelSource, values: Tensor, how: Quantising) -> tuple[Kernel, Grid, Struct]:
    (rows, heads, size), (row_stride, head_stride, step) = values.shape, values.stride()
    starts = values.data_ptr() | (row_stride | head_stride) * values.element_size()
    *flags, least_amax = how.quantiser
    vectors = _Vectors(
        row_stride=row_stride,
        head_stride=head_stride,
        step=step,
        count=rows * heads,
        head_shift=heads.bit_length() - 1,
        aligned=step == 1 and starts % 16 == 0,
        quantiser=_Quantiser(*flags, float_bits(least_amax)),
    )
    gpu = describe_gpu(values.get_device(), how.config)
    kernel = source.load(gpu, defines(how.layout, values.dtype))
    blocks = -(-rows * heads * size // (_THREADS * _VALUES_PER_THREAD))
    return kernel, Grid(blocks, _THREADS), vectors
