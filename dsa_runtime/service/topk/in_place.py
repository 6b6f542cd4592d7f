"""Small `topk` launches whose kernel reads and writes host memory, so that no copy is queued.

Queueing the copies would take the host longer than the whole launch does.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from dsa_runtime.protocol.tensors import Array
from dsa_runtime.runtime import TopKRuntime
from dsa_runtime.service.config import ServiceConfig
from dsa_runtime.service.dispatch.graphs import Graphs
from dsa_runtime.service.dispatch.staging import PinnedStaging, shared_block

_GRAPH_ROWS = (1, 4)
_ROWS, _COLUMNS = max(_GRAPH_ROWS), 1 << 17


class InPlaceTopK:
    """For a group of one and the native backend, whose bytes do not depend on a buffer's width."""

    def __init__(self, runtime: TopKRuntime, config: ServiceConfig, staging: PinnedStaging) -> None:
        self._runtime, self._staging = runtime, staging
        self._usual = {"k": config.graph_k}
        self._scores, scores = shared_block((_ROWS, _COLUMNS), torch.float32, runtime.device)
        self._windows, windows = shared_block((2, _ROWS), torch.int32, runtime.device)
        self._inputs = [(scores[:rows], *windows[:, :rows]) for rows in range(_ROWS + 1)]
        self._graphs: Graphs | None = None
        if config.graph_k:
            step = functools.partial(self._select, self._usual)
            self._graphs = Graphs(
                step, {}, staging.shared_output(_ROWS, config.graph_k), _GRAPH_ROWS
            )

    def prepare(
        self, options: dict[str, Any], arrays: dict[str, Array]
    ) -> Callable[[], Tensor] | None:
        """The launch, or None if the batch is not for this class."""
        scores = arrays["scores"]
        rows, columns = scores.shape
        small = 0 < rows <= _ROWS and columns <= _COLUMNS
        if not small or scores.dtype != self._scores.dtype or "phase" in options:
            return None
        self._scores[:rows, :columns] = scores
        self._windows.fill(0)
        self._windows[:, :rows] = arrays["windows"]
        if self._graphs is not None and options == self._usual:
            return self._graphs.launch(rows, {})
        return functools.partial(self._select, options, rows)

    def close(self) -> None:
        if self._graphs is not None:
            self._graphs.close()

    def _select(self, options: dict[str, Any], rows: int) -> Tensor:
        scores, lengths, row_starts = self._inputs[rows]
        out = self._staging.shared_output(rows, options["k"])
        return self._runtime.select(scores, lengths, row_starts=row_starts, out=out, **options)
