"""FP8 quantisation of queries and keys. The CUDA kernel gives the same bytes as this torch code."""

from dataclasses import dataclass

import torch
from torch import Tensor

from dsa_runtime.cache.layout import FP8, HEAD_SIZE, PAGE_TOKENS, split_pages
from dsa_runtime.errors import ArgumentError
from dsa_runtime.kernels.quantise.launcher import launch_quantise_queries, launch_store_keys
from dsa_runtime.settings.config import KernelConfig

SCALE_FORMATS = ("float32", "ue8m0")
_FP8_MAX = 448.0
_SMALLEST_AMAX = 1e-4
_BLOCK_VECTORS = 4096  # the CPU quantises this many queries at once: 2 MB of float32


@dataclass(frozen=True)
class Quantisation:
    """How a model's queries and keys become FP8."""

    hadamard: bool = False
    """Rotate first, which keeps dot products and spreads outliers over all 128 values."""
    scale_format: str = "float32"
    """"float32" leaves a scale as it is; "ue8m0" rounds it up to a power of two."""

    def __post_init__(self) -> None:
        if not isinstance(self.hadamard, bool):
            raise ArgumentError(f"hadamard must be True or False, got {self.hadamard!r}")
        if self.scale_format not in SCALE_FORMATS:
            raise ArgumentError(
                f"scale_format must be 'float32' or 'ue8m0', got {self.scale_format!r}"
            )

    @property
    def flags(self) -> tuple[bool, bool]:
        return self.hadamard, self.scale_format == "ue8m0"


def quantise(vectors: Tensor, how: Quantisation) -> tuple[Tensor, Tensor]:
    """`[..., 128]` floats as FP8 values and float32 `[...]` scales, in plain torch."""
    values = vectors.detach().float()
    if how.hadamard:
        values = _rotate(values).to(vectors.dtype).float()  # engines round here too
    amax = values.abs().amax(-1).clamp(min=_SMALLEST_AMAX)
    scales = amax / torch.full_like(amax, _FP8_MAX)  # a scalar divisor may become a product
    if how.scale_format == "ue8m0":
        rounded = ((scales.view(torch.int32) + 0x7FFFFF) & 0x7F800000).view(torch.float32)
        scales = torch.where(scales.isnan(), scales, rounded)
    return (values / scales[..., None]).to(FP8), scales


def store_keys(
    keys: Tensor, slots: Tensor, pages: Tensor, how: Quantisation, config: KernelConfig
) -> None:
    """Quantise `[tokens, 128]` keys into their slots of uint8 `[n, 8448]` pages."""
    if pages.is_cuda:
        launch_store_keys(keys, slots, pages, how.flags, config)
        return
    kept = slots >= 0
    values, scales = quantise(keys[kept], how)
    page, token = slots[kept] // PAGE_TOKENS, slots[kept] % PAGE_TOKENS
    stored_keys, stored_scales = split_pages(pages)
    stored_keys[page, token] = values.view(torch.uint8)
    stored_scales[page, token] = scales


def quantise_queries(
    queries: Tensor,
    weights: Tensor,
    into: tuple[Tensor, Tensor],
    how: Quantisation,
    config: KernelConfig,
) -> None:
    """Write FP8 queries, and the weights times the queries' scales, to two contiguous tensors."""
    if queries.is_cuda:
        launch_quantise_queries(queries, weights.float(), *into, how.flags, config)
        return
    step = _BLOCK_VECTORS // queries.shape[1]
    for first in range(0, len(queries), step):
        rows = slice(first, first + step)
        values, scales = quantise(queries[rows], how)
        into[0][rows] = values
        torch.mul(weights[rows].detach().float(), scales, out=into[1][rows])


def _rotate(values: Tensor) -> Tensor:
    """The orthonormal Hadamard transform. The order of its additions is the kernel's."""
    for level in range(HEAD_SIZE.bit_length() - 1):
        low, high = values.unflatten(-1, (-1, 2, 1 << level)).unbind(-2)
        values = torch.stack([low + high, low - high], -2).flatten(-3)
    return values.mul(HEAD_SIZE**-0.5)
