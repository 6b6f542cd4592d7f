"""Describes a batch to be timed: how many sequences it has, and how long they are."""

import random
from dataclasses import dataclass

import torch
from torch import Tensor

K, M = 1024, 1024 * 1024
CONTEXT = 202_752
"""GLM-5's context. An engine's page table and decode scores are as wide as its model's context."""
_SIGMA = 0.9  # of a log-normal batch: the longest of 128 sequences is about 10 times the median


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
    median: int = 0
    """If set, the lengths are log-normal with this median, and are cut at `length`."""
    seed: int = 0
    """Chooses the log-normal lengths."""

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
        size = f"~{size_name(self.median)}" if self.median else size_name(self.length)
        name = f"{first:,} x {'mixed' if self.mixed else size}"
        if self.among:
            name += f" among {self.among[0]} x {size_name(self.among[1])}"
        drafts = self.rows_each > 1 and not self.is_prefill
        return f"{name}, {self.rows_each} draft rows" if drafts else name

    def ends(self) -> Tensor:
        """Return each sequence's length. Seed torch first to get the same lengths again."""
        if self.median:
            chance = random.Random(repr((self.seed, self.count, self.median)))
            factors = torch.tensor([chance.lognormvariate(0, _SIGMA) for _ in range(self.count)])
            return (self.median * factors).clamp(self.rows_each, self.length).int()
        if self.mixed:
            return (2 * K * (self.length / (2 * K)) ** torch.rand(self.count)).int()
        others, length = self.among or (0, 0)
        ends = torch.tensor([self.length] * self.count + [length] * others, dtype=torch.int32)
        return ends[torch.randperm(len(ends))] if others else ends

    def row_lengths(self) -> Tensor:
        return (self.ends()[:, None] + torch.arange(1 - self.rows_each, 1)).flatten().int()


def traffic(seed: int) -> list[Sequences]:
    """Decode steps as a server sees them. This is a model of traffic, and not a trace."""
    plain = (1, 6), (4, 20), (8, 30), (16, 10), (32, 3), (32, 60), (64, 20), (128, 8)
    plain_large = (128, 30), (256, 20), (512, 3), (512, 10)
    drafting = (2, 60, 4), (16, 40, 3), (96, 10, 2), (128, 4, 4)
    return [
        Sequences(count, CONTEXT, *rows_each, median=median * K, seed=seed)
        for count, median, *rows_each in (*plain, *plain_large, *drafting)
    ]


def prefill_chunks() -> list[Sequences]:
    """A prompt's first chunk, and its chunk after 32K tokens, for the usual sizes of a chunk."""
    sizes = 2 * K, 4 * K, 8 * K, 16 * K
    return [Sequences(1, before + size, size) for before in (0, 32 * K) for size in sizes]
