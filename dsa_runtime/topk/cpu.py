"""The native selection in vectorised torch.

Each score becomes a unique int64 item, an order-preserving key above its position, so the k best
items are one definite set and a partial selection finds it. Only integers are compared, so the
processor's treatment of denormals does not matter.
"""

import torch
from torch import Tensor

from dsa_runtime.topk.request import Selection

# Scores handled at once. Their items take 8 MB: more saves calls but falls out of cache.
_BLOCK_SCORES = 1 << 20
_NAN_KEY = 0x7F800001
_FORCED_KEY = _NAN_KEY + 1
_OUTSIDE_KEY = -(2**31)


def select_positions(request: Selection, out: Tensor) -> None:
    """Write the unmapped positions of a request whose windows lie inside their rows."""
    rows, cols = request.scores.shape
    starts = torch.zeros(rows, dtype=torch.int64)
    if request.row_starts is not None:
        starts = request.row_starts.long()
    lengths = cols - starts if request.lengths is None else request.lengths.long().clamp(min=0)
    starts = starts.masked_fill(lengths == 0, 0)
    out.fill_(-1)
    width = int((starts + lengths).max())
    if width == 0:
        return
    step = max(1, _BLOCK_SCORES // width)
    for first in range(0, rows, step):
        block = slice(first, first + step)
        scores = request.scores[block, :width].detach()
        chosen = _select_block(request, scores, starts[block, None], lengths[block, None])
        out[block, : chosen.shape[1]] = chosen


def ordered_keys(scores: Tensor) -> Tensor:
    """int32 keys that compare as the scores rank: -0.0 as +0.0, every NaN as one, above +inf."""
    bits = scores.float().view(torch.int32)
    magnitude = bits & 0x7FFFFFFF
    sign = bits >> 31
    return (magnitude ^ sign).sub_(sign).masked_fill_(magnitude >= _NAN_KEY, _NAN_KEY)


def _select_block(request: Selection, scores: Tensor, starts: Tensor, lengths: Tensor) -> Tensor:
    width = scores.shape[1]
    columns = torch.arange(width)
    ends = starts + lengths
    keys = ordered_keys(scores)
    if request.keep_first or request.keep_last:
        forced = (columns < starts + request.keep_first) | (columns >= ends - request.keep_last)
        keys.masked_fill_(forced, _FORCED_KEY)
    if int(lengths.min()) < width:
        keys.masked_fill_((columns < starts) | (columns >= ends), _OUTSIDE_KEY)
    preference = columns if request.tie_break == "large" else width - columns
    items = keys.long().bitwise_left_shift_(32).bitwise_or_(preference)
    positions = items.topk(min(request.k, width), sorted=False).indices - starts
    positions.masked_fill_((positions < 0) | (positions >= lengths), width)
    positions = positions.sort().values
    return positions.masked_fill_(positions == width, -1)
