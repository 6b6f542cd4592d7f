"""Launches mapping.cu."""

from torch import Tensor

from dsa_runtime.jit.gpu import describe_gpu
from dsa_runtime.jit.launch import Launch, Launcher
from dsa_runtime.jit.loader import Grid
from dsa_runtime.jit.structs import INT32, c_struct
from dsa_runtime.kernels.common.mapping import (
    DESTINATION_ADDRESSES,
    Destination,
    MappingFields,
    describe_destination,
)
from dsa_runtime.kernels.common.sources import kernel_source
from dsa_runtime.settings.config import KernelConfig

_THREADS = 256
_Arguments = c_struct("MapArguments", to=Destination, k=INT32, blocks_per_row=INT32)
MAP_POSITIONS = kernel_source("mapping/mapping.cu", "map_positions", _Arguments)


def launch_mapping(positions: Tensor, mapping: MappingFields, config: KernelConfig) -> None:
    """Map int32 `[rows, k]` positions in place, on the current stream."""
    table, page_size, table_rows, offsets = mapping
    _map((positions, table, table_rows, offsets), (page_size, config))


@Launcher
def _map(
    tensors: tuple[Tensor, Tensor | None, Tensor | None, Tensor | None],
    settings: tuple[int, KernelConfig],
) -> Launch:
    (positions, table, table_rows, offsets), (page_size, config) = tensors, settings
    rows, k = positions.shape
    blocks_per_row = -(-k // _THREADS)
    to = describe_destination(positions, (table, page_size, table_rows, offsets))
    return Launch(
        MAP_POSITIONS.load(describe_gpu(positions.get_device(), config), {}),
        Grid(rows * blocks_per_row, _THREADS),
        _Arguments(to=to, k=k, blocks_per_row=blocks_per_row),
        DESTINATION_ADDRESSES,
    )
