"""The `indexer` model on each rank: stores keys in the slots that rank 0 names, and selects."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dsa_runtime.cache.fp8 import FP8_KEYS
from dsa_runtime.cache.key_format import pages_for
from dsa_runtime.cache.paged import PagedKeyCache
from dsa_runtime.cache.windows import Windows
from dsa_runtime.indexer.indexer import Indexer
from dsa_runtime.protocol.tensors import Array
from dsa_runtime.runtime import TopKRuntime
from dsa_runtime.service.abilities import Abilities
from dsa_runtime.service.config import MIB
from dsa_runtime.service.dispatch.graphs import Graphs
from dsa_runtime.service.dispatch.staging import Staging

# Scores in flight. One row of the longest sequence fits, and so does the default largest graph.
_SCRATCH_BYTES = 128 * MIB


class IndexerExecutor:
    """Runs eagerly, or replays a graph over fixed buffers. Creating one is a collective.

    A command's `places` holds, for each token, its slot, its window's length and its row of
    `page_table`. Only ranks that score have a cache.
    """

    def __init__(self, runtime: TopKRuntime, abilities: Abilities, staging: Staging) -> None:
        config = abilities.config
        self._device, self._config, self._staging = runtime.device, config, staging
        self._indexer = Indexer(runtime, abilities.usual_k, memory_budget=_SCRATCH_BYTES)
        self._cache: PagedKeyCache | None = None
        if runtime.needs_scores:
            self._cache = PagedKeyCache(
                config.cache_pages,
                runtime.device,
                scale_format=config.scale_format,
                kernels=runtime.config.kernels,
            )
        # A graph's spare rows store nothing and have empty windows.
        self._no_places = np.zeros((3, config.batch_rows), np.int32)
        self._no_places[0] = -1
        head_counts = FP8_KEYS.head_counts if abilities.has_graphs else ()
        self._graphs = {heads: self._capture(heads) for heads in head_counts}

    def prepare(self, fields: dict[str, Any], arrays: dict[str, Array]) -> Callable[[], Tensor]:
        rows, options, staging = fields["rows"], fields["options"], self._staging
        if fields["graph"]:
            if arrays:
                places = self._no_places.copy()
                places[:, :rows] = arrays["places"]
                arrays = {**arrays, "places": places}
            # The graph's inputs are FP32, to which quantising would widen them anyway.
            return self._graphs[fields["heads"]].prepare(rows, staging.upload(arrays))
        out, inputs = staging.output(rows, options.get("k", 0)), staging.upload(arrays)
        self._store(inputs)
        if rows == 0:
            return lambda: out
        return partial(self._select, inputs, fields["columns"], out, options)

    def close(self) -> None:
        for graphs in self._graphs.values():
            graphs.close()

    def _store(self, inputs: dict[str, Tensor]) -> None:
        if self._cache is not None:
            self._cache.store(inputs["keys"], inputs["places"][0])

    def _select(
        self, inputs: dict[str, Tensor], columns: int, out: Tensor, options: dict[str, Any]
    ) -> Tensor:
        windows = None
        if inputs:
            _, lengths, table_rows = inputs["places"]
            windows = Windows(inputs["page_table"], lengths, table_rows, columns)
        queries, weights = inputs.get("queries"), inputs.get("weights")
        return self._indexer.select(
            queries, weights, self._cache, windows, rows=len(out), out=out, **options
        )

    def _capture(self, heads: int) -> Graphs:
        config, most = self._config, self._config.batch_rows
        floats = partial(torch.zeros, device=self._device)
        integers = partial(floats, dtype=torch.int32)
        buffers, out = {}, integers(most, config.graph_k)
        if self._cache is not None:
            buffers["keys"] = floats(most, FP8_KEYS.head_size)
            buffers["queries"] = floats(most, heads, FP8_KEYS.head_size)
            buffers["weights"] = floats(most, heads)
            buffers["page_table"] = integers(most, pages_for(config.graph_columns))
            buffers["places"] = torch.tensor(self._no_places, device=self._device)

        def select(rows: int) -> None:
            inputs = {
                name: buffer[:, :rows] if name == "places" else buffer[:rows]
                for name, buffer in buffers.items()
            }
            self._store(inputs)
            self._select(inputs, config.graph_columns, out[:rows], {"k": config.graph_k})

        return Graphs(select, buffers, out, config.graph_rows)
