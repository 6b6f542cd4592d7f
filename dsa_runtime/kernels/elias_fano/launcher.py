"""Launches encode.cu and decode.cu."""

from typing import Any, NamedTuple

from torch import Tensor

from dsa_runtime.config.settings import KernelConfig
from dsa_runtime.jit.gpu import Gpu, describe_gpu
from dsa_runtime.jit.launch import Launch, Launcher
from dsa_runtime.jit.loader import Build, Grid
from dsa_runtime.kernels.common.header import (
    RECEIVED_ADDRESSES,
    MismatchTarget,
    describe_rows,
)
from dsa_runtime.kernels.common.mapping import (
    DESTINATION_ADDRESSES,
    MappingFields,
    describe_destination,
    is_unusual,
)
from dsa_runtime.kernels.common.sources import kernel_source
from dsa_runtime.kernels.mapping.launcher import mapping_defines

GROUP_SIZE, MAX_LOW_BITS = 8, 15  # as in code.cuh

ENCODE_ROWS = kernel_source("elias_fano/encode.cu", "encode_rows")
DECODE_ROWS = kernel_source("elias_fano/decode.cu", "decode_rows")


class RowCode(NamedTuple):
    """The sizes of a coded row of `k` columns."""

    k: int
    low_bits: int

    @property
    def groups(self) -> int:
        return -(-self.k // GROUP_SIZE)

    @property
    def row_words(self) -> int:
        """The int32 words of a coded row."""
        return -(-self.groups * (2 + self.low_bits) // 4)

    @property
    def defines(self) -> dict[str, int]:
        return {"DSA_K": self.k, "DSA_LOW_BITS": self.low_bits}


def code_builds(gpu: Gpu, code: RowCode) -> list[Build]:
    decoders = (
        DECODE_ROWS.build(gpu, code.defines | mapping_defines(each)) for each in (False, True)
    )
    return [ENCODE_ROWS.build(gpu, code.defines), *decoders]


def launch_encoding(code: RowCode, positions: Tensor, coded: Tensor, config: KernelConfig) -> None:
    """Write int32 `[rows, k]` positions to a contiguous `[rows, row_words]`."""
    _encode((positions, coded), (code, config))


def launch_decoding(
    code: RowCode,
    out: Tensor,
    mapping: MappingFields,
    config: KernelConfig,
    source: Tensor,
    places: Tensor | None,
    mismatch: MismatchTarget | None,
) -> None:
    """As `launch_mapping`, for a `source` of coded rows."""
    table, page_size, table_rows, offsets = mapping
    _decode((out, table, table_rows, offsets, source, places), (code, page_size, mismatch, config))


@Launcher
def _encode(tensors: Any, settings: tuple[RowCode, KernelConfig]) -> Launch:
    (positions, _), (code, config) = tensors, settings
    row_stride, column_stride = positions.stride()
    arguments = ENCODE_ROWS.arguments(row_stride=row_stride, column_stride=column_stride)
    kernel = ENCODE_ROWS.load(describe_gpu(positions.get_device(), config), code.defines)
    return Launch(kernel, _grid(len(positions), code), arguments, ("positions", "coded"))


@Launcher
def _decode(
    tensors: Any, settings: tuple[RowCode, int, MismatchTarget | None, KernelConfig]
) -> Launch:
    out, table, table_rows, offsets, source, _ = tensors
    code, page_size, mismatch, config = settings
    mapping = table, page_size, table_rows, offsets
    arguments = DECODE_ROWS.arguments(
        to=describe_destination(out, mapping), received=describe_rows(source, mismatch)
    )
    defines = code.defines | mapping_defines(is_unusual(out, mapping))
    kernel = DECODE_ROWS.load(describe_gpu(out.get_device(), config), defines)
    per_call = *DESTINATION_ADDRESSES, *RECEIVED_ADDRESSES
    return Launch(kernel, _grid(len(out), code), arguments, per_call)


def _grid(rows: int, code: RowCode) -> Grid:
    """A block takes a row, with a thread for each group, in whole warps."""
    return Grid(rows, -(-code.groups // 32) * 32)
