"""The native selection in vectorised torch.

Each score becomes a unique int64 item, an order-preserving key above its position, so the k best
items are one definite set and a partial selection finds it. Only integers are compared, so the
processor's treatment of denormals does not matter.
"""

import numpy as np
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
    scores = request.scores.detach()
    rows, cols = scores.shape
    starts = np.zeros(rows, np.int64)
    if request.row_starts is not None:
        starts += request.row_starts.numpy()
    lengths = cols - starts if request.lengths is None else request.lengths.numpy().clip(min=0)
    starts[lengths == 0] = 0
    ends = starts + lengths
    width = int(ends.max())
    if width < request.k:
        out[:, width:] = -1
    if width == 0:
        return
    step = max(1, _BLOCK_SCORES // width)
    for first in range(0, rows, step):
        block = slice(first, first + step)
        keys = ordered_keys(scores[block, :width])
        if request.keep_first or request.keep_last or lengths[block].min() < width:
            bounds = torch.from_numpy(starts[block, None]), torch.from_numpy(ends[block, None])
            out[block, :width] = _best_in_windows(request, keys, *bounds)
        else:
            out[block, :width] = _best_columns(request, keys).sort().values


def ordered_keys(scores: Tensor) -> Tensor:
    """int32 keys that compare as the scores rank: -0.0 as +0.0, every NaN as one, above +inf."""
    bits = scores.float().view(torch.int32)
    magnitude = bits & 0x7FFFFFFF
    sign = bits >> 31
    return (magnitude ^ sign).sub_(sign).masked_fill_(magnitude >= _NAN_KEY, _NAN_KEY)


def _best_columns(request: Selection, keys: Tensor) -> Tensor:
    width = keys.shape[1]
    preference = torch.arange(width) if request.tie_break == "large" else torch.arange(width, 0, -1)
    items = preference.add(keys, alpha=1 << 32)
    return items.topk(min(request.k, width), sorted=False).indices


def _best_in_windows(request: Selection, keys: Tensor, starts: Tensor, ends: Tensor) -> Tensor:
    width = keys.shape[1]
    columns = torch.arange(width)
    if request.keep_first or request.keep_last:
        forced = (columns < starts + request.keep_first) | (columns >= ends - request.keep_last)
        keys.masked_fill_(forced, _FORCED_KEY)
    keys.masked_fill_((columns < starts) | (columns >= ends), _OUTSIDE_KEY)
    best = _best_columns(request, keys)
    positions = (best - starts).masked_fill_((best < starts) | (best >= ends), width).sort().values
    return positions.masked_fill_(positions == width, -1)
