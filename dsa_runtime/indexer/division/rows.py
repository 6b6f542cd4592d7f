"""A batch of many rows, such as prefill's: each rank takes whole rows, of equal total length."""

from dataclasses import replace

import torch
from torch import Tensor

from dsa_comm import Broadcaster
from dsa_runtime.cache.key_format import PAGE_TOKENS
from dsa_runtime.cache.windows import Windows
from dsa_runtime.config.settings import KernelConfig
from dsa_runtime.indexer.batch import Batch
from dsa_runtime.indexer.division.keys import describe_windows
from dsa_runtime.indexer.division.plan import deal_rows
from dsa_runtime.indexer.step import IndexerStep
from dsa_runtime.kernels.division.launcher import Divided, launch_dealing
from dsa_runtime.kernels.division.shapes import DealingShape
from dsa_runtime.sync.modes import SyncMode
from dsa_runtime.sync.step import RowShare
from dsa_runtime.topk.base import Backend
from dsa_runtime.topk.mapping import map_gathered
from dsa_runtime.topk.request import IndexMap


class DealtRows(SyncMode[IndexerStep]):
    """The mode of one call. A rank copies its rows into a batch of their own, and selects."""

    fills_all = False

    def __init__(self, group: Broadcaster, shape: DealingShape) -> None:
        super().__init__(group)
        self._shape = shape

    def describe_call(self, rows: int, k: int) -> str:
        return f"{self.call}(rows={rows}, k={k}, {describe_windows(self._windows)})"

    def blank(self, rows: int, k: int) -> Tensor:
        return super().blank(self._shape.rows_each, k)

    def compute(self, step: IndexerStep, backend: Backend, mapped: bool, out: Tensor) -> Tensor:
        shape = self._shape
        batch = step.check_batch(shape.rows, out.device)
        self._windows = batch.windows
        if out.is_cpu:
            self._places = deal_rows(shape, batch.windows.lengths)
            is_own = self._places // shape.rows_each == self.group.rank_in_group
            own = batch.pick(is_own.nonzero()[:, 0])
        else:
            own = self._deal_on_gpu(batch, step.chunks.kernels)
        count, part = len(own.weights), out.new_empty((shape.rows_each, shape.k))
        if count < len(part):  # a rank whose lengths differ by mistake may read these
            part[count:] = -1
        step = replace(step, queries=own.queries, weights=own.weights, windows=own.windows)
        step.fill(RowShare(slice(0, count, 1), count, backend, mapped), part[:count])
        return part

    def exchange(self, part: Tensor) -> Tensor:
        return self.group.all_gather(part)

    def assemble(
        self, received: Tensor, out: Tensor, mapping: IndexMap, config: KernelConfig
    ) -> None:
        map_gathered(received, self._places, out, mapping, config)

    def _deal_on_gpu(self, batch: Batch, config: KernelConfig) -> Batch:
        """The batch has `rows_each` rows, of which the last may be empty."""
        shape, (table, lengths, table_rows, longest) = self._shape, batch.windows
        queries, weights = batch.queries.detach(), batch.weights.detach().float().contiguous()
        if not queries.is_contiguous() or queries.data_ptr() % 16:
            queries = queries.clone(memory_format=torch.contiguous_format)
        own_queries = queries.new_empty((shape.rows_each, *queries.shape[1:]))
        own_weights = weights.new_empty((shape.rows_each, weights.shape[1]))
        windows = lengths.new_empty((2, shape.rows_each), dtype=torch.int32)
        self._places = windows.new_empty(shape.rows)
        copies = queries, own_queries, weights, own_weights
        call = Divided(
            self.group.rank_in_group, batch.windows.width, PAGE_TOKENS, 0, 0, False, config
        )
        launch_dealing((lengths, table_rows, *copies, windows, self._places, table), (shape, call))
        own_windows = Windows(table, windows[0], windows[1], longest)
        return Batch(own_queries, own_weights, batch.cache, own_windows)
