"""Follows which layers called our hooks in each of an engine's steps, and counts the steps.

A replayed CUDA graph runs no Python. So the calls made while a graph is captured are stored on the
graph, and count again at each replay. That adds no work on the GPU.
"""

import logging
import math
from collections.abc import Callable
from typing import Any

import torch

from dsa_runtime.adapters.engines.coverage import ModelCoverage, OurRole
from dsa_runtime.adapters.engines.metrics import metric
from dsa_runtime.adapters.engines.patches import Function
from dsa_runtime.adapters.engines.verifier import Verifier
from dsa_runtime.errors import DSAError, UnavailableError
from dsa_runtime.models.families.registry import describe

OUTCOMES = "scored", "selected", "engine", "short"
"""We scored and selected; we only selected; the engine selected; no row was longer than k."""

# In a mask of calls, layer n is bit n + 1. Bit 0 is a call of our top-k from an unknown layer.
_TOPK = 1
_log = logging.getLogger(__name__)


class StepMonitor:
    tokens_per_key = 1

    def __init__(self, strict: bool, verifier: Verifier) -> None:
        self._strict, self._verifier = strict, verifier
        self._scored = self._selected = 0
        self._before_capture = 0, 0
        self._counters: dict[str, Any] = {}
        self._warned: set[str] = set()

    def expect(self, coverage: ModelCoverage, model_config: Any, labels: dict[str, str]) -> None:
        """Start counting, for a model with this coverage and this transformers config."""
        claimed = [layer for _, layer in coverage if layer.role is not OurRole.NOTHING]
        self._leaves_layers = len(claimed) < len(coverage)
        self._claimed = _TOPK if claimed else 0
        try:
            model = describe(model_config)
            sources = set(model.sources)  # a layer that reuses a selection does not call us
        except DSAError:
            self._longest_short_row = getattr(model_config, "index_topk", math.inf)
        else:
            self.tokens_per_key = model.tokens_per_key
            self._longest_short_row = (model.k + 1) * model.tokens_per_key - 1
            if all(layer.number is not None for layer in claimed):
                numbers = {layer.number for layer in claimed} & sources
                self._claimed = sum(2 << number for number in numbers if number is not None)
        self._counters = {
            outcome: [metric(name, outcome=outcome, **labels).cell for name in ("steps", "rows")]
            for outcome in OUTCOMES
        }

    def scored(self, layer: int) -> None:
        self._scored |= 2 << layer

    def topk_ran(self) -> None:
        self._selected |= _TOPK

    def engine_scores(self, layer: int, theirs: Function, *args: Any) -> Any:
        """Run the engine's indexer for `layer`, which counts as ours if it reaches our top-k."""
        earlier, self._selected = self._selected, 0
        result = theirs(*args)
        self._selected = earlier | (2 << layer if self._selected else 0)
        return result

    def step(
        self, run: Callable[[], Any], rows: int, longest: Callable[[Any], float], batch: Any
    ) -> Any:
        """Run and count one forward pass of the target model. A usual step calls nothing else.

        Args:
            longest: gives the tokens in the longest sequence of `batch`, the engine's own object.
        """
        self._scored = self._selected = 0
        result = self._verifier.step(run) if self._verifier.every else run()
        if self._counters and rows:
            usual = self._scored == self._claimed and not (self._selected or self._leaves_layers)
            steps, all_rows = self._counters["scored" if usual else self._outcome(longest, batch)]
            steps[0] += 1
            all_rows[0] += rows
        return result

    def _outcome(self, longest: Callable[[Any], float], batch: Any) -> str:
        scored, selected = self._scored, self._selected
        called = scored | selected | (_TOPK if scored or selected else 0)
        missing = self._claimed & ~called
        if not missing and not self._leaves_layers:
            return "selected" if selected or not scored else "scored"
        if (tokens := longest(batch)) <= self._longest_short_row < math.inf:
            return "short"
        if not missing or tokens <= self._longest_short_row:
            return "engine"
        numbers = [bit - 1 for bit in range(1, missing.bit_length()) if missing >> bit & 1]
        which = f"layers {numbers}" if numbers else "the model's indexers"
        if selected & _TOPK:
            self._warn_once(f"the engine scored {which} itself, and called only our top-k", tokens)
            return "selected"
        problem = f"{which} selected without calling dsa-runtime, which claimed them at start-up"
        if self._strict:
            raise UnavailableError(
                f"DSA_RUNTIME_PLUGIN is 'strict', but in a step with {_a_row(tokens)}, "
                f"{problem}; check the engine's attention backend and its fused kernels"
            )
        self._warn_once(problem, tokens)
        return "engine"

    def _warn_once(self, problem: str, tokens: float) -> None:
        if problem not in self._warned:
            self._warned.add(problem)
            _log.warning("dsa-runtime: in a step with %s, %s", _a_row(tokens), problem)

    def capture_begin(self, theirs: Function, *args: Any, **kwargs: Any) -> None:
        theirs(*args, **kwargs)
        self._before_capture = self._scored, self._selected
        self._scored = self._selected = 0

    def capture_end(self, theirs: Function, graph: Any, *args: Any, **kwargs: Any) -> None:
        graph.dsa_runtime_calls = self._scored, self._selected
        self._scored, self._selected = self._before_capture
        theirs(graph, *args, **kwargs)

    def replay(self, theirs: Function, graph: torch.cuda.CUDAGraph) -> None:
        theirs(graph)
        scored, selected = getattr(graph, "dsa_runtime_calls", (0, 0))
        self._scored |= scored
        self._selected |= selected


def _a_row(tokens: float) -> str:
    return "rows of unknown length" if tokens == math.inf else f"a row of {tokens} tokens"
