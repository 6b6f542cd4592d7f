"""`Executor`: the part of a model that runs on each rank, eagerly or as a CUDA graph."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from dsa_runtime.protocol.tensors import Array
from dsa_runtime.runtime import TopKRuntime
from dsa_runtime.service.backend_support import BackendSupport
from dsa_runtime.service.dispatch.graphs import Graphs
from dsa_runtime.service.dispatch.staging import Staging

Inputs = dict[str, Tensor]
"""A batch's arrays on the device. Empty on a rank that only receives the broadcast result."""


class Executor(ABC):
    """Creating one is a collective, since it warms up."""

    def __init__(self, runtime: TopKRuntime, support: BackendSupport, staging: Staging) -> None:
        self.runtime, self.config, self._staging = runtime, support.config, staging
        self.zeros = partial(torch.zeros, device=runtime.device)
        self._graphs: dict[str, Graphs] = {}
        self.warm_up(support)

    @abstractmethod
    def warm_up(self, support: BackendSupport) -> None:
        """Allocate the model's lasting buffers, and `capture` its graphs."""

    def store(self, inputs: Inputs) -> None:  # noqa: B027
        """Update this rank's state before the selection. It must not run a collective."""

    @abstractmethod
    def select(self, inputs: Inputs, out: Tensor, columns: int, options: dict[str, Any]) -> Tensor:
        """Write the batch's indices to `out`. Every rank of the group calls this together."""

    def prepare(self, fields: dict[str, Any], arrays: dict[str, Array]) -> Callable[[], Tensor]:
        """Allocate and upload, with no collective. Returns a function that runs the selection."""
        rows, options, staging = fields["rows"], fields["options"], self._staging
        if fields["graph"]:
            return self._graphs[fields["graph"]].prepare(rows, arrays, staging)
        out, inputs = staging.output(rows, options.get("k", 0)), staging.upload(arrays)
        self.store(inputs)
        if rows == 0:
            return lambda: out
        return partial(self.select, inputs, out, fields["columns"], options)

    def capture(self, name: str, buffers: Inputs) -> None:
        """Capture the graphs called `name`. The rows of `buffers` must have empty windows."""
        config = self.config

        def run(inputs: Inputs, out: Tensor) -> None:
            self.store(inputs)
            self.select(inputs, out, config.graph_columns, {"k": config.graph_k})

        out = self.zeros(config.batch_rows, config.graph_k, dtype=torch.int32)
        self._graphs[name] = Graphs(run, buffers, out, config.graph_rows)

    def close(self) -> None:
        """Destroy the graphs, which must happen before their NCCL communicators are destroyed."""
        for graphs in self._graphs.values():
            graphs.close()
