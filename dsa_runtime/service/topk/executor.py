"""The `topk` model on each rank."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dsa_runtime.protocol.tensors import Array
from dsa_runtime.runtime import TopKRuntime
from dsa_runtime.service.abilities import Abilities
from dsa_runtime.service.config import ServiceConfig
from dsa_runtime.service.dispatch.graphs import Graphs
from dsa_runtime.service.dispatch.staging import PinnedStaging, Staging
from dsa_runtime.service.topk.in_place import InPlaceTopK


class TopKExecutor:
    """Selects eagerly, or by replaying a graph over fixed buffers. Creating one is a collective."""

    def __init__(
        self, runtime: TopKRuntime, config: ServiceConfig, abilities: Abilities, staging: Staging
    ) -> None:
        self._staging = staging
        self._runtime = runtime
        self._config = config
        self._graphs: Graphs | None = None
        if abilities.can_capture(None, config.graph_k):
            rows, device = config.batch_rows, runtime.device
            self._inputs: dict[str, Tensor] = {}
            if runtime.needs_scores:
                self._inputs["scores"] = torch.zeros(rows, config.graph_columns, device=device)
                self._inputs["windows"] = torch.zeros(2, rows, dtype=torch.int32, device=device)
            self._out = torch.empty(rows, config.graph_k, dtype=torch.int32, device=device)
            self._graphs = Graphs(self._graph_step, self._inputs, self._out, config.graph_rows)
        self._in_place: InPlaceTopK | None = None
        alone = runtime.group.size == 1
        if isinstance(staging, PinnedStaging) and alone and runtime.config.backend == "native":
            self._in_place = InPlaceTopK(runtime, config, staging)
        self._warm_up(abilities.usual_k())

    def prepare(self, fields: dict[str, Any], arrays: dict[str, Array]) -> Callable[[], Tensor]:
        rows, options, staging = fields["rows"], fields["options"], self._staging
        if self._in_place is not None and (launch := self._in_place.prepare(options, arrays)):
            return launch
        if self._graphs is None or not self._is_captured(rows, fields["columns"], options):
            out = staging.output(rows, options["k"])
            return partial(self._select, staging.upload(arrays), out, options)
        if arrays:
            windows = np.zeros((2, self._config.batch_rows), np.int32)
            windows[:, :rows] = arrays["windows"]
            arrays = {**arrays, "windows": windows}
        # The graph's scores are FP32. Widening keeps every score's rank and every tie.
        return self._graphs.launch(rows, staging.upload(arrays))

    def close(self) -> None:
        for part in (self._graphs, self._in_place):
            if part is not None:
                part.close()

    def _is_captured(self, rows: int, columns: int, options: dict[str, Any]) -> bool:
        config = self._config
        return (
            0 < rows <= config.batch_rows
            and columns <= config.graph_columns
            and options["k"] == config.graph_k
            and len(options) == 1
        )

    def _graph_step(self, rows: int) -> None:
        inputs = self._inputs and {
            "scores": self._inputs["scores"][:rows],
            "windows": self._inputs["windows"][:, :rows],
        }
        self._select(inputs, self._out[:rows], {"k": self._config.graph_k})

    def _select(self, inputs: dict[str, Tensor], out: Tensor, options: dict[str, Any]) -> Tensor:
        if not inputs:
            return self._runtime.select(None, None, rows=len(out), out=out, **options)
        lengths, row_starts = inputs["windows"]
        return self._runtime.select(
            inputs["scores"], lengths, row_starts=row_starts, out=out, **options
        )

    def _warm_up(self, k: int) -> None:
        """Load the backend now, so that one that cannot work stops the start-up."""
        device = self._runtime.device
        inputs = {
            "scores": torch.arange(2.0 * k, device=device)[None],
            "windows": torch.tensor([[2 * k], [0]], dtype=torch.int32, device=device),
        }
        out = torch.empty(1, k, dtype=torch.int32, device=device)
        self._select(inputs if self._runtime.needs_scores else {}, out, {"k": k}).cpu()
