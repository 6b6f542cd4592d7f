"""The scores of each row's selected keys and their gradients, a few rows at a time, in float32.

Nothing is kept between the passes: the backward pass gathers and multiplies again. Many rows add
to one key's gradient, and they do so in a fixed order, so that its bits repeat.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

# Floats of scratch. The CPU's stay in its cache; a GPU needs more to hide its launches.
_CPU_SCRATCH, _GPU_SCRATCH = 2**21, 2**27
_SMALL_TENSORS = 24  # floats for each index, in masks, places, scores and a GPU's sort


class ScoredRows(NamedTuple):
    """A chunk of rows, scored except for the sum over heads. Padding has a key of zeros."""

    rows: slice
    padding: Tensor
    """bool `[rows, k]`."""
    places: Tensor
    """int64 `[rows * k]`, into the padded keys."""
    queries: Tensor
    keys: Tensor
    """`[rows, k, head_size]`."""
    weights: Tensor
    products: Tensor
    """`[rows, heads, k]`, after the relu."""

    def scores(self) -> Tensor:
        """`[rows, k]`, with -inf for padding."""
        sums = torch.bmm(self.weights[:, None], self.products)[:, 0]
        return sums.masked_fill_(self.padding, -torch.inf)


def score_rows(
    queries: Tensor, keys: Tensor, weights: Tensor, indices: Tensor
) -> Iterator[ScoredRows]:
    """Score chunk by chunk, in buffers that each chunk reuses. An index of no key is padding."""
    (rows, heads, size), k, count = queries.shape, indices.shape[1], len(keys)
    # Each column has its own zero key for padding. One shared key would be slow, because a single
    # GPU warp adds up all the terms of one key's gradient.
    padded = torch.cat([keys.float(), keys.new_zeros(k, size, dtype=torch.float32)])
    spare = torch.arange(count, count + k, device=keys.device)
    row_floats = k * (size + heads + _SMALL_TENSORS) + 4 * heads * size + 1
    step = max((_CPU_SCRATCH if keys.is_cpu else _GPU_SCRATCH) // row_floats, 1)
    gathered, products = (
        padded.new_empty(min(step, rows), *each) for each in ((k, size), (heads, k))
    )
    for first in range(0, rows, step):
        own = slice(first, first + step)
        padding = (indices[own] < 0) | (indices[own] >= count)
        places = torch.where(padding, spare, indices[own]).flatten()
        # A padding token's query and weights may be anything, even NaN.
        empty = padding.all(1, keepdim=True)
        own_queries = queries[own].float().masked_fill(empty[:, None], 0)
        own_weights = weights[own].float().masked_fill(empty, 0)
        own_keys, own_products = gathered[: len(padding)], products[: len(padding)]
        torch.index_select(padded, 0, places, out=own_keys.flatten(0, 1))
        torch.bmm(own_queries, own_keys.mT, out=own_products).relu_()
        yield ScoredRows(own, padding, places, own_queries, own_keys, own_weights, own_products)


def backpropagate(
    inputs: Sequence[Tensor], wanted: Sequence[bool], of_scores: Callable[[ScoredRows], Tensor]
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """The `wanted` gradients of the queries, keys and weights, by the chain rule.

    `inputs` are the arguments of `score_rows`, and `of_scores` gives a chunk's scores' gradient.
    """
    queries, keys, weights, indices = inputs
    count, size = keys.shape
    to_queries = torch.empty_like(queries) if wanted[0] else None
    padded_shape = count + indices.shape[1], size
    to_keys = keys.new_zeros(padded_shape, dtype=torch.float32) if wanted[1] else None
    to_weights = torch.empty_like(weights) if wanted[2] else None
    for part in score_rows(*inputs):
        to_scores = of_scores(part).masked_fill(part.padding, 0)
        if to_weights is not None:
            to_weights[part.rows] = torch.bmm(part.products, to_scores[:, :, None])[:, :, 0]
        # The weights are left out here: it is cheaper to apply them to the queries.
        to_products = part.products.sign_().mul_(to_scores[:, None])
        if to_queries is not None:
            to_queries[part.rows] = torch.bmm(to_products, part.keys).mul_(part.weights[:, :, None])
        if to_keys is not None:
            weighted = part.queries * part.weights[:, :, None]
            terms = torch.bmm(to_products.mT, weighted, out=part.keys)
            _add_in_order(to_keys, part.places, terms.flatten(0, 1))
    return to_queries, None if to_keys is None else to_keys[:count].to(keys.dtype), to_weights


def _add_in_order(sums: Tensor, places: Tensor, terms: Tensor) -> None:
    """Add `terms` to `sums[places]` with the one torch call that is deterministic on the device."""
    if sums.is_cpu:
        sums.index_add_(0, places, terms)
    else:
        sums.index_put_((places,), terms, accumulate=True)
