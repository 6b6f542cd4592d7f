"""Triton kernels for the scores of selected keys and for their gradients.

In three of the kernels, a program works on one query row. It gathers its keys a tile at a time, and
multiplies them with its heads on tensor cores, adding in float32. With `g` as the scores' gradient,
and `active[j, h]` as 1 where the product of key j and head h is positive and 0 elsewhere:

    sums[h]           = sum over j of active[j, h] * g[j] * key[j]
    query's gradient  = weight[h] * sums[h]
    weight's gradient = query[h] . sums[h]
    key's gradient   += g[j] * (sum over h of active[j, h] * weight[h] * query[h])

Many rows add to one key's gradient, and atomic additions would do so in another order each time.
Therefore `write_key_terms` stores every term, and `add_key_terms` adds each key's terms in order.

Gradients may lie far outside float16's range. Whatever is rounded to 16 bits is first scaled by a
power of two for its row, which is exact, and the result is scaled back in float32.

All tensors are contiguous. `HEAD_TILE` is `HEADS` rounded up to a size that tensor cores take.
"""

# mypy: allow-untyped-decorators

import triton
import triton.language as tl


@triton.jit
def _load_heads(
    queries: tl.tensor,
    weights: tl.tensor,
    row: tl.tensor,
    HEADS: tl.constexpr,
    HEAD_TILE: tl.constexpr,
    SIZE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """A row's `[HEAD_TILE, SIZE]` query and its float32 weights. The added heads are zeros."""
    heads = tl.arange(0, HEAD_TILE)
    places, real = row * HEADS + heads, heads < HEADS
    query = tl.load(queries + places[:, None] * SIZE + tl.arange(0, SIZE), real[:, None], 0.0)
    return query, tl.load(weights + places, real, 0.0).to(tl.float32)


@triton.jit
def _gather_keys(
    keys: tl.tensor,
    count: tl.tensor,
    row_indices: tl.tensor,
    columns: tl.tensor,
    k: tl.tensor,
    SIZE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The keys that a row selects in `columns`, with zeros for padding, and which are real."""
    indices = tl.load(row_indices + columns, columns < k, -1)
    real = (indices >= 0) & (indices < count)
    places = indices.to(tl.int64)[:, None] * SIZE + tl.arange(0, SIZE)
    return tl.load(keys + places, real[:, None], 0.0), real


@triton.jit
def _float16_scale(largest: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The power of two that brings the float32 `largest` to just under 2**15, and its inverse."""
    exponent = tl.maximum((largest.to(tl.int32, bitcast=True) >> 23 & 255) - 14, 1)
    scale = ((254 - exponent) << 23).to(tl.float32, bitcast=True)
    return scale, (exponent << 23).to(tl.float32, bitcast=True)


@triton.jit(do_not_specialize=["count"])
def write_scores(
    queries: tl.tensor,
    keys: tl.tensor,
    weights: tl.tensor,
    indices: tl.tensor,
    count: tl.tensor,
    k: tl.tensor,
    scores: tl.tensor,
    HEADS: tl.constexpr,
    HEAD_TILE: tl.constexpr,
    SIZE: tl.constexpr,
    KEY_TILE: tl.constexpr,
) -> None:
    """Write a row's scores, with -inf for padding."""
    row = tl.program_id(0).to(tl.int64)
    query, weight = _load_heads(queries, weights, row, HEADS, HEAD_TILE, SIZE)
    for first in range(0, k, KEY_TILE):
        columns = first + tl.arange(0, KEY_TILE)
        tile, real = _gather_keys(keys, count, indices + row * k, columns, k, SIZE)
        products = tl.maximum(tl.dot(tile, tl.trans(query)), 0.0, tl.PropagateNan.ALL)
        sums = tl.sum(products * weight[None, :], 1)
        tl.store(scores + row * k + columns, tl.where(real, sums, float("-inf")), columns < k)


@triton.jit(do_not_specialize=["count"])
def write_row_gradients(
    queries: tl.tensor,
    keys: tl.tensor,
    weights: tl.tensor,
    indices: tl.tensor,
    count: tl.tensor,
    k: tl.tensor,
    to_scores: tl.tensor,
    largest_to_scores: tl.tensor,
    to_queries: tl.tensor,
    to_weights: tl.tensor,
    HEADS: tl.constexpr,
    HEAD_TILE: tl.constexpr,
    SIZE: tl.constexpr,
    KEY_TILE: tl.constexpr,
) -> None:
    """Write the gradients of a row's query and weights. `to_scores` is 0 for padding."""
    row = tl.program_id(0).to(tl.int64)
    query, weight = _load_heads(queries, weights, row, HEADS, HEAD_TILE, SIZE)
    largest = tl.load(largest_to_scores + row)
    scale, inverse = _float16_scale(largest)
    sums = tl.zeros((HEAD_TILE, SIZE), tl.float32)
    for first in range(0, k, KEY_TILE):
        columns = first + tl.arange(0, KEY_TILE)
        tile, _ = _gather_keys(keys, count, indices + row * k, columns, k, SIZE)
        active = (tl.dot(query, tl.trans(tile)) > 0).to(tile.dtype)
        # A softmax's gradient adds up to 0, so whatever the keys have in common cancels. One
        # 16-bit number would be too coarse for what remains: the gradient is split into two.
        gradient = tl.load(to_scores + row * k + columns, columns < k, 0.0) * scale
        high = gradient.to(tile.dtype)
        low = (gradient - high.to(tl.float32)).to(tile.dtype)
        sums = tl.dot(active * high[None, :], tile, sums)
        sums = tl.dot(active * low[None, :], tile, sums)
    sums *= inverse
    # A padding token's query and weights may be anything, even NaN.
    to_query = tl.where(largest == 0, 0.0, sums * weight[:, None])
    to_weight = tl.where(largest == 0, 0.0, tl.sum(sums * query.to(tl.float32), 1))
    heads = tl.arange(0, HEAD_TILE)
    places, real = row * HEADS + heads, heads < HEADS
    tl.store(to_queries + places[:, None] * SIZE + tl.arange(0, SIZE), to_query, real[:, None])
    tl.store(to_weights + places, to_weight, real)


@triton.jit(do_not_specialize=["count"])
def write_key_terms(
    queries: tl.tensor,
    keys: tl.tensor,
    weights: tl.tensor,
    indices: tl.tensor,
    count: tl.tensor,
    k: tl.tensor,
    to_scores: tl.tensor,
    terms: tl.tensor,
    factors: tl.tensor,
    HEADS: tl.constexpr,
    HEAD_TILE: tl.constexpr,
    SIZE: tl.constexpr,
    KEY_TILE: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Write what a row adds to each of its keys' gradients: float16 terms and float32 factors."""
    row = tl.program_id(0).to(tl.int64)
    query, weight = _load_heads(queries, weights, row, HEADS, HEAD_TILE, SIZE)
    weighted = query.to(tl.float32) * weight[:, None]
    scale, inverse = _float16_scale(tl.sum(tl.max(tl.abs(weighted), 1), 0))  # no term is larger
    scaled = (weighted * scale).to(tl.float16)
    start = tl.program_id(1) * COLUMNS
    for first in range(start, tl.minimum(start + COLUMNS, k), KEY_TILE):
        columns = first + tl.arange(0, KEY_TILE)
        tile, real = _gather_keys(keys, count, indices + row * k, columns, k, SIZE)
        active = (tl.dot(tile, tl.trans(query)) > 0).to(tl.float16)
        places = row * k + columns
        term = tl.dot(active, scaled).to(tl.float16)
        tl.store(terms + places[:, None] * SIZE + tl.arange(0, SIZE), term, real[:, None])
        tl.store(factors + places, tl.load(to_scores + places, columns < k) * inverse, columns < k)


@triton.jit
def add_key_terms(
    terms: tl.tensor,
    factors: tl.tensor,
    order: tl.tensor,
    edges: tl.tensor,
    to_keys: tl.tensor,
    SIZE: tl.constexpr,
    TERM_TILE: tl.constexpr,
) -> None:
    """Add the terms that `order[edges[key]:edges[key + 1]]` lists to one key's gradient."""
    key = tl.program_id(0).to(tl.int64)
    start, end = tl.load(edges + key), tl.load(edges + key + 1)
    if start < end:
        gradient = to_keys + key * SIZE + tl.arange(0, SIZE)
        total = tl.load(gradient)
        for first in range(start, end, TERM_TILE):
            listed = first + tl.arange(0, TERM_TILE)
            real = listed < end
            places = tl.load(order + listed, real, 0)
            term = tl.load(terms + places[:, None] * SIZE + tl.arange(0, SIZE), real[:, None], 0.0)
            total += tl.sum(term.to(tl.float32) * tl.load(factors + places, real, 0.0)[:, None], 0)
        tl.store(gradient, total)
