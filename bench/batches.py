"""Describes a batch to be timed: how many sequences it has, and how long they are."""

from dataclasses import dataclass

import torch
from torch import Tensor

K, M = 1024, 1024 * 1024


def size_name(tokens: int) -> str:
    if tokens % K:
        return f"{tokens:,}"
    return f"{tokens // K}K" if tokens % M else f"{tokens // M}M"


@dataclass(frozen=True)
class Sequences:
    """`count` sequences of `length` tokens, whose last `rows_each` tokens are query rows."""

    count: int
    length: int
    rows_each: int = 1
    among: tuple[int, int] | None = None
    """A count and a length: further sequences, which are shuffled in among the others."""
    mixed: bool = False
    """If set, the lengths are log-uniform, from 2K up to `length`."""

    @property
    def total(self) -> int:
        return self.count + (self.among[0] if self.among else 0)

    @property
    def rows(self) -> int:
        return self.total * self.rows_each

    @property
    def is_prefill(self) -> bool:
        return self.rows_each > 8

    @property
    def name(self) -> str:
        first = self.rows if self.is_prefill else self.count
        name = f"{first:,} x {'mixed' if self.mixed else size_name(self.length)}"
        if self.among:
            name += f" among {self.among[0]} x {size_name(self.among[1])}"
        drafts = self.rows_each > 1 and not self.is_prefill
        return f"{name}, {self.rows_each} draft rows" if drafts else name

    def ends(self) -> Tensor:
        """Return each sequence's length. Seed torch first to get the same lengths again."""
        if self.mixed:
            return (2 * K * (self.length / (2 * K)) ** torch.rand(self.count)).int()
        others, length = self.among or (0, 0)
        ends = torch.tensor([self.length] * self.count + [length] * others, dtype=torch.int32)
        return ends[torch.randperm(len(ends))] if others else ends

    def row_lengths(self) -> Tensor:
        return (self.ends()[:, None] + torch.arange(1 - self.rows_each, 1)).flatten().int()
