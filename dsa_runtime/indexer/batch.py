"""One call's checked tensors, and their scoring in chunks under a memory budget."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from dsa_runtime.config import KernelConfig
from dsa_runtime.errors import ArgumentError, ConfigError
from dsa_runtime.indexer.cache import PagedKeyCache
from dsa_runtime.indexer.checks import FLOAT_DTYPES, check_tensor
from dsa_runtime.indexer.layout import FP8, HEAD_COUNTS, HEAD_SIZE, PAGE_TOKENS, pages_for
from dsa_runtime.indexer.quantise import quantise_queries
from dsa_runtime.indexer.scorer import Scorer, Scoring
from dsa_runtime.indexer.windows import Windows, check_windows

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
    shape = "rows", "heads", HEAD_SIZE
    queries = check_tensor("queries", queries, (*FLOAT_DTYPES, FP8), shape, device)
    rows, heads, _ = queries.shape
    if heads not in HEAD_COUNTS:
        raise ArgumentError(f"queries must have 16, 32 or 64 heads, got {heads}")
    weights = check_tensor("weights", weights, FLOAT_DTYPES, [rows, heads], device)
    return Batch(queries, weights, cache, check_windows(windows, rows, device, cache.pages))


class Chunks(NamedTuple):
    """Scores a batch a few rows at a time, in one buffer of at most `budget` bytes."""

    scorer: Scorer
    budget: int
    kernels: KernelConfig

    def score(self, batch: Batch, skip_up_to: int) -> Iterator[tuple[slice, Windows, Tensor]]:
        """Yield rows, their windows and their scores. The next chunk overwrites the scores."""
        rows, heads, _ = batch.queries.shape
        width = batch.windows.width
        columns = pages_for(width) * PAGE_TOKENS
        row_bytes = 4 * columns + heads * (HEAD_SIZE + 4)
        if row_bytes > self.budget:
            raise ConfigError(
                f"one row of {width} scores needs {row_bytes} bytes, but memory_budget is "
                f"{self.budget}; raise it, or set the windows' max_length"
            )
        at_once = -(-rows // -(-rows // (self.budget // row_bytes)))  # equal chunks
        scratch = self._allocate(at_once * row_bytes, batch.cache.device)
        scores = scratch[: at_once * columns * 4].view(torch.float32).view(at_once, columns)
        spare = scratch[at_once * columns * 4 :]
        rows_each = _rows_each(batch.windows)
        for first in range(0, rows, at_once):
            part = slice(first, min(first + at_once, rows))
            chunk = batch.take(part)
            queries, weights = self._quantised(chunk, spare)
            request = Scoring(
                queries, weights, chunk.cache.data, chunk.windows, skip_up_to, rows_each
            )
            yield part, chunk.windows, self.scorer(request, scores[: len(queries)])[:, :width]

    def _allocate(self, needed: int, device: torch.device) -> Tensor:
        size = self.budget
        while size // _SIZE_STEP >= needed:
            size //= _SIZE_STEP
        return torch.empty(size, dtype=torch.uint8, device=device)

    def _quantised(self, chunk: Batch, spare: Tensor) -> tuple[Tensor, Tensor]:
        """Contiguous FP8 queries and float32 weights: the caller's own, or written to `spare`."""
        queries, weights = chunk.queries, chunk.weights
        given = queries.dtype == FP8
        if given and weights.dtype == torch.float32 and _dense(queries) and _dense(weights):
            return queries, weights.detach()
        size = queries.numel()
        into = (
            spare[:size].view(FP8).view(queries.shape),
            spare[size : size + 4 * weights.numel()].view(torch.float32).view(weights.shape),
        )
        if given:
            return into[0].copy_(queries.detach()), into[1].copy_(weights.detach())
        quantise_queries(queries, weights, into, chunk.cache.quantisation, self.kernels)
        return into


def _dense(values: Tensor) -> bool:
    return values.is_contiguous() and values.data_ptr() % 16 == 0


def _rows_each(windows: Windows) -> int:
    """Rows a sequence, if the shapes suggest that all have the same; otherwise 0."""
    if windows.table_rows is None:
        return 1
    each, rest = divmod(len(windows.lengths), max(len(windows.page_table), 1))
    return 0 if rest else each
