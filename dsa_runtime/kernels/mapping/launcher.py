"""Launches mapping.cu."""

from typing import Any

from torch import Tensor

from dsa_runtime.config.settings import KernelConfig
from dsa_runtime.jit.gpu import Gpu, describe_gpu
from dsa_runtime.jit.launch import Launch, Launcher
from dsa_runtime.jit.loader import Build, Grid
from dsa_runtime.jit.structs import INT32, POINTER, c_struct
from dsa_runtime.kernels.common.mapping import (
    DESTINATION_ADDRESSES,
    Destination,
    MappingFields,
    describe_destination,
    is_unusual,
)
from dsa_runtime.kernels.common.sources import kernel_source

_THREADS, _COLUMNS_A_BLOCK = 256, 2048
_Arguments = c_struct(
    "MapArguments",
    to=Destination,
    gathered=POINTER,
    places=POINTER,
    ranks=INT32,
    rows_each=INT32,
    k=INT32,
    blocks_per_row=INT32,
)
MAP_POSITIONS = kernel_source("mapping/mapping.cu", "map_positions", _Arguments)


def mapping_defines(any_arguments: bool) -> dict[str, int]:
    return {"DSA_ANY_ARGUMENTS": any_arguments}


def mapping_builds(gpu: Gpu) -> list[Build]:
    return [MAP_POSITIONS.build(gpu, mapping_defines(each)) for each in (False, True)]


def launch_mapping(
    out: Tensor,
    mapping: MappingFields,
    config: KernelConfig,
    gathered: Tensor | None = None,
    places: Tensor | None = None,
) -> None:
    """Map int32 `[rows, k]` positions in place, or read them from the ranks' `gathered` rows."""
    table, page_size, table_rows, offsets = mapping
    _map((out, table, table_rows, offsets, gathered, places), (page_size, config))


@Launcher
def _map(tensors: Any, settings: tuple[int, KernelConfig]) -> Launch:
    (out, table, table_rows, offsets, gathered, _), (page_size, config) = tensors, settings
    rows, k = out.shape
    ranks, rows_each = (1, rows) if gathered is None else gathered.shape[:2]
    blocks_per_row = -(-k // _COLUMNS_A_BLOCK)
    mapping = table, page_size, table_rows, offsets
    to, defines = describe_destination(out, mapping), mapping_defines(is_unusual(out, mapping))
    return Launch(
        MAP_POSITIONS.load(describe_gpu(out.get_device(), config), defines),
        Grid(rows * blocks_per_row, _THREADS),
        _Arguments(to=to, ranks=ranks, rows_each=rows_each, k=k, blocks_per_row=blocks_per_row),
        (*DESTINATION_ADDRESSES, "gathered", "places"),
    )
