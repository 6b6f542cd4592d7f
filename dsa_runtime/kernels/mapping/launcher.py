"""Launches mapping.cu."""

import functools
import struct

from torch import Tensor

from dsa_runtime.jit.compiler import SOURCES
from dsa_runtime.jit.loader import Kernel, describe_gpu
from dsa_runtime.kernels.common.arguments import MappingFields, pack_destination
from dsa_runtime.settings.config import KernelConfig

_THREADS = 256
_TAIL = struct.Struct("2i")


def launch_mapping(positions: Tensor, mapping: MappingFields, config: KernelConfig) -> None:
    """Map int32 `[rows, k]` positions in place, on the current stream."""
    rows, k = positions.shape
    blocks_per_row = -(-k // _THREADS)
    arguments = pack_destination(positions, mapping) + _TAIL.pack(k, blocks_per_row)
    _kernel(positions.get_device(), config).launch(arguments, rows * blocks_per_row, _THREADS)


@functools.cache
def _kernel(device: int, config: KernelConfig) -> Kernel:
    return Kernel(describe_gpu(device, config), SOURCES / "mapping/mapping.cu", "map_positions", {})
