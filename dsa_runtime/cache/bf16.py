"""bfloat16 keys: a page is 64 keys, one after the other, with no scales."""

import torch
from torch import Tensor

from dsa_runtime.cache.key_format import PAGE_TOKENS, KeyFormat, rotated
from dsa_runtime.kernels.common.pages import Encoding
from dsa_runtime.kernels.quantise.launcher import Quantiser


class Bf16Format(KeyFormat):
    def encode(self, vectors: Tensor, how: Quantiser) -> tuple[Tensor, Tensor]:
        values = rotated(vectors, how).bfloat16().contiguous().view(torch.uint8)
        return values, values[..., :0]

    def decode(self, keys: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
        return keys.view(torch.bfloat16), keys.new_ones(keys.shape[:-1], dtype=torch.float32)


BF16_KEYS = [
    Bf16Format(
        name="bf16",
        encoding=Encoding.BF16,
        head_size=size,
        page_tokens=PAGE_TOKENS,
        key_bytes=2 * size,
        scale_bytes=0,
        query_dtype=torch.bfloat16,
        scale_dtype=torch.uint8,
    )
    for size in (128, 256)
]
