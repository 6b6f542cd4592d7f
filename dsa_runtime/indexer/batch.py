"""`Batch`: the queries, weights, keys and windows of some rows, and their checks."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from dsa_runtime.arguments import FLOAT_DTYPES, check_tensor
from dsa_runtime.cache.paged import PagedKeyCache
from dsa_runtime.cache.windows import Windows, check_windows
from dsa_runtime.errors import ArgumentError


class Batch(NamedTuple):
    queries: Tensor
    weights: Tensor
    cache: PagedKeyCache
    windows: Windows

    def take(self, rows: slice) -> "Batch":
        """Return some of the rows, as views."""
        count = self.queries.shape[0]
        if len(range(count)[rows]) == count:
            return self
        return Batch(self.queries[rows], self.weights[rows], self.cache, self.windows.take(rows))


def check_batch(
    queries: object, weights: object, cache: object, windows: object, device: torch.device
) -> Batch:
    """Refuse wrong arguments. Return tensors that need no gradient, with float32 weights."""
    if not isinstance(cache, PagedKeyCache):
        raise ArgumentError(
            f"cache must be a PagedKeyCache, got {type(cache).__name__}; "
            "PagedKeyCache.wrap takes an engine's tensor"
        )
    if cache.device != device:
        raise ArgumentError(
            f"the cache is on {cache.device}, but the indexer's runtime is on {device}"
        )
    keys = cache.key_format
    shape = "rows", "heads", keys.head_size
    queries = check_tensor("queries", queries, (*FLOAT_DTYPES, keys.query_dtype), shape, device)
    rows, heads, _ = queries.shape
    keys.check_heads(heads)
    if weights is not None:
        weights = check_tensor("weights", weights, FLOAT_DTYPES, [rows, heads], device).detach()
    windows = check_windows(windows, rows, device, cache.pages)
    cache.check_stored(windows)
    return Batch(queries.detach(), float32_weights(weights, queries), cache, windows)


def float32_weights(weights: Any, queries: Any) -> Any:
    """Convert weights to the float32 that scorers take. Leave wrong ones for `check_batch`."""
    if weights is None and isinstance(queries, Tensor):
        return queries.new_ones(queries.shape[:2], dtype=torch.float32)
    if isinstance(weights, Tensor) and weights.dtype in (torch.bfloat16, torch.float16):
        return weights.detach().float()
    return weights
