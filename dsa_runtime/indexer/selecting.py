"""Lends the runtime a backend that makes its own scores, so every sync mode applies unchanged.

The runtime hands a backend just the rows that this rank computes, and keeps the group in step if
the backend raises. It gets a stand-in for the scores, of which only the shape is used.
"""

from typing import NoReturn

import torch
from torch import Tensor

from dsa_runtime.indexer.batch import Batch, Chunks
from dsa_runtime.topk.base import Backend, Capabilities
from dsa_runtime.topk.request import TIE_BREAKS, Mapping, Selection


def stand_in(rows: int, width: int, device: torch.device) -> Tensor:
    return torch.empty(max(width, 1), dtype=torch.float32, device=device).expand(rows, -1)


class ScoreAndSelect(Backend):
    """Scores this rank's rows of one batch in chunks, and has `backend` select from each."""

    def __init__(self, backend: Backend, chunks: Chunks, own: Batch) -> None:
        self.name, self.config = backend.name, backend.config
        self.capabilities = backend.capabilities
        self._backend, self._chunks, self._own = backend, chunks, own

    def select(self, request: Selection, out: Tensor) -> None:
        # Our backend takes a window of at most k whole. Others order even that by its scores.
        skip_up_to = request.k if self.name == "native" else 0
        if self._own.windows.width <= skip_up_to:
            self._backend.select(request, out)
            return
        for rows, windows, scores in self._chunks.score(self._own, skip_up_to):
            mapping = Mapping() if request.mapping.is_identity else windows.mapping
            part = request._replace(scores=scores, lengths=windows.lengths, mapping=mapping)
            self._backend.select(part, out[rows])


class Refuse(Backend):
    """Raises an error that was found earlier, at the point where the group can survive it."""

    name = "refuse"
    capabilities = Capabilities(tie_breaks=TIE_BREAKS, repeats=True)

    def __init__(self, error: Exception) -> None:
        self._error = error

    def select(self, request: Selection, out: Tensor) -> NoReturn:
        raise self._error
