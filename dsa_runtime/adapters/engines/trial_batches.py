"""The small random batches with which a start-up trial calls an engine's indexer."""

import itertools
from typing import NamedTuple

import torch
from torch import Tensor

from dsa_runtime.cache.key_format import PAGE_TOKENS, pages_for
from dsa_runtime.cache.paged import PagedKeyCache


class TrialStep(NamedTuple):
    """Request i has `lengths[i]` tokens, of which the last `new[i]` are the step's rows."""

    name: str
    lengths: list[int]
    new: list[int]

    @property
    def owners(self) -> list[int]:
        """Each row's request."""
        return [request for request, count in enumerate(self.new) for _ in range(count)]

    @property
    def positions(self) -> list[int]:
        """Each row's position in its request."""
        ranges = (range(end - new, end) for end, new in zip(self.lengths, self.new, strict=True))
        return list(itertools.chain(*ranges))


class TrialData:
    """Seeded, so that every rank tries the same batches, and the engine's generators are untouched.

    Args:
        k: how many keys a row selects. Requests are shorter than that, just longer, and far longer.
        longest: the most tokens that the engine allows in a request.
        requests: the most that the engine allows in a step.
    """

    def __init__(
        self, k: int, tokens_per_key: int, longest: int, requests: int, device: torch.device
    ) -> None:
        self.device, self._generator = device, torch.Generator().manual_seed(0)
        keys = (2 * k + 130, 29, k + 7)[:requests]
        self.lengths = [min(each * tokens_per_key + 1, longest) for each in keys]
        each = pages_for(max(self.lengths) // tokens_per_key + 1)
        self.pages = 1 + each * len(keys)  # engines keep page 0 for padding
        order = torch.randperm(self.pages - 1, generator=self._generator) + 1
        self.page_table = order.view(len(keys), each).to(device, torch.int32)

    def steps(self, draft_rows: int) -> list[TrialStep]:
        """`draft_rows` is how many rows a request has when the engine verifies its drafts."""
        lengths = self.lengths
        steps = [
            TrialStep("prefill", lengths, [min(each, 30) for each in lengths]),
            TrialStep("decode", lengths, [1] * len(lengths)),
        ]
        return steps + [TrialStep("draft", lengths, [draft_rows] * len(lengths))] * (draft_rows > 1)

    def random(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator).to(self.device)

    def ints(self, values: object, dtype: torch.dtype = torch.int32) -> Tensor:
        return torch.tensor(values, dtype=dtype, device=self.device)

    def queries(self, rows: int, heads: int, head_size: int) -> tuple[Tensor, Tensor]:
        """FP8 queries and their float32 head weights.

        Queries are sparse and keys are multiples of -1, 0 and 1, so that their products are exact
        in any precision. The weights and the keys' scales are arbitrary, so that ties are rare.
        """
        queries = (self.random(rows, heads, head_size) / 3).round().clamp(-1, 1)
        return queries.to(torch.float8_e4m3fn), self.random(rows, heads)

    def keys(self, count: int, head_size: int) -> Tensor:
        return self.random(count, head_size).round().clamp(-1, 1) * self.random(count, 1).exp2()

    def fill(self, pages: Tensor, head_size: int) -> None:
        """Store keys in our layout. An engine that reads another layout selects other keys."""
        slots = torch.arange(self.pages * PAGE_TOKENS, device=self.device)
        PagedKeyCache.wrap(pages).store(self.keys(len(slots), head_size), slots)
