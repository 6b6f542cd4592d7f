"""FP8 keys, as SGLang and vLLM lay them out.

A page holds 64 tokens in 8,448 bytes: key j as 128 FP8 e4m3 values at byte `128 * j`, and its
float32 scale at byte `8192 + 4 * j`. The CUDA kernel gives the same bytes as the torch code here.
"""

import torch
from torch import Tensor

from dsa_runtime.cache.key_format import PAGE_TOKENS, KeyFormat, Quantisation
from dsa_runtime.jit.launch import Launch
from dsa_runtime.kernels.quantise.launcher import (
    Quantising,
    launch_quantise_queries,
    launch_store_keys,
)
from dsa_runtime.settings.config import KernelConfig

_FP8 = torch.float8_e4m3fn
_FP8_MAX = 448.0
_SMALLEST_AMAX = 1e-4
_BLOCK_VECTORS = 4096  # the CPU quantises this many queries at once: 2 MB of float32


class Fp8Format(KeyFormat):
    def store(
        self, keys: Tensor, slots: Tensor, pages: Tensor, how: Quantisation, config: KernelConfig
    ) -> None:
        if pages.is_cuda:
            launch_store_keys((keys, slots, pages), Quantising(self, *how.flags, config))
            return
        kept = slots >= 0
        values, scales = quantise(keys[kept], how)
        place = slots[kept] // self.page_tokens, slots[kept] % self.page_tokens
        stored_keys, stored_scales = self.split(pages)
        stored_keys[place], stored_scales[place] = values.view(torch.uint8), scales

    def split(self, pages: Tensor) -> tuple[Tensor, Tensor]:
        keys = pages[:, : self.scales_start].unflatten(1, (self.page_tokens, self.key_bytes))
        return keys, pages[:, self.scales_start :].view(torch.float32)

    def read(self, pages: Tensor, slots: Tensor) -> tuple[Tensor, Tensor]:
        keys, scales = self.split(pages)
        place = slots // self.page_tokens, slots % self.page_tokens
        return keys[place].view(_FP8), scales[place]

    def quantise_queries(
        self,
        queries: Tensor,
        weights: Tensor,
        into: tuple[Tensor, Tensor],
        how: Quantisation,
        config: KernelConfig,
    ) -> None:
        if queries.is_cuda:
            tensors = queries, weights.float(), *into
            launch_quantise_queries(tensors, Quantising(self, *how.flags, config))
            return
        step = _BLOCK_VECTORS // queries.shape[1]
        for first in range(0, len(queries), step):
            rows = slice(first, first + step)
            values, scales = quantise(queries[rows], how)
            into[0][rows] = values
            torch.mul(weights[rows].detach().float(), scales, out=into[1][rows])

    def prepare_queries(
        self,
        queries: Tensor,
        weights: Tensor,
        into: tuple[Tensor, Tensor],
        how: Quantisation,
        config: KernelConfig,
    ) -> Launch:
        settings = Quantising(self, *how.flags, config)
        return launch_quantise_queries.prepare((queries, weights, *into), settings)


FP8_KEYS = Fp8Format(
    head_size=128,
    page_tokens=PAGE_TOKENS,
    key_bytes=128,
    scale_bytes=4,
    query_dtype=_FP8,
    head_counts=(16, 32, 64),
)


def quantise(vectors: Tensor, how: Quantisation) -> tuple[Tensor, Tensor]:
    """`[..., head_size]` floats as FP8 values and float32 `[...]` scales, in plain torch."""
    values = vectors.detach().float()
    if how.hadamard:
        values = _rotate(values).to(vectors.dtype).float()  # engines round here too
    amax = values.abs().amax(-1).clamp(min=_SMALLEST_AMAX)
    scales = amax / torch.full_like(amax, _FP8_MAX)  # a scalar divisor may become a product
    if how.scale_format == "ue8m0":
        rounded = ((scales.view(torch.int32) + 0x7FFFFF) & 0x7F800000).view(torch.float32)
        scales = torch.where(scales.isnan(), scales, rounded)
    return (values / scales[..., None]).to(_FP8), scales


def _rotate(values: Tensor) -> Tensor:
    """The orthonormal Hadamard transform. The order of its additions is the kernel's."""
    size = values.shape[-1]
    for level in range(size.bit_length() - 1):
        low, high = values.unflatten(-1, (-1, 2, 1 << level)).unbind(-2)
        values = torch.stack([low + high, low - high], -2).flatten(-3)
    return values.mul(size**-0.5)
