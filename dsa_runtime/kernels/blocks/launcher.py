"""Launches maxima.cu and collect.cu."""

from typing import NamedTuple

from torch import Tensor

from dsa_runtime.config.settings import KernelConfig
from dsa_runtime.jit.gpu import Gpu, describe_gpu
from dsa_runtime.jit.launch import Launch, Launcher
from dsa_runtime.jit.loader import Build, Grid
from dsa_runtime.jit.structs import Struct
from dsa_runtime.kernels.common.mapping import describe_indices
from dsa_runtime.kernels.common.pages import PageLayout
from dsa_runtime.kernels.common.sources import cuda_struct, kernel_source

_MAXIMA_THREADS, _COLLECT_THREADS = 256, 128
_MAXIMA_BLOCKS_PER_SM = 16  # twice what is resident, to balance long rows among short ones

_Windows = cuda_struct("blocks/windows.cuh", "BlockWindows")
_WINDOW_ADDRESSES = "windows.lengths.data", "windows.table_rows.data"
_COLLECTED = "blocks", "cache", "pages", "own_table", "own_lengths"
BLOCK_MAXIMA = kernel_source("blocks/maxima.cu", "block_maxima")
COLLECT_KEYS = kernel_source("blocks/collect.cu", "collect_keys")


class BlockSettings(NamedTuple):
    layout: PageLayout
    block_keys: int
    tables: int
    width: int
    """`tables` is the number of rows in the page table, and `width` the longest possible window."""
    config: KernelConfig


class MaximaTensors(NamedTuple):
    lengths: Tensor
    table_rows: Tensor | None
    scores: Tensor
    """float32 `[rows, columns]`, where the columns are a whole number of pages."""
    maxima: Tensor
    counts: Tensor


class CollectTensors(NamedTuple):
    lengths: Tensor
    table_rows: Tensor | None
    table: Tensor
    blocks: Tensor
    """int32 `[rows, count]`, contiguous in its last dimension."""
    cache: Tensor
    pages: Tensor
    own_table: Tensor
    own_lengths: Tensor


def maxima_build(gpu: Gpu, block_keys: int) -> Build:
    return BLOCK_MAXIMA.build(gpu, {"DSA_BLOCK_KEYS": block_keys})


def collect_build(gpu: Gpu, layout: PageLayout, block_keys: int) -> Build:
    return COLLECT_KEYS.build(gpu, {**layout.defines(), "DSA_BLOCK_KEYS": block_keys})


@Launcher
def launch_maxima(tensors: MaximaTensors, settings: BlockSettings) -> Launch:
    gpu = describe_gpu(tensors.scores.get_device(), settings.config)
    rows, count = tensors.maxima.shape
    enough = -(-_MAXIMA_BLOCKS_PER_SM * gpu.multiprocessors // rows)
    parts = min(-(-count // _MAXIMA_THREADS), enough)
    arguments = BLOCK_MAXIMA.arguments(
        windows=_describe_windows(tensors.lengths, tensors.table_rows, settings),
        scores_stride=tensors.scores.stride(0),
        maxima_stride=tensors.maxima.stride(0),
        parts=parts,
    )
    kernel = maxima_build(gpu, settings.block_keys).load()
    addresses = *_WINDOW_ADDRESSES, "scores", "maxima", "counts"
    return Launch(kernel, Grid(rows * parts, _MAXIMA_THREADS), arguments, addresses)


@Launcher
def launch_collecting(tensors: CollectTensors, settings: BlockSettings) -> Launch:
    lengths, table_rows, table, blocks, cache, _, own_table, _ = tensors
    arguments = COLLECT_KEYS.arguments(
        windows=_describe_windows(lengths, table_rows, settings),
        table=describe_indices(table),
        entry_stride=table.stride(1) * table.element_size(),
        page_stride=cache.stride(0),
        blocks_stride=blocks.stride(0),
        cache_pages=len(cache),
        count=blocks.shape[1],
        pages_each=own_table.shape[1],
    )
    gpu = describe_gpu(cache.get_device(), settings.config)
    kernel = collect_build(gpu, settings.layout, settings.block_keys).load()
    addresses = *_WINDOW_ADDRESSES, "table.data", *_COLLECTED
    return Launch(kernel, Grid(own_table.numel(), _COLLECT_THREADS), arguments, addresses)


def _describe_windows(
    lengths: Tensor, table_rows: Tensor | None, settings: BlockSettings
) -> Struct:
    return _Windows(
        lengths=describe_indices(lengths),
        table_rows=describe_indices(table_rows),
        tables=settings.tables,
        width=settings.width,
    )
