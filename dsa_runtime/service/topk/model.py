"""The `topk` model on rank 0: checks a request, picks its group, and batches it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dsa_runtime.arguments import INDEX_DTYPES
from dsa_runtime.config.limits import MAX_COLUMNS, SCORE_DTYPES
from dsa_runtime.protocol.messages import InferRequest, Signature
from dsa_runtime.protocol.refusal import ServiceError
from dsa_runtime.protocol.tensors import FLOATS, Array, to_array, to_tensor
from dsa_runtime.service.backend_support import SelectOptions
from dsa_runtime.service.dispatch.batching import Answer, QueuedRequest
from dsa_runtime.service.dispatch.dispatcher import Dispatcher
from dsa_runtime.service.model import THREAD_THRESHOLD, Call, Model, offload
from dsa_runtime.topk.host_checks import check_host_values
from dsa_runtime.topk.mapping import map_positions
from dsa_runtime.topk.request import UNMAPPED, IndexMap, Selection, check_selection

_PER_ROW = ("lengths", "row_starts", "table_rows", "offsets")
_INDICES = (np.dtype(np.int32), np.dtype(np.int64))
# Mapping an index costs about as much as checking this many values.
_MAPPING_COST = 8
# The most scores in a batch, with padding. Past this, copying costs more than batching saves.
_BATCH_SCORES = 1 << 21


class _ScoreRows(NamedTuple):
    """Scores and their windows, checked."""

    scores: Array
    lengths: Array | None
    row_starts: Array | None


class QueuedScores(QueuedRequest):
    """The ranks return positions and rank 0 maps them, so page tables do not prevent batching."""

    model, graph = "topk", "scores"

    def __init__(self, given: _ScoreRows, options: SelectOptions, verify: bool, call: Call) -> None:
        self.given, self.options, self.verify, self._call = given, options, verify, call
        self.rows, self.columns = given.scores.shape
        self.batch_key = (given.scores.dtype, options)

    def abandoned(self) -> bool:
        return self._call.disconnected()

    def fits(self, rows: int, columns: int) -> bool:
        return rows * columns <= _BATCH_SCORES

    @staticmethod
    def build_inputs(
        requests: Sequence["QueuedScores"], rows: int, columns: int
    ) -> dict[str, Array]:
        batched = requests[0].given.scores
        if len(requests) > 1:
            batched = np.empty((rows, columns), batched.dtype)
        windows, row = np.zeros((2, rows), np.int32), 0
        for request in requests:
            own, (scores, lengths, starts) = slice(row, row + request.rows), request.given
            if len(requests) > 1:
                batched[own, : request.columns] = scores
            if starts is not None:  # an empty row may start anywhere
                windows[1, own] = starts.clip(0, request.columns)
            rest = request.columns - windows[1, own]
            windows[0, own] = rest if lengths is None else np.maximum(lengths, 0)
            row += request.rows
        return {"scores": batched, "per_row": windows}


class TopKModel(Model):
    signature = Signature(
        name="topk",
        inputs={
            "scores": ("FP32", [-1, -1]),
            **dict.fromkeys(_PER_ROW, ("INT32", [-1])),
            "page_table": ("INT32", [-1, -1]),
        },
        required=("scores",),
        parameters=(
            *("k", "tie_break", "keep_first", "keep_last", "page_size"),
            *("phase", "group", "verify"),
        ),
    )
    _turn = 0

    async def infer(self, call: Call) -> Answer:
        request = await call.request()
        options = self.options_of(request)
        call.reserve(request.rows_of("scores", 2), options.k)
        page_size = request.integer("page_size", 1, MAX_COLUMNS) or UNMAPPED.page_size
        rows, mapping = _read_common_case(request.inputs), UNMAPPED
        if rows is None:
            rows, mapping = await offload(request.values, _read_any_case, request.inputs, page_size)
        self.support.check(rows.scores.dtype, options)
        queued = QueuedScores(rows, options, request.flag("verify"), call)
        answer = await self._pick_group(request).submit(queued)
        if not mapping.is_identity:
            work = request.values + _MAPPING_COST * answer.indices.size
            kernels = self.support.runtime.kernels
            await offload(work, map_positions, to_tensor(answer.indices), mapping, kernels)
        return answer

    def _pick_group(self, request: InferRequest) -> Dispatcher:
        """The group that was asked for, or the least loaded one, with ties in round-robin order."""
        if (group := self.group_of(request)) is not None or len(self.dispatchers) == 1:
            return self.dispatchers[group or 0]
        self._turn = (self._turn + 1) % len(self.dispatchers)
        in_turn = [*self.dispatchers[self._turn :], *self.dispatchers[: self._turn]]
        return min(in_turn, key=lambda each: (not each.answering, len(each.unanswered)))


def _read_common_case(inputs: dict[str, Array]) -> _ScoreRows | None:
    """Check a request of only scores and lengths without torch, which is slow. Otherwise None."""
    scores, lengths = inputs["scores"], inputs.get("lengths")
    if scores.dtype not in FLOATS or scores.ndim != 2 or scores.shape[1] > MAX_COLUMNS:
        return None
    if lengths is None:
        plain = len(inputs) == 1
    else:
        plain = (
            len(inputs) == 2
            and lengths.dtype in _INDICES
            and lengths.shape == scores.shape[:1]
            and len(lengths) <= THREAD_THRESHOLD
            and lengths.max(initial=0) <= scores.shape[1]
        )
    return _ScoreRows(scores, lengths, None) if plain else None


def _read_any_case(inputs: dict[str, Array], page_size: int) -> tuple[_ScoreRows, IndexMap]:
    """Convert the inputs to the form that `select_topk` takes, and run its checks on them."""
    indices = {name: _read_indices(name, each) for name, each in inputs.items() if name != "scores"}
    scores, table = _read_scores(to_tensor(inputs["scores"])), indices.get("page_table")
    lengths, starts = indices.get("lengths"), indices.get("row_starts")
    mapping = IndexMap(table, page_size, indices.get("table_rows"), indices.get("offsets"))
    selection = Selection(scores, lengths, 1, starts, mapping=mapping)
    check_selection(selection)
    if table is not None and table.numel() == 0 and max(table.shape) > len(scores):
        raise ServiceError(f"page_table has shape {list(table.shape)}, so it holds no page")
    check_host_values(selection)
    windows = [None if each is None else each.numpy() for each in (lengths, starts)]
    return _ScoreRows(to_array(scores), *windows), mapping


def _read_indices(name: str, given: Array) -> Tensor:
    """An index input of any datatype as int32 or int64, with the dimensions that it should have."""
    values = to_tensor(given)
    whole = values if values.dtype in INDEX_DTYPES else values.long()
    if values.is_floating_point() and (changed := whole != values).any():
        raise ServiceError(f"{name} must hold whole numbers, got {float(values[changed][0])}")
    if name == "page_table":
        return whole[None] if whole.dim() == 1 else whole
    return whole.reshape(-1) if whole.dim() == 0 or whole.shape[1:] == (1,) else whole


def _read_scores(scores: Tensor) -> Tensor:
    if scores.dim() == 1:
        scores = scores[None]
    if scores.dtype in SCORE_DTYPES:
        return scores
    if scores.dtype == torch.uint8:
        raise ServiceError("UINT8 scores could be whole numbers or FP8; send INT16 or FP16")
    narrow = scores.float()
    if scores.dim() != 2 or scores.shape[1] > MAX_COLUMNS:
        return narrow  # refused by the checks that follow
    if ((narrow.to(scores.dtype) == scores) | narrow.isnan()).all() and (
        scores.is_floating_point() or (narrow.abs() <= 2**24).all()
    ):
        return narrow
    # Rounding to FP32 could turn different scores into ties. Replace each score by its place in
    # the sorted row, which selects the same positions and which FP32 holds exactly.
    ordered, order = scores.sort(dim=1)
    rises = (ordered[:, 1:] != ordered[:, :-1]) & ~ordered[:, :-1].isnan()
    ranks = torch.nn.functional.pad(rises.cumsum(1), (1, 0)).float()
    return narrow.scatter_(1, order, ranks)
