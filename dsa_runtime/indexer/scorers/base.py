"""The interface that every scorer implements."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import torch
from torch import Tensor

from dsa_runtime.cache.paged import PagedKeyCache
from dsa_runtime.cache.windows import Windows
from dsa_runtime.config.settings import KernelConfig


class Scoring(NamedTuple):
    """`score[r, s] = factor[s] * sum(weights[r, h] * relu(queries[r, h] . key[s]))`.

    `KeyFormat.operands` gives each key's values and its scale factor.
    """

    queries: Tensor
    """`[rows, heads, head_size]` of the key format's `query_dtype`, contiguous."""
    weights: Tensor
    """float32 `[rows, heads]`, contiguous, multiplied by the queries' scale factors."""
    cache: PagedKeyCache
    windows: Windows
    skip_up_to: int
    """A window of at most this many keys is selected whole, so its scores are not needed."""
    rows_each: int
    """A guess at how many neighbouring rows share a sequence. It affects only speed."""


class Scorer(ABC):
    name: str
    """What `Indexer(scorer=...)` calls it."""

    def __init__(self, device: torch.device, config: KernelConfig) -> None:
        """Raises `UnavailableError` if it cannot score on `device`."""
        self.config = config

    @abstractmethod
    def __call__(self, request: Scoring, scratch: Tensor) -> Tensor:
        """Return float32 scores, at least `windows.width` wide. Those past a window are not read.

        The scores may be written to `scratch`, whose width is that rounded up to whole pages.
        """
