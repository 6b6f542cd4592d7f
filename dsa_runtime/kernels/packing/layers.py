"""Launches the kernels that compress, decompress and summarise a layer's int32 `[rows, k]`.

The rows may have any strides, and there must be at least one.
"""

from collections.abc import Sequence

from torch import Tensor

from dsa_runtime.config.settings import KernelConfig
from dsa_runtime.jit.gpu import describe_gpu
from dsa_runtime.jit.launch import Launch, Launcher
from dsa_runtime.jit.loader import Grid, KernelSource
from dsa_runtime.kernels.common.sources import kernel_source

THREADS = 256  # kThreads in rice.cuh
MEASURE_ROWS = kernel_source("packing/measure_rows.cu", "measure_rows")
ENCODE_ROWS = kernel_source("packing/encode_rows.cu", "encode_rows")
DECODE_ROWS = kernel_source("packing/decode_rows.cu", "decode_rows")
SUMMARISE_ROWS = kernel_source("packing/summarise_rows.cu", "summarise_rows")


def launch_summarising(rows: Tensor, summary: Tensor) -> None:
    """Write each row's count of positions and largest value to contiguous int32 `[2, rows]`."""
    _launch((rows,), (SUMMARISE_ROWS, "summary"), (summary.data_ptr(),))


def launch_measuring(rows: Tensor, directory: Tensor) -> None:
    """Write the rows' table, and then their `stream_sizes`, to contiguous int64 `[6, rows]`."""
    _launch((rows,), (MEASURE_ROWS, "directory"), (directory.data_ptr(),))


def launch_encoding(rows: Tensor, directory: Tensor, streams: Sequence[Tensor]) -> None:
    """Write the rows to the contiguous `streams`, as encode_rows.cu requires them."""
    _launch((rows,), (ENCODE_ROWS, "layer"), _words(directory, 0, streams))


def launch_decoding(out: Tensor, directory: Tensor, first: int, streams: Sequence[Tensor]) -> None:
    """Fill `out` with a layer's rows from number `first` on. The `streams` are contiguous."""
    _launch((out,), (DECODE_ROWS, "layer"), _words(directory, first, streams))


def _words(directory: Tensor, first: int, streams: Sequence[Tensor]) -> list[int]:
    """A `LayerStreams`. It is no part of the layout, since every layer has other lengths."""
    start = directory.data_ptr() + first * directory.element_size()
    return [start, directory.stride(0), *(stream.data_ptr() for stream in streams)]


@Launcher
def _launch(tensors: tuple[Tensor], settings: tuple[KernelSource, str]) -> Launch:
    (rows,), (source, field) = tensors, settings
    kernel = source.load(describe_gpu(rows.get_device(), KernelConfig()), {})
    arguments = source.arguments()
    arguments.rows.row_stride, arguments.rows.column_stride = rows.stride()
    arguments.rows.k = rows.shape[1]
    return Launch(kernel, Grid(len(rows), THREADS), arguments, ("rows.data", field))
