"""`Executor`: the part of a model that runs on each rank, eagerly or as a CUDA graph."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from dsa_runtime.protocol.tensors import Array
from dsa_runtime.runtime import TopKRuntime
from dsa_runtime.service.abilities import Abilities
from dsa_runtime.service.dispatch.graphs import Graphs
from dsa_runtime.service.dispatch.staging import Staging

Inputs = dict[str, Tensor]
"""A command's arrays on the device; none on a rank that reads no inputs."""


class Executor(ABC):
    """Creating one is a collective."""

    def __init__(self, runtime: TopKRuntime, abilities: Abilities, staging: Staging) -> None:
        self.runtime, self.config, self._staging = runtime, abilities.config, staging
        self.zeros = partial(torch.zeros, device=runtime.device)
        self._graphs: dict[str, Graphs] = {}
        self.warm_up(abilities)

    @abstractmethod
    def warm_up(self, abilities: Abilities) -> None:
        """Allocate what lasts, and `capture` the graphs."""

    def store(self, inputs: Inputs) -> None:  # noqa: B027
        """Whatever comes before the selection and needs no other rank."""

    @abstractmethod
    def select(self, inputs: Inputs, out: Tensor, columns: int, options: dict[str, Any]) -> Tensor:
        """A collective."""

    def prepare(self, fields: dict[str, Any], arrays: dict[str, Array]) -> Callable[[], Tensor]:
        """Allocate and upload, with no collective. Returns the launch, which gives the indices."""
        rows, options, staging = fields["rows"], fields["options"], self._staging
        if fields["graph"]:
            return self._graphs[fields["graph"]].prepare(rows, arrays, staging)
        out, inputs = staging.output(rows, options.get("k", 0)), staging.upload(arrays)
        self.store(inputs)
        if rows == 0:
            return lambda: out
        return partial(self.select, inputs, out, fields["columns"], options)

    def capture(self, name: str, buffers: Inputs) -> None:
        """Make the graphs that a command with this `name` replays, over buffers of empty rows."""
        config = self.config

        def run(inputs: Inputs, out: Tensor) -> None:
            self.store(inputs)
            self.select(inputs, out, config.graph_columns, {"k": config.graph_k})

        out = self.zeros(config.batch_rows, config.graph_k, dtype=torch.int32)
        self._graphs[name] = Graphs(run, buffers, out, config.graph_rows)

    def close(self) -> None:
        """Graphs must go before the communicators that they hold."""
        for graphs in self._graphs.values():
            graphs.close()
