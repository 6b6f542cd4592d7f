"""Launches mapping.cu."""

from typing import Any

from torch import Tensor

from dsa_runtime.config.settings import KernelConfig
from dsa_runtime.jit.gpu import Gpu, describe_gpu
from dsa_runtime.jit.launch import Launch, Launcher
from dsa_runtime.jit.loader import Build, Grid
from dsa_runtime.kernels.common.header import RECEIVED_ADDRESSES, MismatchTarget, describe_rows
from dsa_runtime.kernels.common.mapping import (
    DESTINATION_ADDRESSES,
    MappingFields,
    describe_destination,
    is_unusual,
)
from dsa_runtime.kernels.common.sources import kernel_source

_THREADS, _COLUMNS_A_BLOCK = 256, 2048
MAP_POSITIONS = kernel_source("mapping/mapping.cu", "map_positions")


def mapping_defines(any_arguments: bool) -> dict[str, int]:
    return {"DSA_ANY_ARGUMENTS": any_arguments}


def mapping_builds(gpu: Gpu) -> list[Build]:
    return [MAP_POSITIONS.build(gpu, mapping_defines(each)) for each in (False, True)]


def launch_mapping(
    out: Tensor,
    mapping: MappingFields,
    config: KernelConfig,
    source: Tensor | None = None,
    places: Tensor | None = None,
    mismatch: MismatchTarget | None = None,
) -> None:
    """Map int32 `[rows, k]` positions in place, or on their way from a contiguous `source`.

    With `mismatch`, the source is the `[ranks, words]` parts of ranks that each sent whole rows,
    and `places` is as in `GatheredRows.reorder`.
    """
    table, page_size, table_rows, offsets = mapping
    _map((out, table, table_rows, offsets, source, places), (page_size, mismatch, config))


@Launcher
def _map(tensors: Any, settings: tuple[int, MismatchTarget | None, KernelConfig]) -> Launch:
    (out, table, table_rows, offsets, source, _), (page_size, mismatch, config) = tensors, settings
    rows, k = out.shape
    blocks_per_row = -(-k // _COLUMNS_A_BLOCK)
    mapping = table, page_size, table_rows, offsets
    arguments = MAP_POSITIONS.arguments(
        to=describe_destination(out, mapping),
        received=describe_rows(source, mismatch),
        k=k,
        blocks_per_row=blocks_per_row,
    )
    gpu = describe_gpu(out.get_device(), config)
    kernel = MAP_POSITIONS.load(gpu, mapping_defines(is_unusual(out, mapping)))
    per_call = *DESTINATION_ADDRESSES, *RECEIVED_ADDRESSES
    return Launch(kernel, Grid(rows * blocks_per_row, _THREADS), arguments, per_call)
