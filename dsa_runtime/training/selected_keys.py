"""The scores of each row's selected keys, their loss and the gradients, in float32 chunks.

This plain path takes any input on any device, and is the reference for fused_keys.py.
Nothing is kept between the passes: the backward pass gathers and multiplies again. Many rows add
to one key's gradient, and they do so in a fixed order, so that its bits repeat.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

# Floats of scratch. The CPU's stay in its cache; a GPU needs more to hide its launches.
_CPU_SCRATCH, _GPU_SCRATCH = 2**21, 2**27
_SMALL_TENSORS = 24  # floats for each index, in masks, places, scores and a GPU's sort


class Gradients(NamedTuple):
    """The contiguous tensors that a backward pass fills, or None for those that nobody wants."""

    queries: Tensor | None
    keys: Tensor | None
    """float32 sums, `[keys + k, head_size]`. The last k rows take the terms of padding."""
    weights: Tensor | None


class PlainRows(NamedTuple):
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

    def scores(self, out: Tensor | None = None) -> Tensor:
        """float32 `[rows, k]`, with -inf for padding."""
        sums = torch.bmm(self.weights[:, None], self.products)[:, 0]
        sums.masked_fill_(self.padding, -torch.inf)
        return sums if out is None else out.copy_(sums)

    def losses(self, target: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's KL(`target`, softmax of the scores), and whether the row has an index."""
        wanted, logs = self._distributions(target)
        terms = (wanted * (wanted.log() - logs)).masked_fill_(wanted == 0, 0)
        return terms.sum(1), ~self.padding.all(1)

    def loss_gradient(self, target: Tensor, scale: Tensor) -> Tensor:
        """The gradient of `scale` times the losses with respect to the scores; 0 for padding."""
        wanted, logs = self._distributions(target)
        excess = logs.exp_().mul_(wanted.sum(1, keepdim=True)).sub_(wanted)
        return excess.mul_(scale).masked_fill_(self.padding, 0)

    def backpropagate(self, to_scores: Tensor, gradients: Gradients) -> None:
        """Apply the chain rule to the scores' gradient, which is 0 for padding.

        This overwrites the chunk's products and keys.
        """
        to_queries, to_keys, to_weights = gradients
        if to_weights is not None:
            to_weights[self.rows] = torch.bmm(self.products, to_scores[:, :, None])[:, :, 0]
        # The weights are left out here: it is cheaper to apply them to the queries.
        to_products = self.products.sign_().mul_(to_scores[:, None])
        if to_queries is not None:
            to_queries[self.rows] = torch.bmm(to_products, self.keys).mul_(self.weights[:, :, None])
        if to_keys is not None:
            weighted = self.queries * self.weights[:, :, None]
            terms = torch.bmm(to_products.mT, weighted, out=self.keys)
            _add_in_order(to_keys, self.places, terms.flatten(0, 1))

    def _distributions(self, target: Tensor) -> tuple[Tensor, Tensor]:
        """The target, scaled to add up to 1 and 0 for padding, and the prediction's logarithms."""
        wanted = target.float().masked_fill(self.padding, 0)
        if wanted.numel():  # the largest entry is divided out first, or the sum might overflow
            largest = torch.linalg.vector_norm(wanted, torch.inf, dim=1, keepdim=True)
            wanted /= largest.masked_fill_(largest == 0, 1)
        sums = wanted.abs().sum(1, keepdim=True)  # a negative target stays negative, and gives NaN
        return wanted.div_(sums.masked_fill_(sums == 0, 1)), self.scores().log_softmax(1)


def plain_chunks(
    queries: Tensor, keys: Tensor, weights: Tensor, indices: Tensor
) -> Iterator[PlainRows]:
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
        padding = find_padding(indices[own], count)
        places = torch.where(padding, spare, indices[own]).flatten()
        # A padding token's query and weights may be anything, even NaN.
        empty = padding.all(1, keepdim=True)
        own_queries = queries[own].float().masked_fill(empty[:, None], 0)
        own_weights = weights[own].float().masked_fill(empty, 0)
        own_keys, own_products = gathered[: len(padding)], products[: len(padding)]
        torch.index_select(padded, 0, places, out=own_keys.flatten(0, 1))
        torch.bmm(own_queries, own_keys.mT, out=own_products).relu_()
        yield PlainRows(own, padding, places, own_queries, own_keys, own_weights, own_products)


def find_padding(indices: Tensor, count: int) -> Tensor:
    """Where an index names none of the `count` keys."""
    return (indices < 0) | (indices >= count)


def _add_in_order(sums: Tensor, places: Tensor, terms: Tensor) -> None:
    """Add `terms` to `sums[places]` with the one torch call that is deterministic on the device."""
    if sums.is_cpu:
        sums.index_add_(0, places, terms)
    else:
        sums.index_put_((places,), terms, accumulate=True)
