"""MXFP4 keys, as SGLang and vLLM lay them out.

A page holds 64 tokens in 4,352 bytes: key j as 128 e2m1 values at byte `64 * j`, the low nibble
first, and four scale bytes at `4096 + 4 * j`. Byte e scales a block of 32 values by
`2 ** (e - 127)`. A value times its scale is exact in bfloat16, so the scorer works in bfloat16.
"""

import torch
from torch import Tensor

from dsa_runtime.cache.key_format import PAGE_TOKENS, KeyFormat, powers_of_two, rotated
from dsa_runtime.kernels.common.pages import Encoding
from dsa_runtime.kernels.quantise.launcher import Quantiser

_BLOCK = 32
_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # by a code's low 3 bits
_NAN_SCALE = 255


class Mxfp4Format(KeyFormat):
    def encode(self, vectors: Tensor, how: Quantiser) -> tuple[Tensor, Tensor]:
        blocks = rotated(vectors, how).unflatten(-1, (-1, _BLOCK))
        amax = blocks.abs().amax(-1).clamp_(min=how.least_amax)
        # amax / 6, rounded up to a power of two. 6 is 1.5 * 4, so a mantissa over 1.5 carries.
        exponents = ((amax.view(torch.int32) + 0x3FFFFF >> 23) - 2).clamp_(min=1)
        scales = exponents.where(amax.isfinite(), _NAN_SCALE).byte()
        magnitudes = blocks.abs() / powers_of_two(scales)[..., None]
        # Codes are 0.5 apart up to 2, then 1 apart up to 4, then 2 apart.
        nearest = _round_ties_down if how.ties_to_zero else torch.round
        codes = nearest(2 * magnitudes).minimum(nearest(magnitudes) + 2)
        codes = codes.minimum(nearest(magnitudes / 2) + 4)
        codes = (codes + 8 * blocks.signbit()).nan_to_num_(0).byte().flatten(-2)
        return codes[..., 0::2] | codes[..., 1::2] << 4, scales

    def decode(self, keys: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
        return _values(keys).to(torch.float8_e4m3fn), powers_of_two(scales)

    def operands(self, keys: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
        blocks = _values(keys).unflatten(-1, (-1, _BLOCK)) * powers_of_two(scales)[..., None]
        return blocks.flatten(-2).bfloat16(), blocks.new_ones(keys.shape[:-1])


MXFP4_KEYS = Mxfp4Format(
    name="mxfp4",
    encoding=Encoding.MXFP4,
    head_size=128,
    page_tokens=PAGE_TOKENS,
    key_bytes=64,
    scale_bytes=4,
    query_dtype=torch.bfloat16,
    scale_dtype=torch.uint8,
)


def _round_ties_down(values: Tensor) -> Tensor:
    return (values - 0.5).ceil_()


def _values(pairs: Tensor) -> Tensor:
    table = [*_MAGNITUDES, *(-each for each in _MAGNITUDES)]
    codes = torch.stack([pairs & 15, pairs >> 4], -1).flatten(-2)
    return torch.tensor(table, dtype=torch.float32, device=pairs.device)[codes.int()]
