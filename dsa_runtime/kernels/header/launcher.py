"""Launches write_header.cu."""

from typing import Any, NamedTuple

from dsa_runtime.config.settings import KernelConfig
from dsa_runtime.jit.gpu import describe_gpu
from dsa_runtime.jit.launch import Launch, Launcher
from dsa_runtime.jit.loader import Grid
from dsa_runtime.kernels.common.header import describe_digest
from dsa_runtime.kernels.common.mapping import describe_indices
from dsa_runtime.kernels.common.sources import kernel_source

_MAX_THREADS = 1024
WRITE_HEADER = kernel_source("header/write_header.cu", "write_header")


class HeaderSettings(NamedTuple):
    rows: int
    columns: int
    settings_digest: int
    config: KernelConfig


@Launcher
def launch_header(tensors: Any, settings: HeaderSettings) -> Launch:
    """Takes the part, whose header it writes, and the optional lengths, row_starts and tokens."""
    (part, lengths, row_starts, tokens), (rows, columns, digest, config) = tensors, settings
    arguments = WRITE_HEADER.arguments(
        lengths=describe_indices(lengths),
        row_starts=describe_indices(row_starts),
        digest=describe_digest(tokens, digest),
        rows=rows,
        columns=columns,
    )
    kernel = WRITE_HEADER.load(describe_gpu(part.get_device(), config), {})
    per_call = "header", "lengths.data", "row_starts.data", "digest.tokens.data"
    return Launch(kernel, Grid(1, min(-(-rows // 32) * 32, _MAX_THREADS)), arguments, per_call)
