"""Scoring a batch a few rows at a time, so that its scores fit a memory budget."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from dsa_runtime.cache.key_format import PAGE_TOKENS, KeyFormat, pages_for
from dsa_runtime.cache.windows import Windows
from dsa_runtime.errors import ConfigError
from dsa_runtime.indexer.batch import Batch
from dsa_runtime.indexer.scorers.base import Scorer, Scoring
from dsa_runtime.settings.config import KernelConfig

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
        while size // _SIZE_STEP >= batch.queries.shape[0] * floats:
            size //= _SIZE_STEP
        return torch.empty(size, dtype=torch.float32, device=batch.cache.device)

    def score(self, batch: Batch, skip_up_to: int) -> Iterator[tuple[slice, Windows, Tensor]]:
        """Yield rows, their windows and their scores. The next chunk overwrites the scores.

        Those of a window that is no longer than `skip_up_to` may be anything.
        """
        scratch = self._allocate(batch)
        rows, width = batch.queries.shape[0], batch.windows.width
        columns = pages_for(width) * PAGE_TOKENS
        count = -(-rows // (scratch.numel() // _row_floats(batch)))
        at_once, rows_each = -(-rows // count), _rows_each(batch.windows)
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
        dtype = cache.key_format.query_dtype
        given = queries.dtype == dtype
        if given and weights.dtype == torch.float32 and _dense(queries) and _dense(weights):
            return queries, weights.detach()
        (rows, heads), floats = weights.shape, _query_floats(cache.key_format)
        vectors = scratch.as_strided((rows, heads, floats), (heads * floats, floats, 1), start)
        into = (
            vectors.view(dtype),
            scratch.as_strided((rows, heads), (heads, 1), start + rows * heads * floats),
        )
        if given:
            return into[0].copy_(queries.detach()), into[1].copy_(weights.detach())
        cache.key_format.quantise_queries(queries, weights, into, cache.quantisation, self.kernels)
        return into


def _query_floats(keys: KeyFormat) -> int:
    return keys.head_size * keys.query_dtype.itemsize // 4


def _row_floats(batch: Batch) -> int:
    """The scratch for a row's scores, quantised queries and weights."""
    heads, floats = batch.queries.shape[1], _query_floats(batch.cache.key_format)
    return pages_for(batch.windows.width) * PAGE_TOKENS + heads * (floats + 1)


def _dense(values: Tensor) -> bool:
    return values.is_contiguous() and values.data_ptr() % 16 == 0


def _rows_each(windows: Windows) -> int:
    """Rows a sequence, if the shapes suggest that all have the same; otherwise 0."""
    if windows.table_rows is None:
        return 1
    each, rest = divmod(len(windows.lengths), max(len(windows.page_table), 1))
    return 0 if rest else each
