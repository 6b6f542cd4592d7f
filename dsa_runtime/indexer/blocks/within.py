"""The second level: a step that selects only among the keys of each row's blocks.

Those keys, end to end, are the row's columns. The list of blocks is then a page table from columns
back to positions, which the selection applies. Scores come in one of two ways, with the same bits:
a long row's keys are copied together and scored, and a short row is scored whole and picked from.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from dsa_runtime.cache.key_format import PAGE_TOKENS, pages_for
from dsa_runtime.cache.windows import Windows
from dsa_runtime.config.settings import KernelConfig
from dsa_runtime.errors import ConfigError
from dsa_runtime.indexer.batch import Batch
from dsa_runtime.indexer.blocks.key_blocks import KeyBlocks, check_blocks
from dsa_runtime.indexer.chunks import Chunks, query_floats, scratch_floats
from dsa_runtime.indexer.step import IndexerStep
from dsa_runtime.kernels.blocks.launcher import CollectTensors, launch_collecting
from dsa_runtime.sync.step import RowShare, Step
from dsa_runtime.topk.request import UNMAPPED, IndexMap, Selection
from dsa_runtime.topk.run import run_selection

# Copying a key for one row costs about as much as scoring it for this many that share its reading.
_ROWS_FOR_A_COPY = 8

_Scored = Iterator[tuple[slice, Tensor, Tensor]]
"""Some rows at a time, their scores by column, and how many columns each has."""


class WithinStep(Step):
    def __init__(self, step: IndexerStep, within: Any) -> None:
        self._step, self._given, self.phase = step, within, step.phase

    def result_shape(self, out: Tensor | None) -> tuple[int, int]:
        return self._step.result_shape(out)

    def check_mapping(self, rows: int, device: torch.device) -> IndexMap:
        return UNMAPPED

    def fill(self, share: RowShare, out: Tensor) -> None:
        if not len(out):
            return
        step, k = self._step, out.shape[1]
        batch = step.check_batch(share.rows, out.device).take(share.own)
        within = check_blocks("within", self._given, share.rows, out.device)
        if out.is_cpu:
            within.check_order()
        blocks, size = within = KeyBlocks(within.blocks[share.own].contiguous(), within.size)
        if not (width := batch.windows.width):
            out.fill_(-1)
            return
        sharing = min(max(len(out) // max(len(batch.windows.page_table), 1), 1), _ROWS_FOR_A_COPY)
        score = _score_whole if width <= blocks.shape[1] * size * sharing else _score_copies
        skip_up_to = k if share.backend.takes_short_windows_unread else 0
        for rows, scores, lengths in score(step.chunks, batch, within, skip_up_to):
            mapping = IndexMap(blocks[rows], size)
            request = Selection(scores, lengths, k, None, *step.rules[1:], mapping)
            run_selection(share.backend, request, out[rows])


def _score_whole(chunks: Chunks, batch: Batch, within: KeyBlocks, skip_up_to: int) -> _Scored:
    size, every = within.size, -(-batch.windows.width // within.size)
    blocks = within.blocks[:, :every]
    # A block also takes its number as int64, and twice more while its keys are counted.
    chunks = chunks._replace(budget=chunks.budget * size // (2 * size + 6))
    for rows, windows, scores in chunks.score(batch, skip_up_to):
        by_block = scores.as_strided((len(scores), every, size), (scores.stride(0), size, 1))
        places = blocks[rows].long().clamp_(0, every - 1)[:, :, None].expand(-1, -1, size)
        lengths = _count_columns(windows, KeyBlocks(blocks[rows], size))
        yield rows, by_block.gather(1, places).flatten(1), lengths


def _score_copies(chunks: Chunks, batch: Batch, within: KeyBlocks, skip_up_to: int) -> _Scored:
    (rows, count), layout = within.blocks.shape, batch.cache.key_format
    pages = pages_for(count * within.size)
    key_bytes = pages * layout.page_bytes
    score_bytes = 4 * (pages * PAGE_TOKENS + query_floats(batch))
    if not (fitting := chunks.budget // (key_bytes + score_bytes)):
        raise ConfigError(
            f"one row's {count} blocks need {key_bytes + score_bytes} bytes, but memory_budget is "
            f"{chunks.budget}; raise it"
        )
    floats = scratch_floats(fitting * key_bytes, rows * key_bytes // 4)
    scratch = torch.empty(4 * floats, dtype=torch.uint8, device=batch.cache.device)
    chunks = chunks._replace(budget=fitting * score_bytes)
    for first in range(0, rows, fitting):
        part = batch.take(slice(first, first + fitting))
        own = KeyBlocks(within.blocks[first : first + fitting], within.size)
        room = scratch[: len(own.blocks) * key_bytes].view(-1, layout.page_bytes)
        windows = _collect(part, own, room, chunks.kernels)
        copies = part._replace(cache=part.cache.with_pages(room), windows=windows)
        for some, windows, scores in chunks.score(copies, skip_up_to):
            yield slice(first + some.start, first + some.stop), scores, windows.lengths


def _collect(batch: Batch, within: KeyBlocks, room: Tensor, config: KernelConfig) -> Windows:
    """Copy each row's keys into its share of the pages of `room`, and return their windows."""
    (blocks, size), cache, windows = within, batch.cache, batch.windows
    rows, columns = len(blocks), blocks.shape[1] * size
    if room.is_cuda:
        table, lengths = blocks.new_empty((rows, len(room) // rows)), blocks.new_empty(rows)
        given = windows.lengths, windows.table_rows, windows.page_table, blocks, cache.data
        tensors = CollectTensors(*given, room, table, lengths)
        launch_collecting(tensors, within.settings(batch, config))
        return Windows(table, lengths, None, columns)
    table = torch.arange(len(room), dtype=torch.int32).view(rows, -1)
    lengths, layout = _count_columns(windows, within), cache.key_format
    for row, (owner, length) in enumerate(zip(windows.owners(), lengths.tolist(), strict=True)):
        if length:  # a padding row may name no sequence
            column = torch.arange(length)
            key = blocks[row, column // size] * size + column % size
            source = windows.page_table[owner, key // PAGE_TOKENS], key % PAGE_TOKENS
            target = table[row, column // PAGE_TOKENS], column % PAGE_TOKENS
            for to, stored in zip(layout.split(room), layout.split(cache.data), strict=True):
                to[target] = stored[source]
    return Windows(table, lengths, None, columns)


def _count_columns(windows: Windows, within: KeyBlocks) -> Tensor:
    """int32 `[rows]`: the keys in a row's blocks that its window holds."""
    blocks, size = within
    lengths = windows.mapping.cut(windows.lengths).clamp(0, windows.width).int()
    seen = lengths[:, None] - blocks.clamp(-1, windows.width).mul_(size)
    return seen.clamp_(0, size).masked_fill_(blocks < 0, 0).sum(1, dtype=torch.int32)
