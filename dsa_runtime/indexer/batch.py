"""One call's checked tensors, and their scoring in chunks under a memory budget."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from dsa_runtime.arguments import FLOAT_DTYPES, check_tensor
from dsa_runtime.cache.fp8 import FP8_KEYS
from dsa_runtime.cache.key_format import PAGE_TOKENS, pages_for
from dsa_runtime.cache.paged import PagedKeyCache
from dsa_runtime.cache.windows import Windows, check_windows
from dsa_runtime.errors import ArgumentError, ConfigError
from dsa_runtime.indexer.scorers.native import Scorer, Scoring
from dsa_runtime.settings.config import KernelConfig

# Scratch comes in a few sizes, the budget divided by powers of this, so that torch's allocator
# reuses them and does not keep a block for every length that it has seen.
_SIZE_STEP = 16


class Batch(NamedTuple):
    queries: Tensor
    weights: Tensor
    cache: PagedKeyCache
    windows: Windows

    def take(self, rows: slice) -> "Batch":
        if len(range(len(self.queries))[rows]) == len(self.queries):
            return self
        return Batch(self.queries[rows], self.weights[rows], self.cache, self.windows.take(rows))


def check_batch(
    queries: object, weights: object, cache: object, windows: object, device: torch.device
) -> Batch:
    if not isinstance(cache, PagedKeyCache):
        raise ArgumentError(
            f"cache must be a PagedKeyCache, got {type(cache).__name__}; "
            "PagedKeyCache.wrap takes an engine's tensor"
        )
    if cache.device != device:
        raise ArgumentError(
            f"the cache is on {cache.device}, but the indexer's runtime is on {device}"
        )
    shape = "rows", "heads", FP8_KEYS.head_size
    queries = check_tensor("queries", queries, (*FLOAT_DTYPES, FP8_KEYS.query_dtype), shape, device)
    rows, heads, _ = queries.shape
    if heads not in FP8_KEYS.head_counts:
        raise ArgumentError(f"queries must have 16, 32 or 64 heads, got {heads}")
    weights = check_tensor("weights", weights, FLOAT_DTYPES, [rows, heads], device)
    return Batch(queries, weights, cache, check_windows(windows, rows, device, cache.pages))


class Chunks(NamedTuple):
    """Scores a batch a few rows at a time, in one buffer of at most `budget` bytes."""

    scorer: Scorer
    budget: int
    kernels: KernelConfig

    def allocate(self, batch: Batch) -> Tensor:
        """float32 scratch for `batch`, with room for at least one row."""
        size, floats = self.budget // 4, _row_floats(batch)
        if floats > size:
            raise ConfigError(
                f"one row of {batch.windows.width} scores needs {4 * floats} bytes, but "
                f"memory_budget is {self.budget}; raise it, or set the windows' max_length"
            )
        while size // _SIZE_STEP >= batch.queries.shape[0] * floats:
            size //= _SIZE_STEP
        return torch.empty(size, dtype=torch.float32, device=batch.cache.device)

    def score(
        self, batch: Batch, scratch: Tensor, skip_up_to: int
    ) -> Iterator[tuple[slice, Windows, Tensor]]:
        """Yield rows, their windows and their scores. The next chunk overwrites the scores."""
        rows, width = batch.queries.shape[0], batch.windows.width
        columns = pages_for(width) * PAGE_TOKENS
        count = -(-rows // (scratch.numel() // _row_floats(batch)))
        at_once, rows_each = -(-rows // count), _rows_each(batch.windows)
        for first in range(0, rows, at_once):
            part = slice(first, min(first + at_once, rows))
            chunk = batch.take(part)
            scores = scratch.as_strided((part.stop - first, columns), (columns, 1))
            queries, weights = self._quantised(chunk, scratch, scores.numel())
            request = Scoring(
                queries, weights, chunk.cache.data, chunk.windows, skip_up_to, rows_each
            )
            yield part, chunk.windows, self.scorer(request, scores)[:, :width]

    def _quantised(self, chunk: Batch, scratch: Tensor, start: int) -> tuple[Tensor, Tensor]:
        """Contiguous FP8 queries and float32 weights: the caller's, or in `scratch[start:]`."""
        queries, weights = chunk.queries, chunk.weights
        given = queries.dtype == FP8_KEYS.query_dtype
        if given and weights.dtype == torch.float32 and _dense(queries) and _dense(weights):
            return queries, weights.detach()
        (rows, heads), floats = weights.shape, FP8_KEYS.head_size // 4
        into = (
            scratch.as_strided((rows, heads, floats), (heads * floats, floats, 1), start).view(
                FP8_KEYS.query_dtype
            ),
            scratch.as_strided((rows, heads), (heads, 1), start + rows * heads * floats),
        )
        if given:
            return into[0].copy_(queries.detach()), into[1].copy_(weights.detach())
        FP8_KEYS.quantise_queries(queries, weights, into, chunk.cache.quantisation, self.kernels)
        return into


def _row_floats(batch: Batch) -> int:
    """The scratch for a row's scores, quantised queries and weights."""
    heads = batch.queries.shape[1]
    return pages_for(batch.windows.width) * PAGE_TOKENS + heads * (FP8_KEYS.head_size // 4 + 1)


def _dense(values: Tensor) -> bool:
    return values.is_contiguous() and values.data_ptr() % 16 == 0


def _rows_each(windows: Windows) -> int:
    """Rows a sequence, if the shapes suggest that all have the same; otherwise 0."""
    if windows.table_rows is None:
        return 1
    each, rest = divmod(len(windows.lengths), max(len(windows.page_table), 1))
    return 0 if rest else each
