"""The `indexer` model on each rank: stores keys in the slots that rank 0 names, and selects."""

from typing import Any

import torch
from torch import Tensor

from dsa_runtime.cache.arithmetic import choose_arithmetic
from dsa_runtime.cache.fp8 import FP8_KEYS
from dsa_runtime.cache.key_format import pages_for
from dsa_runtime.cache.paged import PagedKeyCache
from dsa_runtime.cache.windows import Windows
from dsa_runtime.indexing import Indexer
from dsa_runtime.protocol.tensors import to_floats
from dsa_runtime.service.backend_support import BackendSupport
from dsa_runtime.service.config import MIB, ServiceConfig
from dsa_runtime.service.dispatch.executor import Executor, Inputs

# The indexer's memory for scores. It fits a row of the longest sequence, and the default graphs.
_SCRATCH_BYTES = 128 * MIB


def graph_name(heads: int, fp8: bool) -> str:
    """The name of the CUDA graphs for such queries. Empty if that number of heads has none.

    FP8 queries have graphs of their own, since they are scored without being quantised.
    """
    return f"{heads} heads of {'FP8' if fp8 else 'floats'}" if heads in FP8_KEYS.head_counts else ""


def graphs_take_only_bf16(config: ServiceConfig) -> bool:
    """Graphs have FP32 buffers for any input, unless widening would change the quantised bytes.

    It would with an arithmetic that rounds rotated values back to the input's dtype.
    """
    how = choose_arithmetic(config.arithmetic)
    return any(each.hadamard and each.rounds_rotated for each in (how.keys, how.queries))


class IndexerExecutor(Executor):
    """Only the ranks that compute scores have a key cache.

    The inputs are `keys`, `queries`, `weights`, `page_table` and `per_row`. `per_row` is
    `[3, tokens]`: each token's slot for its key or -1, its window's length, and its page table row.
    """

    def warm_up(self, support: BackendSupport) -> None:
        runtime, config = self.runtime, self.config
        self._indexer = Indexer(runtime, support.default_k, memory_budget=_SCRATCH_BYTES)
        self._cache: PagedKeyCache | None = None
        if runtime.needs_scores:
            self._cache = PagedKeyCache(
                config.cache_pages,
                runtime.device,
                arithmetic=config.arithmetic,
                scale_format=config.scale_format,
                kernels=runtime.config.kernels,
            )
        for heads in FP8_KEYS.head_counts if support.has_graphs else ():
            for fp8 in (False, True):
                buffers = self._empty(heads, fp8) if runtime.needs_scores else {}
                self.capture(graph_name(heads, fp8), buffers)

    def store(self, inputs: Inputs) -> None:
        if self._cache is not None:
            self._cache.store(inputs["keys"], inputs["per_row"][0])

    def select(self, inputs: Inputs, out: Tensor, columns: int, options: dict[str, Any]) -> Tensor:
        queries = weights = windows = None
        if inputs:
            queries, weights = to_floats(inputs["queries"]), inputs["weights"]
            _, lengths, table_rows = inputs["per_row"]
            windows = Windows(inputs["page_table"], lengths, table_rows, columns)
        return self._indexer.select(
            queries, weights, self._cache, windows, rows=len(out), out=out, **options
        )

    def _empty(self, heads: int, fp8: bool) -> Inputs:
        """A graph's buffers, with rows that store no key and have empty windows."""
        floats = torch.bfloat16 if graphs_take_only_bf16(self.config) else torch.float32
        zeros, rows = self.zeros, self.config.batch_rows
        per_row = zeros(3, rows, dtype=torch.int32)
        per_row[0] = -1
        return {
            "keys": zeros(rows, FP8_KEYS.head_size, dtype=floats),
            "queries": zeros(rows, heads, FP8_KEYS.head_size, dtype=torch.uint8 if fp8 else floats),
            "weights": zeros(rows, heads),
            "page_table": zeros(rows, pages_for(self.config.graph_columns), dtype=torch.int32),
            "per_row": per_row,
        }
