"""`KeyFormat`: how keys become the bytes of a cache page, and how they are read back."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor

from dsa_runtime.arguments import check_flag
from dsa_runtime.errors import ArgumentError
from dsa_runtime.jit.launch import Launch
from dsa_runtime.kernels.common.pages import PageLayout
from dsa_runtime.settings.config import KernelConfig

PAGE_TOKENS = 64
"""In every format, so that one page table serves them all."""
SCALE_FORMATS = ("float32", "ue8m0")


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


@dataclass(frozen=True)
class Quantisation:
    """What a model or an engine chooses about quantising, within a format."""

    hadamard: bool = False
    """Rotate first, which keeps dot products and spreads outliers over all the values."""
    scale_format: str = "float32"
    """"float32" leaves a scale as it is; "ue8m0" rounds it up to a power of two."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "hadamard", check_flag("hadamard", self.hadamard))
        if self.scale_format not in SCALE_FORMATS:
            raise ArgumentError(
                f"scale_format must be 'float32' or 'ue8m0', got {self.scale_format!r}"
            )

    @property
    def flags(self) -> tuple[bool, bool]:
        """Whether to rotate, and whether to round the scales."""
        return self.hadamard, self.scale_format == "ue8m0"


@dataclass(frozen=True, eq=False)
class KeyFormat(PageLayout, ABC):
    """`pages` is always uint8 `[pages, page_bytes]`. The CPU and a GPU write the same bytes."""

    query_dtype: torch.dtype
    """What float queries become before they are scored. Queries of this dtype are used as given."""
    head_counts: tuple[int, ...]
    """The numbers of query heads that can be scored against these keys."""

    @abstractmethod
    def store(
        self, keys: Tensor, slots: Tensor, pages: Tensor, how: Quantisation, config: KernelConfig
    ) -> None:
        """Quantise `[tokens, head_size]` keys into their slots; skip negative slots."""

    @abstractmethod
    def split(self, pages: Tensor) -> tuple[Tensor, Tensor]:
        """Views of the keys, uint8 `[pages, page_tokens, key_bytes]`, and of their scales."""

    @abstractmethod
    def read(self, pages: Tensor, slots: Tensor) -> tuple[Tensor, Tensor]:
        """The quantised keys in `slots`, and their scales."""

    @abstractmethod
    def quantise_queries(
        self,
        queries: Tensor,
        weights: Tensor,
        into: tuple[Tensor, Tensor],
        how: Quantisation,
        config: KernelConfig,
    ) -> None:
        """Write `[rows, heads, head_size]` queries as `query_dtype`, and float32 weights times
        the queries' scales, to two contiguous tensors."""

    @abstractmethod
    def prepare_queries(
        self,
        queries: Tensor,
        weights: Tensor,
        into: tuple[Tensor, Tensor],
        how: Quantisation,
        config: KernelConfig,
    ) -> Launch:
        """`quantise_queries` on a GPU, for float32 weights, as a launch on the four tensors."""

    def check_heads(self, heads: int) -> None:
        if heads not in self.head_counts:
            *fewer, most = self.head_counts
            listed = f"{', '.join(map(str, fewer))} or {most}"
            raise ArgumentError(f"queries must have {listed} heads, got {heads}")
