"""`masked_topk`: a selection from logits in which -inf marks what a row may not see."""

import math

import torch
from torch import Tensor

from dsa_runtime.arguments import as_tensor, check_integer, check_tensor
from dsa_runtime.config.limits import MAX_COLUMNS, SCORE_DTYPES
from dsa_runtime.errors import ArgumentError
from dsa_runtime.topk.request import check_rules
from dsa_runtime.topk.select import select_topk
from dsa_runtime.tracing import is_traced
from dsa_runtime.training.triton_support import runs_triton


def masked_topk(logits: Tensor, k: int, *, tie_break: str | None = None) -> Tensor:
    """The best `k` columns of each row that are not -inf. This never waits for a GPU.

    Args:
        logits: `[..., n]`, float32, bfloat16 or float16, with any strides.
        k: from 1 to 8,192. It may be more than `n`.
        tie_break: as in `select_topk`.

    Returns:
        int32 `[..., k]`: columns in ascending order, then -1.
    """
    logits, (k, _, _) = as_tensor("logits", logits), check_rules(k, tie_break, 0, 0)
    if not logits.dim():
        raise ArgumentError("logits must have shape [..., n], got []")
    *batch, columns = check_tensor("logits", logits, SCORE_DTYPES, logits.shape, None).shape
    if not check_integer("the last dimension of logits", columns, 0, MAX_COLUMNS):
        return logits.new_full((*batch, k), -1, dtype=torch.int32)
    scores = logits.detach().reshape(math.prod(batch), columns)
    scores = scores if scores.stride(1) == 1 else scores.contiguous()
    # -inf ranks lowest, so it is taken only by a row that has run out of other columns.
    best = select_topk(scores, None, k, tie_break=tie_break)
    return _drop_masked(scores, best).view(*batch, k)


def _drop_masked(scores: Tensor, best: Tensor) -> Tensor:
    """Each row of `best` without the columns whose score is -inf, in order, and then -1."""
    if not is_traced() and runs_triton(best.device):  # a tracer sees only torch's operators
        from dsa_runtime.training.masked_kernel import drop_masked

        return drop_masked(scores, best)
    dropped = (best < 0) | scores.gather(1, best.clamp(min=0).long()).isneginf()
    places = (~dropped).cumsum(1).masked_fill_(dropped, 0)  # column 0 takes what is dropped
    kept = best.new_full((best.shape[0], best.shape[1] + 1), -1).scatter(1, places, best)
    return kept[:, 1:].contiguous()
