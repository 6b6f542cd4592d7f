"""The `topk` model on each rank: selects from the scores that rank 0 sends."""

from typing import Any

import torch
from torch import Tensor

from dsa_runtime.service.backend_support import BackendSupport
from dsa_runtime.service.dispatch.executor import Executor, Inputs


class TopKExecutor(Executor):
    """The inputs are `scores`, and `per_row` `[2, rows]`: each window's length and start."""

    def warm_up(self, support: BackendSupport) -> None:
        if support.has_graphs:
            # The graph's scores are FP32. Widening keeps every score's rank and every tie.
            self.capture("scores", self._empty(self.config.batch_rows, self.config.graph_columns))
        # Load the backend now, so that a broken one fails at start-up and not on a request.
        k = support.default_k
        if inputs := self._empty(1, 2 * k):
            inputs["per_row"][0] = 2 * k
        self.select(inputs, self.zeros(1, k, dtype=torch.int32), 2 * k, {"k": k}).cpu()

    def select(self, inputs: Inputs, out: Tensor, columns: int, options: dict[str, Any]) -> Tensor:
        scores, (lengths, starts) = inputs.get("scores"), inputs.get("per_row", (None, None))
        return self.runtime.select(
            scores, lengths, row_starts=starts, rows=len(out), out=out, **options
        )

    def _empty(self, rows: int, columns: int) -> Inputs:
        if not self.runtime.needs_scores:
            return {}
        per_row = self.zeros(2, rows, dtype=torch.int32)
        return {"scores": self.zeros(rows, columns), "per_row": per_row}
