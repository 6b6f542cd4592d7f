"""The `topk` model on rank 0: checks a request, picks its group, and batches it."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from dsa_runtime.protocol.messages import InferRequest, Signature
from dsa_runtime.protocol.refusal import ServiceError
from dsa_runtime.protocol.tensors import FLOATS, Array, to_array, to_tensor, whole_numbers
from dsa_runtime.service.abilities import Abilities
from dsa_runtime.service.config import ServiceConfig
from dsa_runtime.service.dispatch.dispatcher import Dispatcher
from dsa_runtime.service.dispatch.jobs import Answer, Job, Packed
from dsa_runtime.service.model import BULKY_VALUES, Model, is_bulky, off_loop
from dsa_runtime.settings.limits import MAX_COLUMNS, MAX_K, SCORE_DTYPES, TIE_BREAKS
from dsa_runtime.topk.mapping import map_positions
from dsa_runtime.topk.request import (
    UNMAPPED,
    IndexMap,
    Selection,
    check_host_values,
    check_selection,
)

_PER_ROW = ("lengths", "row_starts", "table_rows", "offsets")
_INDICES = (np.dtype(np.int32), np.dtype(np.int64))
# Scores in a batch, padding included. Past this, copying them costs more than launches do.
_BATCH_SCORES = 1 << 21


class _Rows(NamedTuple):
    """Scores and their windows, checked."""

    scores: Array
    lengths: Array | None
    row_starts: Array | None


class _Options(NamedTuple):
    k: int
    tie_break: str | None
    keep_first: int
    keep_last: int
    phase: str | None


class TopKJob(Job):
    """Only positions are selected and sent. Requests with any mappings can then share a launch."""

    model = "topk"

    def __init__(
        self, given: _Rows, options: _Options, verify: bool, client_gone: Callable[[], bool]
    ) -> None:
        self.given, self.options, self.verify = given, options, verify
        self.rows, self.columns = given.scores.shape
        self.batch_key = (given.scores.dtype, options)
        self._client_gone = client_gone

    def abandoned(self) -> bool:
        return self._client_gone()

    def fits(self, rows: int, columns: int) -> bool:
        return rows * columns <= _BATCH_SCORES

    @staticmethod
    def pack(batch: Sequence["TopKJob"], rows: int, columns: int) -> Packed:
        packed = batch[0].given.scores
        if len(batch) > 1:
            packed = np.empty((rows, columns), packed.dtype)
        windows = np.zeros((2, rows), np.int32)
        row = 0
        for job in batch:
            own, (scores, lengths, starts) = slice(row, row + job.rows), job.given
            if len(batch) > 1:
                packed[own, : job.columns] = scores
            if starts is not None:  # an empty row may start anywhere
                windows[1, own] = starts = starts.clip(0, job.columns)
            if lengths is not None:
                windows[0, own] = np.maximum(lengths, 0)
            else:
                windows[0, own] = job.columns if starts is None else job.columns - starts
            row += job.rows
        given = zip(_Options._fields, batch[0].options, strict=True)
        options = {name: value for name, value in given if value}
        return {"options": options}, {"scores": packed, "windows": windows}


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

    def __init__(
        self, dispatchers: Sequence[Dispatcher], config: ServiceConfig, abilities: Abilities
    ) -> None:
        super().__init__(dispatchers, config, abilities)
        self._turn = 0
        self._check_options = lru_cache(maxsize=256)(partial(_check_options, abilities))

    def answer_shape(self, request: InferRequest) -> tuple[int, int]:
        scores = request.inputs["scores"]
        return (len(scores) if scores.ndim > 1 else 1), self.k_of(request)

    async def infer(self, request: InferRequest, client_gone: Callable[[], bool]) -> Answer:
        options = _Options(
            self.k_of(request),
            request.choice("tie_break", TIE_BREAKS),
            request.integer("keep_first", 0, MAX_K) or 0,
            request.integer("keep_last", 0, MAX_K) or 0,
            self.phase_of(request),
        )
        page_size = request.integer("page_size", 1, MAX_COLUMNS) or 64
        rows, mapping = _plain_rows(request.inputs), UNMAPPED
        if rows is None:
            rows, mapping = await off_loop(is_bulky(request), _any_rows, request.inputs, page_size)
        self._check_options(rows.scores.dtype, options)
        job = TopKJob(rows, options, request.flag("verify"), client_gone)
        if not self.abilities.can_batch(options.phase):
            job.batch_key = None
        answer = await self._pick_group(request).submit(job)
        if not mapping.is_identity:
            bulky = is_bulky(request) or answer.indices.size > MAX_K
            kernels = self.abilities.config.kernels
            await off_loop(bulky, map_positions, to_tensor(answer.indices), mapping, kernels)
        return answer

    def _pick_group(self, request: InferRequest) -> Dispatcher:
        """The group that was asked for, or the least loaded; equals take turns."""
        if (group := self.group_of(request)) is not None or len(self.dispatchers) == 1:
            return self.dispatchers[group or 0]
        self._turn = (self._turn + 1) % len(self.dispatchers)
        in_turn = [*self.dispatchers[self._turn :], *self.dispatchers[: self._turn]]
        return min(in_turn, key=lambda dispatcher: (not dispatcher.answering, dispatcher.load))


def _check_options(abilities: Abilities, dtype: np.dtype[Any], options: _Options) -> None:
    k, tie_break, keep_first, keep_last, phase = options
    no_scores = to_tensor(np.empty((0, 0), dtype))
    selection = Selection(no_scores, None, k, None, tie_break, keep_first, keep_last)
    check_selection(selection)
    abilities.check(phase, selection)


def _plain_rows(inputs: dict[str, Array]) -> _Rows | None:
    """The usual request, cleared without torch, whose calls are slow. None for any other."""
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
            and len(lengths) <= BULKY_VALUES
            and lengths.max(initial=0) <= scores.shape[1]
        )
    return _Rows(scores, lengths, None) if plain else None


def _any_rows(inputs: dict[str, Array], page_size: int) -> tuple[_Rows, IndexMap]:
    """Bring inputs into the form that `select_topk` takes, and make its checks of them."""
    indices = {
        name: whole_numbers(name, to_tensor(values))
        for name, values in inputs.items()
        if name != "scores"
    }
    for name, values in indices.items():
        if name == "page_table":
            indices[name] = values[None] if values.dim() == 1 else values
        elif values.dim() == 0 or values.shape[1:] == (1,):
            indices[name] = values.reshape(-1)
    scores, table = _read_scores(to_tensor(inputs["scores"])), indices.get("page_table")
    lengths, starts = indices.get("lengths"), indices.get("row_starts")
    mapping = IndexMap(table, page_size, indices.get("table_rows"), indices.get("offsets"))
    selection = Selection(scores, lengths, 1, starts, mapping=mapping)
    check_selection(selection)
    if table is not None and table.numel() == 0 and max(table.shape) > len(scores):
        raise ServiceError(f"page_table has shape {list(table.shape)}, so it holds no page")
    check_host_values(selection)
    windows = [None if each is None else each.numpy() for each in (lengths, starts)]
    return _Rows(to_array(scores), *windows), mapping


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
    # Rounding could make ties of scores that differ. Their ranks in the row select the same
    # positions, and FP32 holds every rank exactly.
    ordered, order = scores.sort(dim=1)
    rises = (ordered[:, 1:] != ordered[:, :-1]) & ~ordered[:, :-1].isnan()
    ranks = torch.nn.functional.pad(rises.cumsum(1), (1, 0)).float()
    return narrow.scatter_(1, order, ranks)
