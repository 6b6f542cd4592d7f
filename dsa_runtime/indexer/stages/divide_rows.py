"""Stages for ranks that divide a batch by whole rows.

Under `DividedRows`, a rank copies its rows into a batch of their own. That batch always has
`rows_each` rows, of which the last few may be empty. The stages that follow score and select in it
as in any other. Under `Sharded`, a rank's rows are strided views, and only its header is written.
"""

from collections.abc import Iterable

import torch

from dsa_runtime.cache.key_format import PAGE_TOKENS
from dsa_runtime.cache.windows import Windows
from dsa_runtime.indexer.batch import Batch
from dsa_runtime.indexer.division.balance import assign_rows
from dsa_runtime.indexer.division.modes import DividedRows
from dsa_runtime.indexer.layout import BatchLayout, Layout
from dsa_runtime.indexer.stages.base import Frame, KernelStage, Stage
from dsa_runtime.indexer.stages.divide_keys import divided_windows, division_settings
from dsa_runtime.jit.gpu import Gpu
from dsa_runtime.jit.launch import BoundLaunch
from dsa_runtime.jit.loader import Build
from dsa_runtime.kernels.division import launcher
from dsa_runtime.kernels.division.shapes import AssignmentShape
from dsa_runtime.kernels.header.launcher import WRITE_HEADER
from dsa_runtime.sync.gathered_rows import write_header
from dsa_runtime.sync.header import HEADER_WORDS


class MakeContiguous(Stage):
    """`AssignRows` copies whole rows as 16-byte vectors."""

    def run(self, frame: Frame) -> Frame:
        queries, weights, cache, windows = frame.batch
        if not queries.is_contiguous() or queries.data_ptr() % 16:
            queries = queries.clone(memory_format=torch.contiguous_format)
        return frame._replace(batch=Batch(queries, weights.contiguous(), cache, windows))


class AssignRows(KernelStage):
    """Writes the rows' places and the header, and copies this rank's rows to `own_work`."""

    def bind(self, frame: Frame) -> tuple[BoundLaunch, Frame]:
        queries, weights, cache, (table, _, _, longest) = frame.batch
        shape, (_, heads, head_size) = _shape(frame), queries.shape
        rows, words = shape.rows_each, head_size * queries.element_size() // 4
        parts = frame.buffers.own_work.split([rows * heads * words, rows * heads, 2 * rows])
        own_queries = parts[0].view(queries.dtype).view(rows, heads, head_size)
        own_weights, windows = (
            parts[1].view(torch.float32).view(rows, heads),
            parts[2].view(2, rows),
        )
        copies = queries, own_queries, weights, own_weights
        written = windows, frame.buffers.row_places, frame.buffers.part
        tensors = *divided_windows(frame), *copies, *written, table
        launch = launcher.launch_assignment.bind(tensors, (shape, division_settings(frame)))
        own = Batch(
            own_queries, own_weights, cache, Windows(table, windows[0], windows[1], longest)
        )
        return launch, frame._replace(batch=own)

    def kernels(self, layout: Layout, gpu: Gpu) -> Iterable[Build]:
        return launcher.planner_builds(launcher.ASSIGN_ROWS, gpu, PAGE_TOKENS)

    @staticmethod
    def copy_words(rows: int, batch: BatchLayout) -> int:
        """Return the int32 words that a copy of `rows` rows takes."""
        query_words = batch.key_format.head_size * batch.query_dtype.itemsize // 4
        return rows * (batch.heads * (query_words + 1) + 2)


class AssignRowsOnCpu(Stage):
    def run(self, frame: Frame) -> Frame:
        shape, (queries, weights, cache, windows) = _shape(frame), frame.batch
        places = assign_rows(shape, windows.lengths)
        ranks = places // shape.rows_each
        torch.stack([ranks, places % shape.rows_each], 1, out=frame.buffers.row_places)
        frame.digest.write_on_cpu(frame.buffers.part[:HEADER_WORDS], windows.lengths)
        own = (ranks == frame.context.mode.rank).nonzero()[:, 0]
        rows = torch.cat([own, own.new_zeros(shape.rows_each - len(own))])
        lengths = windows.lengths[rows]
        lengths[len(own) :] = 0
        if queries.element_size() == 1:  # not every release of torch can index FP8
            queries = queries.view(torch.uint8)[rows].view(queries.dtype)
        else:
            queries = queries[rows]
        windows = windows._replace(lengths=lengths, table_rows=windows.owners()[rows])
        return frame._replace(batch=Batch(queries, weights[rows], cache, windows))


class WriteHeader(Stage):
    def run(self, frame: Frame) -> Frame:
        request, part = frame.request, frame.buffers.part
        if request.cache is None:  # this rank has no row, and was given no batch
            part[:HEADER_WORDS] = 0
        else:
            shape, windows = (len(request.queries), 0), (request.windows.lengths, None)
            write_header(part, shape, windows, frame.digest, frame.context.config)
        return frame

    def kernels(self, layout: Layout, gpu: Gpu) -> Iterable[Build]:
        return [WRITE_HEADER.build(gpu, {})]


def _shape(frame: Frame) -> AssignmentShape:
    assert isinstance(frame.context.mode, DividedRows)
    return frame.context.mode.shape
