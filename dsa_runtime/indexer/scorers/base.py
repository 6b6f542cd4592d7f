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

    A key and its factor are the key format's `operands`.
    """

    queries: Tensor
    """`[rows, heads, head_size]` of the key format's `query_dtype`, contiguous."""
    weights: Tensor
    """float32 `[rows, heads]`, contiguous, with the queries' factors in them."""
    cache: PagedKeyCache
    windows: Windows
    skip_up_to: int
    """Nobody reads the scores of a window that is no longer than this."""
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
        """Return float32 scores, at least `windows.width` wide; past a window, anything.

        They may be written to `scratch`, which is that wide, rounded up to whole pages.
        """
