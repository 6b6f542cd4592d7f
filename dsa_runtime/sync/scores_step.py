"""The step that selects from scores which the caller has computed."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from dsa_runtime.arguments import as_tensor, check_integer, count_rows
from dsa_runtime.config.limits import MAX_K, MAX_ROWS
from dsa_runtime.errors import ArgumentError
from dsa_runtime.jit.launch import Tensors
from dsa_runtime.sync.candidates import MergeRules
from dsa_runtime.sync.step import DivisibleStep, RowShare, WholeRows
from dsa_runtime.topk.base import Backend
from dsa_runtime.topk.host_checks import check_host_values
from dsa_runtime.topk.request import UNMAPPED, IndexMap, Selection, check_mapping, check_selection
from dsa_runtime.topk.run import repeat_selection, run_selection


class ScoresStep(DivisibleStep):
    """The scores hold every row; or, if `rows` is given, just this rank's, or are None.

    It takes a `Selection` as its `tensors` and `numbers`, and makes one only if it has to.
    """

    def __init__(
        self,
        tensors: Tensors,
        numbers: list[Any],
        rows: int | None = None,
        phase: str | None = None,
        backend: str | Backend | None = None,
    ) -> None:
        self._tensors, self._numbers = tensors, numbers
        self._rows, self.phase, self.backend = rows, phase, backend

    @cached_property
    def _request(self) -> Selection:
        return Selection.of(self._tensors, self._numbers)

    def result_shape(self, out: Tensor | None) -> tuple[int, int]:
        scores, lengths = self._tensors[0], self._tensors[1]
        if self._rows is not None:
            rows = check_integer("rows", self._rows, 0, MAX_ROWS)
        elif type(scores) is Tensor and len(shape := scores.shape) == 2:
            rows = shape[0]  # the usual case, spared a search
        elif (found := count_rows((scores, 2), (lengths, 1), (out, 2))) is not None:
            rows = found
        elif scores is None:
            raise ArgumentError("with scores=None, pass rows so that the result's shape is known")
        else:
            got = list(as_tensor("scores", scores).shape)
            raise ArgumentError(f"scores must be a tensor of shape [rows, cols], got {got}")
        return rows, check_integer("k", self._numbers[0], 1, MAX_K)

    def repeat(self, backend: Backend) -> Tensor | None:
        rows, scores = self._rows, self._tensors[0]
        if not (self.backend is None or type(self.backend) is str):
            return None  # a caller's own may remember tensors on other devices than the runtime's
        if rows is not None and not (
            type(rows) is int and type(scores) is Tensor and scores.shape[:1] == (rows,)
        ):
            return None
        return repeat_selection(backend, self._tensors, self._numbers)

    def check_mapping(self, rows: int, device: torch.device) -> IndexMap:
        mapping = self._request.mapping
        return mapping if mapping is UNMAPPED else check_mapping(mapping, rows, device)

    def fill(self, share: RowShare, out: Tensor) -> None:
        request, count = self._request, out.shape[0]
        if request.scores is None and not count:
            self.check_mapping(share.rows, out.device)
            return
        if count < share.rows:
            request = self._own_rows(share, out.device)
        try:
            run_selection(share.backend, request if share.mapped else request.unmapped(), out)
        except ArgumentError:  # where scores does not fit `out`, the fault is not `out`'s
            _check_placement(request.scores, out.device, (count,))
            raise

    def check_rows(self, rows: int, device: torch.device) -> WholeRows:
        self._request = request = check_selection(self._request)
        scores, lengths, k, row_starts, tie_break, first, last, _, _ = request
        if lengths is None:
            raise ArgumentError("lengths is needed: a slice does not tell where the whole row ends")
        _check_placement(scores, device, (rows,))
        rules = MergeRules(k, tie_break, first, last)
        return WholeRows(lengths, row_starts, rules, scores.shape[1])

    def held_scores(self) -> Iterator[tuple[slice, Tensor]]:
        yield slice(None), self._request.scores

    def _own_rows(self, share: RowShare, device: torch.device) -> Selection:
        """The request for this rank's rows. Errors give the whole batch's row numbers."""
        scores = _check_placement(self._request.scores, device, (share.rows, share.size))
        if len(scores) == share.rows:
            whole, scores = scores, scores[share.own]
        else:  # only the shape of the other rows is looked at
            row = scores[:1] if share.size else scores.new_empty((1, scores.shape[1]))
            whole = row.expand(share.rows, -1)
        request = check_selection(self._request._replace(scores=whole))
        if scores.is_cpu:
            check_host_values(request)
        return request.take(share.own)._replace(scores=scores)


def _check_placement(given: Tensor | None, device: torch.device, counts: tuple[int, ...]) -> Tensor:
    if given is None:
        raise ArgumentError("this rank computes rows, so scores must be a tensor, got NoneType")
    scores = as_tensor("scores", given)
    if scores.device != device:
        raise ArgumentError(
            f"scores is on {scores.device}, but the runtime is on {device}; "
            "move it, or set the config's device"
        )
    if scores.dim() != 2 or scores.shape[0] not in counts:
        shapes = " or ".join(f"[{count}, cols]" for count in dict.fromkeys(counts))
        raise ArgumentError(f"scores must have shape {shapes}, got {list(scores.shape)}")
    return scores
