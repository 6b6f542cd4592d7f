"""The `topk` model on rank 0: checks a request, picks its group, and batches it."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dsa_runtime.service.abilities import Abilities
from dsa_runtime.service.config import ServiceConfig
from dsa_runtime.service.dispatcher import Dispatcher
from dsa_runtime.service.jobs import Answer, Job
from dsa_runtime.service.model import Model, is_bulky, off_loop
from dsa_runtime.service.protocol import InferRequest, Signature
from dsa_runtime.service.refusal import ServiceError
from dsa_runtime.service.tensors import to_tensor, whole_numbers
from dsa_runtime.topk.mapping import map_positions
from dsa_runtime.topk.request import (
    MAX_COLUMNS,
    MAX_K,
    SCORE_DTYPES,
    TIE_BREAKS,
    Mapping,
    Selection,
    check_host_values,
    check_selection,
)

_PER_ROW = ("lengths", "row_starts", "table_rows", "offsets")
# Scores in a batch, padding included. Past this, copying them costs more than launches do.
_BATCH_SCORES = 1 << 21


class TopKJob(Job):
    """Only positions are selected and sent. Requests with any mappings can then share a launch."""

    model = "topk"

    def __init__(
        self, selection: Selection, phase: str | None, verify: bool, batchable: bool
    ) -> None:
        self.selection = selection
        self.rows, self.columns = selection.scores.shape
        self.verify = verify
        self.options = {
            "k": selection.k,
            "phase": phase,
            "tie_break": selection.tie_break,
            "keep_first": selection.keep_first,
            "keep_last": selection.keep_last,
        }
        self.batch_key = (selection.scores.dtype, *self.options.values()) if batchable else None
        self.client_gone: Callable[[], bool] = lambda: False

    def abandoned(self) -> bool:
        return self.client_gone()

    def fits(self, rows: int, columns: int) -> bool:
        return rows * columns <= _BATCH_SCORES

    @staticmethod
    def pack(batch: Sequence["TopKJob"]) -> tuple[dict[str, Any], dict[str, Tensor]]:
        rows, columns = sum(job.rows for job in batch), max(job.columns for job in batch)
        scores = batch[0].selection.scores
        if len(batch) > 1:
            scores = scores.new_empty(rows, columns)
        windows = np.zeros((2, rows), np.int32)
        row = 0
        for job in batch:
            own, selection = slice(row, row + job.rows), job.selection
            if len(batch) > 1:
                scores[own, : job.columns] = selection.scores
            if selection.row_starts is not None:  # an empty row may start anywhere
                windows[1, own] = selection.row_starts.numpy().clip(0, job.columns)
            if selection.lengths is None:
                windows[0, own] = job.columns - windows[1, own]
            else:
                windows[0, own] = np.maximum(selection.lengths.numpy(), 0)
            row += job.rows
        fields = {"rows": rows, "columns": columns, "options": batch[0].options}
        return fields, {"scores": scores, "windows": torch.from_numpy(windows)}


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

    def answer_shape(self, request: InferRequest) -> tuple[int, int]:
        scores = request.inputs["scores"]
        return (len(scores) if scores.ndim > 1 else 1), self.k_of(request)

    async def infer(self, request: InferRequest, client_gone: Callable[[], bool]) -> Answer:
        bulky = is_bulky(request)
        selection = await off_loop(bulky, read_selection, request)
        phase = self.phase_of(request)
        self.abilities.check(phase, selection)
        job = TopKJob(selection, phase, request.flag("verify"), self.abilities.can_batch(phase))
        job.client_gone = client_gone
        answer = await self._pick_group(request).submit(job)
        if not selection.mapping.is_identity:
            kernels = self.abilities.config.kernels
            bulky = bulky or answer.indices.size > MAX_K
            await off_loop(
                bulky, map_positions, to_tensor(answer.indices), selection.mapping, kernels
            )
        return answer

    def _pick_group(self, request: InferRequest) -> Dispatcher:
        """The group that was asked for, or the least loaded; equals take turns."""
        if (group := self.group_of(request)) is not None:
            return self.dispatchers[group]
        self._turn = (self._turn + 1) % len(self.dispatchers)
        in_turn = [*self.dispatchers[self._turn :], *self.dispatchers[: self._turn]]
        return min(in_turn, key=lambda dispatcher: (not dispatcher.answering, dispatcher.load))


def read_selection(request: InferRequest) -> Selection:
    """Bring a request into the form that `select_topk` takes, and make all of its checks."""
    indices = {
        name: whole_numbers(name, to_tensor(values))
        for name, values in request.inputs.items()
        if name != "scores"
    }
    for name, values in indices.items():
        if name == "page_table":
            indices[name] = values[None] if values.dim() == 1 else values
        elif values.dim() == 0 or values.shape[1:] == (1,):
            indices[name] = values.reshape(-1)
    selection = Selection(
        _read_scores(to_tensor(request.inputs["scores"])),
        indices.get("lengths"),
        Model.k_of(request),
        indices.get("row_starts"),
        request.choice("tie_break", TIE_BREAKS),
        request.integer("keep_first", 0, MAX_K) or 0,
        request.integer("keep_last", 0, MAX_K) or 0,
        Mapping(
            indices.get("page_table"),
            request.integer("page_size", 1, MAX_COLUMNS) or 64,
            indices.get("table_rows"),
            indices.get("offsets"),
        ),
    )
    check_selection(selection)
    table = selection.mapping.page_table
    if table is not None and table.numel() == 0 and max(table.shape) > len(selection.scores):
        raise ServiceError(f"page_table has shape {list(table.shape)}, so it holds no page")
    check_host_values(selection)
    return selection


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
