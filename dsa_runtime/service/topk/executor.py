"""The `topk` model on each rank: selects from the scores that rank 0 sends."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dsa_runtime.protocol.tensors import Array
from dsa_runtime.runtime import TopKRuntime
from dsa_runtime.service.abilities import Abilities
from dsa_runtime.service.dispatch.graphs import Graphs
from dsa_runtime.service.dispatch.staging import Staging


class TopKExecutor:
    """Selects eagerly, or by replaying a graph over fixed buffers. Creating one is a collective.

    A command's `windows` holds each row's length, and each row's start.
    """

    def __init__(self, runtime: TopKRuntime, abilities: Abilities, staging: Staging) -> None:
        self._runtime, self._config, self._staging = runtime, abilities.config, staging
        self._graphs = self._capture() if abilities.has_graphs else None
        self._warm_up(abilities.usual_k)

    def prepare(self, fields: dict[str, Any], arrays: dict[str, Array]) -> Callable[[], Tensor]:
        rows, options, staging = fields["rows"], fields["options"], self._staging
        if self._graphs is None or not fields["graph"]:
            out = staging.output(rows, options["k"])
            return partial(self._select, staging.upload(arrays), out, options)
        if arrays:
            windows = np.zeros((2, self._config.batch_rows), np.int32)
            windows[:, :rows] = arrays["windows"]
            arrays = {**arrays, "windows": windows}
        # The graph's scores are FP32. Widening keeps every score's rank and every tie.
        return self._graphs.prepare(rows, staging.upload(arrays))

    def close(self) -> None:
        if self._graphs is not None:
            self._graphs.close()

    def _select(self, inputs: dict[str, Tensor], out: Tensor, options: dict[str, Any]) -> Tensor:
        rows = len(out)
        if not inputs:
            return self._runtime.select(None, None, rows=rows, out=out, **options)
        scores, (lengths, row_starts) = inputs["scores"][:rows], inputs["windows"][:, :rows]
        return self._runtime.select(scores, lengths, row_starts=row_starts, out=out, **options)

    def _buffers(self, rows: int, columns: int, k: int) -> tuple[dict[str, Tensor], Tensor]:
        """Inputs with empty windows, if this rank reads any, and an output."""
        zeros = partial(torch.zeros, dtype=torch.int32, device=self._runtime.device)
        inputs = {}
        if self._runtime.needs_scores:
            inputs = {
                "scores": zeros(rows, columns, dtype=torch.float32),
                "windows": zeros(2, rows),
            }
        return inputs, zeros(rows, k)

    def _capture(self) -> Graphs:
        config, options = self._config, {"k": self._config.graph_k}
        inputs, out = self._buffers(config.batch_rows, config.graph_columns, config.graph_k)
        return Graphs(
            lambda rows: self._select(inputs, out[:rows], options), inputs, out, config.graph_rows
        )

    def _warm_up(self, k: int) -> None:
        """Load the backend now, so that one that cannot work stops the start-up."""
        inputs, out = self._buffers(1, 2 * k, k)
        if inputs:
            inputs["windows"][0] = 2 * k
        self._select(inputs, out, {"k": k}).cpu()
