"""The `indexer` model on each rank: stores keys in the slots that rank 0 names, and selects."""

from typing import Any

import torch
from torch import Tensor

from dsa_runtime.cache.fp8 import FP8_KEYS
from dsa_runtime.cache.key_format import pages_for
from dsa_runtime.cache.paged import PagedKeyCache
from dsa_runtime.cache.windows import Windows
from dsa_runtime.indexer.indexer import Indexer
from dsa_runtime.service.abilities import Abilities
from dsa_runtime.service.config import MIB
from dsa_runtime.service.dispatch.executor import Executor, Inputs

# Scores in flight. One row of the longest sequence fits, and so does the default largest graph.
_SCRATCH_BYTES = 128 * MIB


class IndexerExecutor(Executor):
    """Only ranks that score have a cache.

    A command's `per_row` holds, for each token, its slot, its window's length and its row of
    `page_table`.
    """

    def warm_up(self, abilities: Abilities) -> None:
        runtime, config = self.runtime, self.config
        self._indexer = Indexer(runtime, abilities.usual_k, memory_budget=_SCRATCH_BYTES)
        self._cache: PagedKeyCache | None = None
        if runtime.needs_scores:
            self._cache = PagedKeyCache(
                config.cache_pages,
                runtime.device,
                scale_format=config.scale_format,
                kernels=runtime.config.kernels,
            )
        for heads in FP8_KEYS.head_counts if abilities.has_graphs else ():
            self.capture(f"{heads} heads", self._empty(heads) if runtime.needs_scores else {})

    def store(self, inputs: Inputs) -> None:
        if self._cache is not None:
            self._cache.store(inputs["keys"], inputs["per_row"][0])

    def select(self, inputs: Inputs, out: Tensor, columns: int, options: dict[str, Any]) -> Tensor:
        windows = None
        if inputs:
            _, lengths, table_rows = inputs["per_row"]
            windows = Windows(inputs["page_table"], lengths, table_rows, columns)
        queries, weights = inputs.get("queries"), inputs.get("weights")
        return self._indexer.select(
            queries, weights, self._cache, windows, rows=len(out), out=out, **options
        )

    def _empty(self, heads: int) -> Inputs:
        """A graph's buffers. Its floats are FP32, to which quantising would widen them anyway."""
        zeros, rows = self.zeros, self.config.batch_rows
        per_row = zeros(3, rows, dtype=torch.int32)
        per_row[0] = -1  # store nothing
        return {
            "keys": zeros(rows, FP8_KEYS.head_size),
            "queries": zeros(rows, heads, FP8_KEYS.head_size),
            "weights": zeros(rows, heads),
            "page_table": zeros(rows, pages_for(self.config.graph_columns), dtype=torch.int32),
            "per_row": per_row,
        }
