"""The bytes of a key cache, as SGLang and vLLM lay them out.

A page holds 64 tokens in 8,448 bytes: key j as 128 FP8 e4m3 values at byte `128 * j`, and its
float32 scale at byte `8192 + 4 * j`.
"""

import torch
from torch import Tensor

HEAD_SIZE = 128
HEAD_COUNTS = (16, 32, 64)
PAGE_TOKENS = 64
KEY_BYTES = PAGE_TOKENS * HEAD_SIZE
PAGE_BYTES = KEY_BYTES + 4 * PAGE_TOKENS
FP8 = torch.float8_e4m3fn


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


def split_pages(pages: Tensor) -> tuple[Tensor, Tensor]:
    """Views of uint8 `[n, 8448]` pages: uint8 `[n, 64, 128]` keys and float32 `[n, 64]` scales."""
    keys = pages[:, :KEY_BYTES].unflatten(1, (PAGE_TOKENS, HEAD_SIZE))
    return keys, pages[:, KEY_BYTES:].view(torch.float32)
