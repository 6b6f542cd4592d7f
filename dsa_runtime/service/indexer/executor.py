"""The `indexer` model on each rank."""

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
from dsa_runtime.service.config import MIB, ServiceConfig
from dsa_runtime.service.dispatch.graphs import Graphs
from dsa_runtime.service.dispatch.staging import Staging

# Scores in flight. One row of the longest sequence fits, and so does the default largest graph.
_SCRATCH_BYTES = 128 * MIB


class IndexerExecutor:
    """Stores keys where rank 0 says, scores and selects. Creating one is a collective.

    A command's `places` holds, for each token, its slot, its window's length and its row of
    `page_table`. Only ranks that score have a cache.
    """

    def __init__(
        self, runtime: TopKRuntime, config: ServiceConfig, abilities: Abilities, staging: Staging
    ) -> None:
        self._staging = staging
        self._device = runtime.device
        self._config = config
        self._indexer = Indexer(runtime, abilities.usual_k(), memory_budget=_SCRATCH_BYTES)
        self._cache: PagedKeyCache | None = None
        if runtime.needs_scores:
            self._cache = PagedKeyCache(
                config.cache_pages,
                runtime.device,
                scale_format=config.scale_format,
                kernels=runtime.config.kernels,
            )
        self._graphs: dict[int, Graphs] = {}
        # A graph's spare rows store nothing and have empty windows.
        self._no_places = np.zeros((3, config.batch_rows), np.int32)
        self._no_places[0] = -1
        if abilities.can_capture(None, config.graph_k):
            self._capture()

    def prepare(self, fields: dict[str, Any], arrays: dict[str, Array]) -> Callable[[], Tensor]:
        rows, staging = fields["rows"], self._staging
        if self._is_captured(fields):
            if arrays:
                places = self._no_places.copy()
                places[:, :rows] = arrays["places"]
                arrays = {**arrays, "places": places}
            # The graph's inputs are FP32, to which quantising would widen them anyway.
            return self._graphs[fields["heads"]].launch(rows, staging.upload(arrays))
        out, inputs = staging.output(rows, fields["k"]), staging.upload(arrays)
        self._store(inputs)
        if rows == 0:
            return lambda: out
        return partial(self._select, inputs, fields["columns"], out, fields["phase"])

    def close(self) -> None:
        for graphs in self._graphs.values():
            graphs.close()

    def _store(self, inputs: dict[str, Tensor]) -> None:
        if self._cache is not None:
            self._cache.store(inputs["keys"], inputs["places"][0])

    def _select(
        self, inputs: dict[str, Tensor], columns: int, out: Tensor, phase: str | None
    ) -> Tensor:
        windows = None
        if inputs:
            _, lengths, table_rows = inputs["places"]
            windows = Windows(inputs["page_table"], lengths, table_rows, columns)
        queries, weights, (rows, k) = inputs.get("queries"), inputs.get("weights"), out.shape
        return self._indexer.select(
            queries, weights, self._cache, windows, k=k, rows=rows, out=out, phase=phase
        )

    def _is_captured(self, fields: dict[str, Any]) -> bool:
        config = self._config
        return (
            fields["heads"] in self._graphs
            and fields["rows"] <= config.batch_rows
            and fields["columns"] <= config.graph_columns
            and (fields["k"], fields["phase"]) == (config.graph_k, None)
        )

    def _capture(self) -> None:
        config, rows = self._config, self._config.batch_rows
        floats = partial(torch.zeros, device=self._device)
        integers = partial(floats, dtype=torch.int32)
        out = integers(rows, config.graph_k)
        for heads in FP8_KEYS.head_counts:
            inputs = {}
            if self._cache is not None:
                inputs["keys"] = floats(rows, FP8_KEYS.head_size)
                inputs["queries"] = floats(rows, heads, FP8_KEYS.head_size)
                inputs["weights"] = floats(rows, heads)
                inputs["page_table"] = integers(rows, pages_for(config.graph_columns))
                inputs["places"] = torch.from_numpy(self._no_places).to(self._device)
            self._graphs[heads] = Graphs(
                partial(self._graph_step, inputs, out), inputs, out, config.graph_rows
            )

    def _graph_step(self, buffers: dict[str, Tensor], out: Tensor, rows: int) -> None:
        inputs = {
            name: buffer[:, :rows] if name == "places" else buffer[:rows]
            for name, buffer in buffers.items()
        }
        self._store(inputs)
        self._select(inputs, self._config.graph_columns, out[:rows], None)
