"""The native selection on the CPU, in NumPy, whose partition and sort use vector instructions.

Each score becomes an int64, whose high half is the score's order-preserving radix key and whose low
half is its position. No two of these are equal, so the best k are one definite set, which a
partition finds. Only integers are compared, so it does not matter how the CPU treats denormals.
"""

from typing import TypeVar

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from dsa_runtime.topk.request import Selection

# The number of scores that are handled at once. More saves NumPy calls, but overflows the cache.
_BLOCK_SCORES = 1 << 16
_NAN_KEY = 0x7F800001
_FORCED_KEY = _NAN_KEY + 1
_OUTSIDE_KEY = -(2**31)

_Int32s = NDArray[np.int32]
_Int64s = NDArray[np.int64]
_Bits = TypeVar("_Bits", _Int32s, Tensor)


def select_positions(request: Selection, out: Tensor) -> None:
    """Write the unmapped positions of a request whose windows lie inside their rows."""
    scores, positions = request.scores.detach(), out.numpy()
    rows, cols = scores.shape
    starts = np.zeros(rows, np.int64)
    if request.row_starts is not None:
        starts += request.row_starts.numpy()
    lengths = cols - starts if request.lengths is None else np.maximum(request.lengths.numpy(), 0)
    starts[lengths == 0] = 0
    ends = starts + lengths
    width = int(ends.max())
    positions[:, width:] = -1
    if width == 0:
        return
    step = max(1, _BLOCK_SCORES // width)
    for first in range(0, rows, step):
        block = slice(first, first + step)
        keys = ordered_keys(scores[block, :width].float().numpy().view(np.int32))
        if request.keep_first or request.keep_last or lengths[block].min() < width:
            best = _best_in_windows(request, keys, starts[block, None], ends[block, None])
        else:
            best = np.sort(_best_columns(request, keys))
        positions[block, :width] = best


def ordered_keys(bits: _Bits) -> _Bits:
    """Convert float32 scores, viewed as int32, to signed order-preserving radix keys.

    -0.0 ranks as +0.0, and every NaN as one value above +inf.
    """
    magnitude = bits & 0x7FFFFFFF
    sign = bits >> 31
    keys = (magnitude ^ sign) - sign
    keys[magnitude >= _NAN_KEY] = _NAN_KEY
    return keys


def _best_columns(request: Selection, keys: _Int32s) -> _Int32s:
    width = keys.shape[1]
    flip = np.int32(0 if request.tie_break == "large" else 0x7FFFFFFF)  # reverses the positions
    items = keys.astype(np.int64)
    items <<= 32
    items |= np.arange(width, dtype=np.int32) ^ flip
    if worse := max(width - request.k, 0):
        items.partition(worse)
    return items[:, worse:].astype(np.int32) ^ flip


def _best_in_windows(request: Selection, keys: _Int32s, starts: _Int64s, ends: _Int64s) -> _Int64s:
    width = keys.shape[1]
    columns = np.arange(width)
    if request.keep_first or request.keep_last:
        forced = (columns < starts + request.keep_first) | (columns >= ends - request.keep_last)
        keys[forced] = _FORCED_KEY
    keys[(columns < starts) | (columns >= ends)] = _OUTSIDE_KEY
    best = _best_columns(request, keys)
    positions = np.sort(np.where((best < starts) | (best >= ends), width, best - starts))
    positions[positions == width] = -1
    return positions
