"""Launches expansion.cu."""

from typing import NamedTuple

from torch import Tensor

from dsa_runtime.jit.gpu import describe_gpu
from dsa_runtime.jit.launch import Launch, Launcher
from dsa_runtime.jit.loader import Grid
from dsa_runtime.jit.structs import INT32, POINTER, c_struct
from dsa_runtime.kernels.common.mapping import (
    Destination,
    Indices,
    describe_destination,
    describe_indices,
)
from dsa_runtime.kernels.common.sources import kernel_source
from dsa_runtime.settings.config import KernelConfig
from dsa_runtime.settings.limits import MAX_COLUMNS

_THREADS, _COLUMNS_A_BLOCK = 256, 1024
_Arguments = c_struct(
    "ExpansionArguments",
    to=Destination,
    entries=POINTER,
    tokens=Indices,
    k=INT32,
    width=INT32,
    unseen=INT32,
    most_tokens=INT32,
    blocks_per_row=INT32,
)
EXPAND_GROUPS = kernel_source("expansion/expansion.cu", "expand_groups", _Arguments)


class ExpansionTensors(NamedTuple):
    out: Tensor
    entries: Tensor
    """Contiguous int32 `[rows, k]`."""
    tokens: Tensor | None
    """Each row's length. None: no tail is written."""
    table: Tensor | None
    table_rows: Tensor | None


class ExpansionSettings(NamedTuple):
    tokens_per_key: int
    sees_own_group: bool
    page_size: int
    config: KernelConfig


@Launcher
def launch_expansion(tensors: ExpansionTensors, settings: ExpansionSettings) -> Launch:
    out, entries, tokens, table, table_rows = tensors
    rows, width = out.shape
    blocks_per_row = -(-width // _COLUMNS_A_BLOCK)
    arguments = _Arguments(
        to=describe_destination(out, (table, settings.page_size, table_rows, None)),
        tokens=describe_indices(tokens),
        k=entries.shape[1],
        width=width,
        unseen=not settings.sees_own_group,
        most_tokens=MAX_COLUMNS * settings.tokens_per_key,
        blocks_per_row=blocks_per_row,
    )
    gpu = describe_gpu(out.get_device(), settings.config)
    return Launch(
        EXPAND_GROUPS.load(gpu, {"DSA_TOKENS_PER_KEY": settings.tokens_per_key}),
        Grid(rows * blocks_per_row, _THREADS),
        arguments,
        ("to.out", "entries", "tokens.data", "to.table.data", "to.table_rows.data"),
    )
