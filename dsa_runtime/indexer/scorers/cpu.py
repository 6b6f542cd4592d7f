"""Scores in plain torch, whose bits no shape can change.

A matrix product adds in an order of its own choosing, which follows the shapes. So each product
here is one that float64 holds exactly, in any order, and everything else is added in a fixed one.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from dsa_runtime.cache.key_format import PAGE_TOKENS, pages_for
from dsa_runtime.indexer.scorers.base import Scoring

# This many keys and dot products are taken at once: about 10 MB of float64.
_BLOCK_PAGES = 32
_BLOCK_PRODUCTS = 1 << 20
_PART_BITS = 22  # 256 products of two such numbers add up within float64's 53 bits


class _Parts(NamedTuple):
    """Vectors split into float64 parts whose dot products are exact.

    Within a part, a vector's values are small integer multiples of one power of two.
    """

    parts: list[Tensor]
    unbounded: Tensor | None
    """The vectors themselves, if they hold infinities or NaNs, which the parts leave out."""

    @classmethod
    def of(cls, vectors: Tensor) -> "_Parts":
        """A vector's split depends on it alone. If others need more parts, it gets zeros."""
        values = vectors.double()
        if vectors.element_size() == 1:  # FP8's whole range spans 18 bits, so one part holds it
            return cls([values], None)
        rest = values.nan_to_num(0, 0, 0)
        unbounded = None if torch.equal(rest, values) else values
        exponents = rest.abs().amax(-1, keepdim=True).frexp().exponent.long()
        unit, parts = (exponents + 1023 << 52).view(torch.float64), list[Tensor]()
        while not parts or rest.any():
            unit = unit / 2**_PART_BITS
            parts.append((rest / unit).trunc_().mul_(unit))
            rest -= parts[-1]
        return cls(parts, unbounded)

    def dot(self, keys: "_Parts") -> Tensor:
        """Return the float32 `[..., keys]` dot products."""
        products = (left @ right.T for left in self.parts for right in keys.parts)
        total = next(products)
        for product in products:
            total += product
        if self.unbounded is not None or keys.unbounded is not None:
            plain = self._whole() @ keys._whole().T
            total = total.where(plain.isfinite(), plain)
        return total.float().add_(0)  # adding zero turns -0.0 into +0.0

    def _whole(self) -> Tensor:
        return torch.stack(self.parts).sum(0) if self.unbounded is None else self.unbounded


def score_on_cpu(request: Scoring, scores: Tensor) -> None:
    queries, weights, cache, (table, lengths, table_rows, _), skip_up_to, _ = request
    owners = torch.arange(len(lengths)) if table_rows is None else table_rows
    wanted, layout, (_, heads, size) = lengths > skip_up_to, cache.key_format, queries.shape
    for owner in owners[wanted].unique().tolist():
        own = (wanted & (owners == owner)).nonzero()[:, 0]
        longest = int(lengths[own].max())
        for number, block in enumerate(table[owner, : pages_for(longest)].split(_BLOCK_PAGES)):
            first = number * _BLOCK_PAGES * PAGE_TOKENS
            stored = (each.flatten(0, 1) for each in layout.split(cache.data[block]))
            values, factors = layout.operands(*(each[: longest - first] for each in stored))
            keys, columns = _Parts.of(values), slice(first, first + len(values))
            at_once = _BLOCK_PRODUCTS // (max(len(values), 4 * size) * heads)
            for rows in own[lengths[own] > first].split(at_once):
                vectors = _Parts.of(queries.view(torch.uint8)[rows].view(queries.dtype))
                scores[rows, columns] = _add_heads(vectors.dot(keys), weights[rows]) * factors


def _add_heads(dots: Tensor, weights: Tensor) -> Tensor:
    terms = dots.relu_().mul_(weights[:, :, None])
    while terms.shape[1] > 1:
        terms = torch.add(*terms.chunk(2, 1))
    return terms[:, 0]
