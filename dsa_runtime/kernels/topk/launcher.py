"""Launches topk.cu."""

import enum
from typing import NamedTuple

from torch import Tensor

from dsa_runtime.jit.gpu import describe_gpu
from dsa_runtime.jit.launch import Launch, Launcher
from dsa_runtime.jit.loader import Grid
from dsa_runtime.kernels.common.mapping import (
    DESTINATION_ADDRESSES,
    describe_destination,
    describe_indices,
)
from dsa_runtime.kernels.topk.plan import Form, TopkArguments, choose_geometry
from dsa_runtime.settings.config import KernelConfig

_ADDRESSES = ("scores", "lengths.data", "row_starts.data", *DESTINATION_ADDRESSES)


class RowPath(enum.IntEnum):
    """The ways through the kernel, as its `Path` numbers them."""

    WHOLE = 0
    HELD_RANKED = 1
    HELD_RADIX = 2
    FILTERED_RANKED = 3
    FILTERED_RADIX = 4
    REREAD = 5


TopkTensors = tuple[
    Tensor, Tensor | None, Tensor | None, Tensor, Tensor | None, Tensor | None, Tensor | None
]
"""scores, lengths, row_starts, out, page_table, table_rows and offsets."""


class TopkSettings(NamedTuple):
    k: int
    prefer_large: bool
    keep_first: int
    keep_last: int
    page_size: int
    maps: bool
    """False: the page table only bounds the windows, and positions are written."""
    config: KernelConfig
    paths: int = 0
    """For tests: the address of int32 `[rows]`, which receives each row's `RowPath`."""


@Launcher
def launch_topk(tensors: TopkTensors, settings: TopkSettings) -> Launch:
    scores, lengths, row_starts, out, table, table_rows, offsets = tensors
    (rows, cols), stride = scores.shape, scores.stride(0)
    # The kernel counts a row from the four-score boundary at or before its start.
    slots = cols + 3 if (scores.data_ptr() // scores.element_size() | stride) & 3 else cols
    gpu = describe_gpu(scores.get_device(), settings.config)
    form = Form(scores.dtype, _is_unusual(tensors, settings))
    kernel, threads, cluster, capacity, shared_bytes = choose_geometry(
        gpu, form, rows, slots, settings.k
    )
    arguments = TopkArguments(
        to=describe_destination(
            out, (table, settings.page_size, table_rows, offsets), settings.maps
        ),
        row_stride=stride,
        lengths=describe_indices(lengths),
        row_starts=describe_indices(row_starts),
        paths=settings.paths,
        cols=cols,
        k=settings.k,
        keep_first=settings.keep_first,
        keep_last=settings.keep_last,
        prefer_large=settings.prefer_large,
        capacity=capacity,
    )
    grid = Grid(rows * cluster, threads, cluster, shared_bytes)
    return Launch(kernel, grid, arguments, _ADDRESSES)


def _is_unusual(tensors: TopkTensors, settings: TopkSettings) -> bool:
    """Whether the call needs the kernel that is compiled for any arguments."""
    _, lengths, row_starts, out, table, table_rows, offsets = tensors
    if settings.keep_first or settings.keep_last or settings.page_size.bit_count() > 1:
        return True
    if out.stride(1) != 1 or (table is not None and table.stride(1) != 1):
        return True
    indices = lengths, row_starts, table, table_rows, offsets
    return any(each is not None and each.element_size() != 4 for each in indices)
