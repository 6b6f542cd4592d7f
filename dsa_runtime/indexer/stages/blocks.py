"""Stages for selecting in two levels: one layer publishes blocks of keys, and others use them.

Within blocks, a row's columns are the keys of its blocks, end to end. The list of blocks is then a
page table from columns back to positions, which the selection applies. The columns' scores come in
one of two ways, with the same bits: `CollectKeys` before scoring, or `PickScores` after it.
"""

import functools
from collections.abc import Iterable

import torch
from torch import Tensor

from dsa_runtime.cache.key_format import PAGE_TOKENS, pages_for
from dsa_runtime.cache.windows import Windows
from dsa_runtime.config.settings import KernelConfig, RuntimeConfig
from dsa_runtime.indexer.batch import Batch
from dsa_runtime.indexer.key_blocks import KeyBlocks
from dsa_runtime.indexer.layout import Layout
from dsa_runtime.indexer.stages.base import Frame, Stage, batch_of
from dsa_runtime.jit.gpu import Gpu
from dsa_runtime.jit.loader import Build
from dsa_runtime.kernels.blocks import launcher
from dsa_runtime.kernels.topk import plan as topk
from dsa_runtime.topk.backends.native import NativeBackend
from dsa_runtime.topk.request import IndexMap, Selection
from dsa_runtime.topk.run import run_selection


class SelectBlocks(Stage):
    """Selects each row's best blocks into the part, after its k positions.

    A block's score is the best of its keys' scores. The newest block is always kept. Our own top-k
    selects them under every backend, because the layers that use them need them in ascending order.
    """

    def run(self, frame: Frame) -> Frame:
        publish, rules = frame.request.publish, frame.request.rules
        assert publish is not None
        maxima, counts = _block_maxima(frame, publish)
        best = Selection(
            maxima, counts, publish.blocks.shape[1], None, rules.tie_break, keep_last=1
        )
        run_selection(_native_backend(frame.context.config), best, frame.selection[:, rules.k :])
        return frame

    def kernels(self, layout: Layout, gpu: Gpu) -> Iterable[Build]:
        assert layout.publish is not None
        forced = topk.Form(torch.float32, any_arguments=True)  # the newest block is forced
        return [launcher.maxima_build(gpu, layout.publish.size), *topk.builds(gpu, forced)]


