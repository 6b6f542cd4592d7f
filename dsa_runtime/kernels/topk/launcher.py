"""Launches topk.cu."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor

from dsa_runtime.config.settings import KernelConfig
from dsa_runtime.jit.gpu import describe_gpu
from dsa_runtime.jit.launch import Launch, Launcher
from dsa_runtime.jit.structs import Struct
from dsa_runtime.kernels.common.mapping import (
    DESTINATION_ADDRESSES,
    describe_destination,
    describe_indices,
    has_int64,
    is_unusual,
)
from dsa_runtime.kernels.topk.plan import SELECT_TOPK, Form, choose_geometries

PER_CALL = ("scores", "lengths.data", "row_starts.data", *DESTINATION_ADDRESSES, "compaction")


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
    """If False, the page table only limits the windows, and positions are written unmapped."""
    config: KernelConfig
    compacted: bool = False
    """If set, the scores are compacted, and the launch also takes a `Compaction`'s two words."""
    paths: int = 0
    """For tests: the address of int32 `[rows]`, which receives each row's `Path` (row.cuh)."""


@Launcher
def launch_topk(tensors: TopkTensors, settings: TopkSettings) -> Launch:
    per_call = PER_CALL if settings.compacted else PER_CALL[:-1]
    return prepare_launches(tensors, settings, form_of(tensors, settings), per_call)


def form_of(tensors: TopkTensors, settings: TopkSettings) -> Form:
    return Form(tensors[0].dtype, _is_unusual(tensors, settings), settings.compacted)


def prepare_launches(
    tensors: TopkTensors,
    settings: TopkSettings,
    form: Form,
    per_call: Sequence[str],
    wrap: Callable[[Struct], Struct] = lambda arguments: arguments,
) -> Launch:
    """Prepare one launch or two. `wrap` embeds the top-k's arguments in a fused kernel's."""
    scores, lengths, *_ = tensors
    (rows, cols), stride = scores.shape, scores.stride(0)
    # The kernel loads aligned vectors of four scores, so it may start up to 3 before a row does.
    items = cols + 3 if (scores.data_ptr() // scores.element_size() | stride) & 3 else cols
    gpu = describe_gpu(scores.get_device(), settings.config)
    geometries = choose_geometries(gpu, form, rows, items, settings.k, lengths is not None)
    launch = None
    for kernel, grid, capacity, schedule in reversed(geometries):
        arguments = describe_topk(tensors, settings, capacity)
        arguments.schedule = tuple(schedule)
        launch = Launch(kernel, grid, wrap(arguments), per_call, then=launch)
    assert launch is not None
    return launch


def describe_topk(tensors: TopkTensors, settings: TopkSettings, capacity: int) -> Struct:
    """Return the `TopkArguments` without the `PER_CALL` fields, which each launch fills in."""
    scores, lengths, row_starts, out, table, table_rows, offsets = tensors
    mapping = table, settings.page_size, table_rows, offsets
    return SELECT_TOPK.arguments(
        to=describe_destination(out, mapping, settings.maps),
        row_stride=scores.stride(0),
        lengths=describe_indices(lengths),
        row_starts=describe_indices(row_starts),
        paths=settings.paths,
        rows=scores.shape[0],
        cols=scores.shape[1],
        k=settings.k,
        keep_first=settings.keep_first,
        keep_last=settings.keep_last,
        prefer_large=settings.prefer_large,
        capacity=capacity,
    )


def _is_unusual(tensors: TopkTensors, settings: TopkSettings) -> bool:
    """Whether the call needs the kernel that is compiled for any arguments."""
    _, lengths, row_starts, out, table, table_rows, offsets = tensors
    if settings.keep_first or settings.keep_last or has_int64(lengths, row_starts):
        return True
    return is_unusual(out, (table, settings.page_size, table_rows, offsets))
