"""The Triton kernel with which `masked_topk` drops the selected columns whose logit is -inf."""

# mypy: allow-untyped-decorators

import torch
import triton
import triton.language as tl
from torch import Tensor

from dsa_runtime.training.triton_support import OPTIONS

_COLUMNS_A_WARP = 512  # with fewer, a row takes more warps, and their prefix sum more steps


def drop_masked(scores: Tensor, best: Tensor) -> Tensor:
    """Each row of the contiguous `best` without its -inf columns, in order, and then -1."""
    (rows, k), kept = best.shape, torch.empty_like(best)
    tile = triton.next_power_of_2(k)
    warps = max(tile // _COLUMNS_A_WARP, 1)
    with torch.cuda.device_of(best):
        _drop_masked[(rows,)](
            scores, scores.stride(0), best, kept, k, tile, num_warps=warps, **OPTIONS
        )
    return kept


@triton.jit(do_not_specialize=["row_stride"])
def _drop_masked(
    scores: tl.tensor,
    row_stride: tl.tensor,
    best: tl.tensor,
    kept: tl.tensor,
    k: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    row, places = tl.program_id(0).to(tl.int64), tl.arange(0, TILE)
    columns = tl.load(best + row * k + places, places < k, -1)
    logits = tl.load(scores + row * row_stride + columns, columns >= 0, float("-inf"))
    stays = logits.to(tl.float32) != float("-inf")
    staying = tl.cumsum(stays.to(tl.int32), 0)
    # The dropped columns fill the row from its end, so that each place is written once.
    moved = tl.where(stays, staying - 1, k - 1 - (places - staying))
    tl.store(kept + row * k + moved, tl.where(stays, columns, -1), places < k)
