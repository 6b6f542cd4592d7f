"""The first level: a step that selects keys and, from the same scores, the best blocks of keys."""

from typing import Any

import torch
from torch import Tensor

from dsa_runtime.arguments import as_tensor
from dsa_runtime.errors import ArgumentError
from dsa_runtime.indexer.batch import Batch
from dsa_runtime.indexer.blocks.key_blocks import check_blocks
from dsa_runtime.indexer.step import IndexerStep
from dsa_runtime.kernels.blocks.launcher import MaximaTensors, launch_maxima
from dsa_runtime.runtime import TopKRuntime
from dsa_runtime.sync.step import RowShare, Step
from dsa_runtime.topk.overlap import overlaps_itself
from dsa_runtime.topk.request import UNMAPPED, IndexMap, Selection, prepare_output
from dsa_runtime.topk.run import run_selection


class PublishingStep(Step):
    """A row of its result is `k` positions and then the blocks, so that both travel together.

    A block's score is the best of its keys'. The newest block is always kept.
    """

    def __init__(self, step: IndexerStep, publish: Any, device: torch.device) -> None:
        self._step, self._given, self._device, self.phase = step, publish, device, step.phase

    def run(self, runtime: TopKRuntime, out: Tensor | None) -> Tensor:
        """Fill the caller's blocks, and return the positions."""
        both = runtime.run(self)
        blocks = as_tensor("publish.blocks", self._given.blocks, written=True)
        if overlaps_itself(blocks):
            raise ArgumentError(
                f"publish.blocks has strides {blocks.stride()}, so it shares memory"
            )
        rows, k = len(both), both.shape[1] - blocks.shape[1]
        blocks.copy_(both[:, k:])
        return prepare_output(out, rows, k, self._device).copy_(both[:, :k])

    def result_shape(self, out: Tensor | None) -> tuple[int, int]:
        rows, k = self._step.result_shape(None)
        self._blocks = check_blocks("publish", self._given, rows, self._device)
        return rows, k + self._blocks.blocks.shape[1]

    def check_mapping(self, rows: int, device: torch.device) -> IndexMap:
        return UNMAPPED

    def fill(self, share: RowShare, out: Tensor) -> None:
        if not len(out):
            return
        step, backend, (blocks, size) = self._step, share.backend, self._blocks
        batch, count = step.check_batch(share.rows, out.device).take(share.own), blocks.shape[1]
        k = out.shape[1] - count
        if not batch.windows.width:
            out.fill_(-1)
            return
        chunks = step.chunks._replace(budget=step.chunks.budget * size // (size + 1))
        skip_up_to = min(k, count * size) if backend.takes_short_windows_unread else 0
        for rows, windows, scores in chunks.score(batch, skip_up_to):
            run_selection(backend, step.rules.selection(scores, windows, k, False), out[rows, :k])
            maxima, counts = self._maxima(batch._replace(windows=windows), scores)
            request = Selection(maxima, counts, count, None, step.rules.tie_break, keep_last=1)
            run_selection(backend, request, out[rows, k:])

    def _maxima(self, batch: Batch, scores: Tensor) -> tuple[Tensor, Tensor]:
        """Each block's score, and each row's number of blocks."""
        blocks, windows = self._blocks, batch.windows
        shape = len(scores), -(-windows.width // blocks.size)
        if scores.is_cpu:
            maxima, whole = scores.new_zeros(shape), windows.width // blocks.size
            in_blocks = scores[:, : whole * blocks.size].unflatten(1, (whole, blocks.size))
            maxima[:, :whole] = in_blocks.amax(2)
            return maxima, -(-windows.lengths.clamp(min=0) // blocks.size)
        maxima, counts = scores.new_empty(shape), scores.new_empty(len(scores), dtype=torch.int32)
        tensors = MaximaTensors(windows.lengths, windows.table_rows, scores, maxima, counts)
        launch_maxima(tensors, blocks.settings(batch, self._step.chunks.kernels))
        return maxima, counts
