"""Lends the runtime a backend that makes its own scores, so every sync mode applies unchanged.

The runtime hands a backend just the rows that this rank computes, and keeps the group in step if
the backend raises. It gets a stand-in for the scores, of which only the shape is used.
"""

from typing import NoReturn

from torch import Tensor

from dsa_runtime.indexer.batch import Batch, Chunks
from dsa_runtime.settings.capabilities import Capabilities
from dsa_runtime.settings.config import RuntimeConfig
from dsa_runtime.settings.limits import TIE_BREAKS
from dsa_runtime.topk.base import Backend
from dsa_runtime.topk.request import UNMAPPED, Selection
from dsa_runtime.topk.select import run_selection


class ScoreAndSelect(Backend):
    """Scores this rank's rows of one batch in chunks, and has `backend` select from each."""

    def __init__(self, backend: Backend, chunks: Chunks, own: Batch) -> None:
        super().__init__(backend.config)
        self.name, self.capabilities = backend.name, backend.capabilities
        self._backend, self._chunks, self._own = backend, chunks, own
        self._scratch = chunks.allocate(own)

    def stand_in(self, rows: int) -> Tensor:
        """Something of the shape of the whole batch's scores."""
        return self._scratch.as_strided((rows, self._own.windows.width), (0, 1))

    def select(self, request: Selection, out: Tensor) -> None:
        # Our backend takes a window of at most k whole. Others order even that by its scores.
        skip_up_to = request.k if self.name == "native" else 0
        if self._own.windows.width <= skip_up_to:
            run_selection(self._backend, request, out)
            return
        for rows, windows, scores in self._chunks.score(self._own, self._scratch, skip_up_to):
            mapping = UNMAPPED if request.mapping.is_identity else windows.mapping
            part = request._replace(scores=scores, lengths=windows.lengths, mapping=mapping)
            run_selection(self._backend, part, out[rows])


class Refuse(Backend):
    """Raises an error that was found earlier, at the point where the group can survive it."""

    name = "refuse"
    capabilities = Capabilities(tie_breaks=TIE_BREAKS, repeats=True)

    def __init__(self, config: RuntimeConfig, error: Exception) -> None:
        super().__init__(config)
        self._error = error

    def select(self, request: Selection, out: Tensor) -> NoReturn:
        raise self._error
