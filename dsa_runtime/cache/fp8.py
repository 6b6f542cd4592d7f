"""FP8 keys, as SGLang and vLLM lay them out.

A page holds 64 tokens in 8,448 bytes: key j as 128 FP8 e4m3 values at byte `128 * j`, and its
scale at byte `8192 + 4 * j`. The scale is a float32, or for vLLM on SM100 its exponent, four times.
"""

import dataclasses

import torch
from torch import Tensor

from dsa_runtime.cache.key_format import PAGE_TOKENS, KeyFormat, powers_of_two, rotated
from dsa_runtime.kernels.common.pages import Encoding
from dsa_runtime.kernels.quantise.launcher import Quantiser

_FP8 = torch.float8_e4m3fn
_FP8_MAX = 448.0


class Fp8Format(KeyFormat):
    def encode(self, vectors: Tensor, how: Quantiser) -> tuple[Tensor, Tensor]:
        values, scales = quantise(vectors, how)
        scales = scales[..., None]
        if self.encoding is Encoding.FP8_BYTE_SCALES:
            scales = (scales.view(torch.int32) >> 23).byte().repeat_interleave(self.scale_bytes, -1)
        return values.view(torch.uint8), scales

    def decode(self, keys: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
        as_bytes = self.encoding is Encoding.FP8_BYTE_SCALES
        return keys.view(_FP8), powers_of_two(scales[..., 0]) if as_bytes else scales[..., 0]


FP8_KEYS = Fp8Format(
    name="fp8",
    encoding=Encoding.FP8,
    head_size=128,
    page_tokens=PAGE_TOKENS,
    key_bytes=128,
    scale_bytes=4,
    query_dtype=_FP8,
    scale_dtype=torch.float32,
    head_counts=(16, 32, 64),
)
FP8_KEYS_WITH_BYTE_SCALES = dataclasses.replace(
    FP8_KEYS, encoding=Encoding.FP8_BYTE_SCALES, scale_dtype=torch.uint8
)


def quantise(vectors: Tensor, how: Quantiser) -> tuple[Tensor, Tensor]:
    """Quantise `[..., head_size]` floats to FP8 values and float32 `[...]` scales, in torch."""
    values = rotated(vectors, how)
    amax = values.abs().amax(-1).clamp(min=how.least_amax)
    scales = amax / torch.full_like(amax, _FP8_MAX)  # torch may turn `/ 448` into a product
    if how.power_of_two:
        rounded = ((scales.view(torch.int32) + 0x7FFFFF) & 0x7F800000).view(torch.float32)
        scales = torch.where(scales.isnan(), scales, rounded)
    divisors = scales[..., None]
    scaled = values * divisors.reciprocal() if how.reciprocal else values / divisors
    return scaled.to(_FP8), scales