class CollectKeys(Stage):
    """Copies the keys of each row's blocks into the scratch, and makes those its window."""

    def run(self, frame: Frame) -> Frame:
        batch, within = frame.batch, _blocks_of_chunk(frame)
        (rows, count), page_bytes = within.blocks.shape, batch.cache.key_format.page_bytes
        pages = rows * pages_for(count * within.size)
        room = frame.buffers.scratch[: pages * page_bytes // 4].view(torch.uint8).view(pages, -1)
        if room.is_cpu:
            table, lengths = _collect_on_cpu(batch, within, room)
        else:
            table = within.blocks.new_empty((rows, pages // rows))
            lengths, windows = within.blocks.new_empty(rows), batch.windows
            read = windows.lengths, windows.table_rows, windows.page_table, within.blocks
            tensors = launcher.CollectTensors(*read, batch.cache.data, room, table, lengths)
            launcher.launch_collecting(tensors, _settings(frame, within))
        windows = Windows(table, lengths, None, count * within.size)
        return frame._replace(
            batch=batch._replace(cache=batch.cache.with_pages(room), windows=windows)
        )

    def kernels(self, layout: Layout, gpu: Gpu) -> Iterable[Build]:
        assert layout.within is not None
        return [launcher.collect_build(gpu, batch_of(layout).key_format, layout.within.size)]


class PickScores(Stage):
    """From the scores of whole rows, picks those of each row's blocks."""

    def run(self, frame: Frame) -> Frame:
        (blocks, size), scores, windows = _blocks_of_chunk(frame), frame.scores, frame.batch.windows
        every = -(-windows.width // size)
        blocks = blocks[:, :every]
        by_block = scores.as_strided((len(scores), every, size), (scores.stride(0), size, 1))
        places = blocks.long().clamp_(0, every - 1)[:, :, None].expand(-1, -1, size)
        windows = windows._replace(lengths=_count_columns(windows, KeyBlocks(blocks, size)))
        picked = by_block.gather(1, places).flatten(1)
        return frame._replace(batch=frame.batch._replace(windows=windows), scores=picked)


class SelectWithin(Stage):
    """Selects among the columns, and maps them back to positions in the whole row."""

    def run(self, frame: Frame) -> Frame:
        (k, tie_break, first, last), lengths = frame.request.rules, frame.batch.windows.lengths
        to_positions = IndexMap(*_blocks_of_chunk(frame))
        request = Selection(frame.scores, lengths, k, None, tie_break, first, last, to_positions)
        run_selection(frame.context.backend, request, frame.selection)
        return frame

    def kernels(self, layout: Layout, gpu: Gpu) -> Iterable[Build]:
        return topk.builds(gpu, topk.Form(torch.float32, layout.forced > 0))


@functools.cache
def _native_backend(kernels: KernelConfig) -> NativeBackend:
    return NativeBackend(RuntimeConfig(kernels=kernels))


def _blocks_of_chunk(frame: Frame) -> KeyBlocks:
    assert frame.request.within is not None
    blocks, size = frame.request.within
    if len(blocks) != len(frame.scores):
        blocks = blocks[frame.context.mode.own_rows(len(blocks))][frame.rows]
    return KeyBlocks(blocks.contiguous(), size)


def _settings(frame: Frame, blocks: KeyBlocks) -> launcher.BlockSettings:
    _, _, cache, windows = frame.batch
    sizes = blocks.size, len(windows.page_table), windows.width
    return launcher.BlockSettings(cache.key_format, *sizes, frame.context.config)


def _block_maxima(frame: Frame, blocks: KeyBlocks) -> tuple[Tensor, Tensor]:
    """Return each block's score, and each row's number of blocks."""
    scores, windows, size = frame.window_scores, frame.batch.windows, blocks.size
    shape = len(scores), -(-windows.width // size)
    if scores.is_cpu:
        # Only a row's last block can be partial, and that one is kept whatever its score.
        maxima, whole = scores.new_zeros(shape), windows.width // size
        maxima[:, :whole] = scores[:, : whole * size].unflatten(1, (whole, size)).amax(2)
        return maxima, -(-windows.lengths.clamp(min=0) // size)
    maxima, counts = scores.new_empty(shape), scores.new_empty(len(scores), dtype=torch.int32)
    tensors = launcher.MaximaTensors(windows.lengths, windows.table_rows, scores, maxima, counts)
    launcher.launch_maxima(tensors, _settings(frame, blocks))
    return maxima, counts


def _collect_on_cpu(batch: Batch, within: KeyBlocks, room: Tensor) -> tuple[Tensor, Tensor]:
    """Copy each row's keys to its share of the pages in `room`. Return their table and lengths."""
    (blocks, size), (_, _, cache, windows) = within, batch
    table = torch.arange(len(room), dtype=torch.int32).view(len(blocks), -1)
    lengths, layout = _count_columns(windows, within), cache.key_format
    for row, (sequence, length) in enumerate(zip(windows.owners(), lengths.tolist(), strict=True)):
        if length:  # a padding row may name no sequence
            column = torch.arange(length)
            key = blocks[row, column // size] * size + column % size
            source = windows.page_table[sequence, key // PAGE_TOKENS], key % PAGE_TOKENS
            target = table[row, column // PAGE_TOKENS], column % PAGE_TOKENS
            for to, stored in zip(layout.split(room), layout.split(cache.data), strict=True):
                to[target] = stored[source]
    return table, lengths


def _count_columns(windows: Windows, within: KeyBlocks) -> Tensor:
    """Return int32 `[rows]`: how many keys of each row's blocks lie inside its window."""
    blocks, size = within
    lengths = windows.mapping.cut(windows.lengths).clamp(0, windows.width).int()
    seen = lengths[:, None] - blocks.clamp(-1, windows.width).mul_(size)
    return seen.clamp_(0, size).masked_fill_(blocks < 0, 0).sum(1, dtype=torch.int32)
