"""`KeyFormat`: how keys become the bytes of a cache page, and how they are read back."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor

from dsa_runtime.cache.arithmetic import Arithmetic
from dsa_runtime.config.settings import KernelConfig
from dsa_runtime.errors import ArgumentError
from dsa_runtime.kernels.common.pages import PageLayout
from dsa_runtime.kernels.quantise.launcher import (
    Quantiser,
    Quantising,
    launch_quantise_queries,
    launch_store_keys,
)

PAGE_TOKENS = 64
"""The keys in a page. All formats agree, so one page table serves any of them."""
_HEADS = (4, 8, 16, 32, 64)
_BLOCK_VECTORS = 4096  # the CPU quantises this many queries at once: 2 MB of float32


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


@dataclass(frozen=True, eq=False)
class KeyFormat(PageLayout, ABC):
    """`pages` is always uint8 `[pages, page_bytes]`.

    A subclass gives its arithmetic in plain torch. kernels/quantise writes the same bytes.
    """

    name: str
    """The format's name in `PagedKeyCache(key_format=...)`."""
    query_dtype: torch.dtype
    """The dtype of quantised queries. If it is FP8, callers may pass queries in that dtype."""
    scale_dtype: torch.dtype
    """The dtype of the scales in a page."""
    head_counts: tuple[int, ...] = ()
    """The head counts that kernels/scoring takes. kernels/bf16_scoring scores the others."""

    @abstractmethod
    def encode(self, vectors: Tensor, how: Quantiser) -> tuple[Tensor, Tensor]:
        """Quantise `[..., head_size]` floats to bytes and scales, shaped as in `split`."""

    @abstractmethod
    def decode(self, keys: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
        """Convert `encode`'s result to what `PagedKeyCache.read` returns."""

    def operands(self, keys: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
        """Convert `encode`'s result to `query_dtype` vectors, and a float32 factor for each."""
        return self.decode(keys, scales)

    def store(
        self, keys: Tensor, slots: Tensor, pages: Tensor, how: Arithmetic, config: KernelConfig
    ) -> None:
        """Quantise `[tokens, head_size]` keys into their slots; skip negative slots."""
        if pages.is_cuda:
            launch_store_keys((keys, slots, pages), Quantising(self, how.keys, config))
            return
        kept = slots >= 0
        place = slots[kept] // self.page_tokens, slots[kept] % self.page_tokens
        stored_keys, stored_scales = self.split(pages)
        stored_keys[place], stored_scales[place] = self.encode(keys[kept], how.keys)

    def split(self, pages: Tensor) -> tuple[Tensor, Tensor]:
        """Views of the keys' bytes and of their scales, both `[pages, page_tokens, n]`."""
        keys = pages[:, : self.scales_start].unflatten(1, (self.page_tokens, self.key_bytes))
        scales = pages[:, self.scales_start :].view(self.scale_dtype)
        each = self.scale_bytes // self.scale_dtype.itemsize
        return keys, scales.unflatten(1, (self.page_tokens, each))

    def read(self, pages: Tensor, slots: Tensor) -> tuple[Tensor, Tensor]:
        """The quantised keys in `slots`, and their scales."""
        keys, scales = self.split(pages)
        place = slots // self.page_tokens, slots % self.page_tokens
        return self.decode(keys[place], scales[place])

    def quantise_queries(
        self,
        queries: Tensor,
        weights: Tensor,
        into: tuple[Tensor, Tensor],
        how: Arithmetic,
        config: KernelConfig,
    ) -> None:
        """Quantise `[rows, heads, head_size]` queries, and fold their scales into their weights.

        `into` holds two contiguous outputs: `query_dtype` queries and float32 weights.
        """
        if queries.is_cuda:
            tensors = queries, weights.float(), *into
            launch_quantise_queries(tensors, Quantising(self, how.queries, config))
            return
        step = _BLOCK_VECTORS // queries.shape[1]
        for first in range(0, len(queries), step):
            rows = slice(first, first + step)
            into[0][rows], factors = self.operands(*self.encode(queries[rows], how.queries))
            torch.mul(weights[rows].detach().float(), factors, out=into[1][rows])

    def check_heads(self, heads: int) -> None:
        if heads not in _HEADS:
            *fewer, most = _HEADS
            listed = f"{', '.join(map(str, fewer))} or {most}"
            raise ArgumentError(f"queries must have {listed} heads, got {heads}")


def rotated(vectors: Tensor, how: Quantiser) -> Tensor:
    """Return `vectors` as float32, after the Hadamard transform if `how` asks for one."""
    values = vectors.detach().float()
    if not how.hadamard:
        return values
    size = values.shape[-1]
    for level in range(size.bit_length() - 1):  # adds in the same order as the kernel
        low, high = values.unflatten(-1, (-1, 2, 1 << level)).unbind(-2)
        values = torch.stack([low + high, low - high], -2).flatten(-3)
    values = values.mul(size**-0.5)
    return values.to(vectors.dtype).float() if how.rounds_rotated else values


def powers_of_two(exponents: Tensor) -> Tensor:
    """UE8M0 bytes as float32: byte e is `2 ** (e - 127)`, and 255 is NaN."""
    first_and_last = (exponents == 0) | (exponents == 255)
    return (exponents.int() << 23 | first_and_last.int() << 22).view(torch.float32)
