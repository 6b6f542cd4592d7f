"""What the configured backends can do: which requests they take, batch, and run as CUDA graphs."""

import dataclasses
import functools
from typing import Any, NamedTuple

import numpy as np

from dsa_runtime.config.settings import PHASES, RuntimeConfig
from dsa_runtime.protocol.tensors import to_tensor
from dsa_runtime.service.config import ServiceConfig
from dsa_runtime.topk.registry import backend_class
from dsa_runtime.topk.request import check_rules


class SelectOptions(NamedTuple):
    """A request's options. Each is a keyword argument of `TopKRuntime.select`."""

    k: int
    tie_break: str | None = None
    keep_first: int = 0
    keep_last: int = 0
    phase: str | None = None

    def keywords(self) -> dict[str, Any]:
        return {name: value for name, value in self._asdict().items() if value}


class BackendSupport:
    """Each phase (prefill, decode, speculative) may have its own backend."""

    def __init__(self, runtime: RuntimeConfig, config: ServiceConfig, device_type: str) -> None:
        self.runtime, self.config, self.device_type = runtime, config, device_type
        # Requests are checked with CPU tensors. The runtime checked the real device at start-up.
        self._capabilities = {
            phase: dataclasses.replace(
                backend_class(runtime.backend_for(phase)).capabilities_with(runtime),
                devices=("cpu",),
            )
            for phase in (None, *PHASES)
        }
        ks = self._capabilities[None].k
        self.default_k = 2048 if 2048 in ks else ks[-1]  # any k that the main backend takes
        self.has_graphs = device_type == "cuda" and self.can_batch(None) and config.graph_k in ks
        self.check = functools.lru_cache(maxsize=256)(self._check)

    def can_batch(self, phase: str | None) -> bool:
        return self._capabilities[phase].batch_invariant

    def fits_graph(self, options: SelectOptions, rows: int, columns: int) -> bool:
        """Whether a batch of this size can replay one of the graphs captured at start-up."""
        return (
            self.has_graphs
            and 0 < rows <= self.config.batch_rows
            and columns <= self.config.graph_columns
            and options == SelectOptions(self.config.graph_k)
        )

    def _check(self, dtype: np.dtype[Any], options: SelectOptions) -> None:
        """Raise `ArgumentError` unless the phase's backend takes these options and this dtype."""
        k, tie_break, keep_first, keep_last, phase = options
        no_scores = to_tensor(np.empty((0, 0), dtype))
        check_rules(k, tie_break, keep_first, keep_last)
        self._capabilities[phase].check(self.runtime.backend_for(phase), no_scores, k, tie_break)
