"""The Triton kernel for a row's KL divergence from the softmax of its scores, or its gradient.

`PlainRows.losses` and `PlainRows.loss_gradient` are the reference. A program reads its row three
times, mostly from the cache, so that k has no limit. All tensors are contiguous.
"""

# mypy: allow-untyped-decorators

import triton
import triton.language as tl

_SMALLEST_NORMAL = tl.constexpr(2.0**-126)  # Triton's logarithm takes smaller numbers for 0


@triton.jit
def _load_columns(
    row_scores: tl.tensor,
    row_target: tl.tensor,
    row_indices: tl.tensor,
    count: tl.tensor,
    k: tl.tensor,
    columns: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The scores, the float32 target with 0 for padding, and which columns are not padding."""
    indices = tl.load(row_indices + columns, columns < k, -1)
    real = (indices >= 0) & (indices < count)
    wanted = tl.where(real, tl.load(row_target + columns, columns < k).to(tl.float32), 0.0)
    return tl.load(row_scores + columns, columns < k, float("-inf")), wanted, real


@triton.jit(do_not_specialize=["count"])
def write_divergence(
    scores: tl.tensor,
    target: tl.tensor,
    indices: tl.tensor,
    count: tl.tensor,
    k: tl.tensor,
    losses: tl.tensor,
    filled: tl.tensor,
    scale: tl.tensor,
    to_scores: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    """Write a row's loss to `losses`, and whether it has an index to `filled`.

    If `scale` is not None, write the gradient of `scale` times the loss to `to_scores` instead.
    """
    row, tile = tl.program_id(0).to(tl.int64), tl.arange(0, TILE)
    scores, target, indices = scores + row * k, target + row * k, indices + row * k

    # Phase 1: find the largest score and target, which keep the sums from overflowing.
    best, largest, reals = float("-inf"), 0.0, 0
    for first in range(0, k, TILE):
        found, wanted, real = _load_columns(scores, target, indices, count, k, first + tile)
        best = tl.maximum(best, tl.max(found, 0))
        largest = tl.maximum(largest, tl.max(tl.abs(wanted), 0))
        reals += tl.sum(real.to(tl.int32), 0)
    largest = tl.where(largest == 0, 1.0, largest)

    # Phase 2: add up both distributions.
    partition, total, signed_total = 0.0, 0.0, 0.0
    for first in range(0, k, TILE):
        found, wanted, real = _load_columns(scores, target, indices, count, k, first + tile)
        partition += tl.sum(tl.exp(found - best), 0)
        total += tl.sum(tl.abs(wanted / largest), 0)
        signed_total += tl.sum(wanted / largest, 0)
    total = tl.where(total == 0, 1.0, total)

    # Phase 3: compare them.
    loss = 0.0
    for first in range(0, k, TILE):
        found, wanted, real = _load_columns(scores, target, indices, count, k, first + tile)
        wanted = wanted / largest / total
        if scale is None:
            logs = tl.where(wanted > 0, tl.log(tl.maximum(wanted, _SMALLEST_NORMAL)), float("nan"))
            terms = wanted * (logs - (found - best - tl.log(partition)))
            loss += tl.sum(tl.where(wanted == 0, 0.0, terms), 0)
        else:
            excess = tl.exp(found - best) / partition * (signed_total / total) - wanted
            gradient = tl.where(real, excess * tl.load(scale), 0.0)
            tl.store(to_scores + row * k + first + tile, gradient, first + tile < k)
    if scale is None:
        tl.store(losses + row, loss)
        tl.store(filled + row, reals > 0)
