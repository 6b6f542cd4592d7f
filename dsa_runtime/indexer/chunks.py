"""Scoring a batch a few rows at a time, so that its scores fit a memory budget."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from dsa_runtime.cache.key_format import PAGE_TOKENS, KeyFormat, pages_for
from dsa_runtime.cache.windows import Windows
from dsa_runtime.config.settings import KernelConfig
from dsa_runtime.errors import ConfigError
from dsa_runtime.indexer.batch import Batch
from dsa_runtime.indexer.scorers.base import Scorer, Scoring

# Scratch comes in a few sizes, the budget divided by powers of this, so that torch's allocator
# reuses them and does not keep a block for every length that it has seen.
_SIZE_STEP = 16


class Chunks(NamedTuple):
    """Scores a batch a few rows at a time, in one buffer of at most `budget` bytes."""

    scorer: Scorer
    budget: int
    kernels: KernelConfig

    def _allocate(self, batch: Batch) -> Tensor:
        """float32 scratch for `batch`, with room for at least one row."""
        size, floats = self.budget // 4, _row_floats(batch)
        if floats > size:
            raise ConfigError(
                f"one row of {batch.windows.width} scores needs {4 * floats} bytes, but "
                f"memory_budget is {self.budget}; raise it, or set the windows' max_length"
            )
        size = scratch_floats(self.budget, batch.queries.shape[0] * floats)
        return torch.empty(size, dtype=torch.float32, device=batch.cache.device)

    def score(self, batch: Batch, skip_up_to: int) -> Iterator[tuple[slice, Windows, Tensor]]:
        """Yield rows, their windows and their scores. The next chunk overwrites the scores.

        Those of a window that is no longer than `skip_up_to` may be anything.
        """
        scratch = self._allocate(batch)
        rows, width = batch.queries.shape[0], batch.windows.width
        columns = pages_for(width) * PAGE_TOKENS
        count = -(-rows // (scratch.numel() // _row_floats(batch)))
        at_once, rows_each = -(-rows // count), batch.rows_each
        for first in range(0, rows, at_once):
            part = slice(first, min(first + at_once, rows))
            chunk = batch.take(part)
            scores = scratch.as_strided((part.stop - first, columns), (columns, 1))
            if width > skip_up_to:
                queries, weights = self._quantised(chunk, scratch, scores.numel())
                request = Scoring(
                    queries, weights, chunk.cache, chunk.windows, skip_up_to, rows_each
                )
                scores = self.scorer(request, scores)
            yield part, chunk.windows, scores if columns == width else scores[:, :width]

    def _quantised(self, chunk: Batch, scratch: Tensor, start: int) -> tuple[Tensor, Tensor]:
        """Queries and weights as a scorer takes them: the caller's, or in `scratch[start:]`."""
        queries, weights, cache, _ = chunk
        if chunk.is_quantised and chunk.is_dense:
            return queries, weights.detach()
        into = query_views(chunk, scratch, start)
        if chunk.is_quantised:
            return into[0].copy_(queries.detach()), into[1].copy_(weights.detach())
        cache.key_format.quantise_queries(queries, weights, into, cache.quantisation, self.kernels)
        return into


def scratch_floats(budget: int, wanted: int) -> int:
    """The size to allocate: at least `wanted`, or else the whole budget."""
    size = budget // 4
    while size // _SIZE_STEP >= wanted:
        size //= _SIZE_STEP
    return size


def query_floats(batch: Batch) -> int:
    """The scratch for a row's quantised queries and weights."""
    return batch.queries.shape[1] * (_vector_floats(batch.cache.key_format) + 1)


def query_views(batch: Batch, scratch: Tensor, start: int) -> tuple[Tensor, Tensor]:
    """Room for the quantised queries, and then the weights, from `scratch[start]` on."""
    (rows, heads), keys = batch.weights.shape, batch.cache.key_format
    floats = _vector_floats(keys)
    vectors = scratch.as_strided((rows, heads, floats), (heads * floats, floats, 1), start)
    weights = scratch.as_strided((rows, heads), (heads, 1), start + rows * heads * floats)
    return vectors.view(keys.query_dtype), weights


def _vector_floats(keys: KeyFormat) -> int:
    return keys.head_size * keys.query_dtype.itemsize // 4


def _row_floats(batch: Batch) -> int:
    return pages_for(batch.windows.width) * PAGE_TOKENS + query_floats(batch)
