"""Launches expansion.cu and select_pooled_keys.cu."""

from typing import NamedTuple

from torch import Tensor

from dsa_runtime.config.limits import MAX_COLUMNS
from dsa_runtime.config.settings import KernelConfig
from dsa_runtime.jit.gpu import describe_gpu
from dsa_runtime.jit.launch import Launch, Launcher
from dsa_runtime.jit.loader import Grid
from dsa_runtime.jit.structs import Struct
from dsa_runtime.kernels.common.mapping import (
    DESTINATION_ADDRESSES,
    MappingFields,
    describe_destination,
    describe_indices,
    has_int64,
    is_unusual,
)
from dsa_runtime.kernels.common.sources import cuda_struct, kernel_source
from dsa_runtime.kernels.topk import launcher as topk
from dsa_runtime.kernels.topk.launcher import TopkSettings, TopkTensors

_THREADS, _COLUMNS_A_BLOCK = 256, 1024
_Expansion = cuda_struct("expansion/expansion.cuh", "Expansion")
EXPAND_POOLED_KEYS = kernel_source("expansion/expansion.cu", "expand_pooled_keys")
SELECT_POOLED_KEYS = kernel_source("expansion/select_pooled_keys.cu", "select_pooled_keys")
_PER_CALL = [f"expansion.{name}" for name in (*DESTINATION_ADDRESSES, "tokens.data")]


class ExpansionTensors(NamedTuple):
    out: Tensor
    table: Tensor | None
    table_rows: Tensor | None
    offsets: Tensor | None
    tokens: Tensor | None
    """Each row's length in tokens, or None to write no tail."""


class ExpansionSettings(NamedTuple):
    tokens_per_key: int
    sees_own_group: bool
    page_size: int
    config: KernelConfig


Expanding = tuple[ExpansionTensors, ExpansionSettings]


@Launcher
def launch_expansion(tensors: tuple[Tensor | None, ...], settings: ExpansionSettings) -> Launch:
    """Takes the `ExpansionTensors`, then the selected keys: contiguous int32 `[rows, k]`."""
    *own, entries = tensors
    assert entries is not None
    expanded = ExpansionTensors._make(own)
    rows, width = expanded.out.shape
    blocks_per_row = -(-width // _COLUMNS_A_BLOCK)
    arguments = EXPAND_POOLED_KEYS.arguments(
        expansion=_describe(expanded, settings), k=entries.shape[1], blocks_per_row=blocks_per_row
    )
    kernel = EXPAND_POOLED_KEYS.load(describe_gpu(entries.get_device(), settings.config), {})
    return Launch(kernel, Grid(rows * blocks_per_row, _THREADS), arguments, [*_PER_CALL, "entries"])


def prepare_pooled_selection(select: tuple[TopkTensors, TopkSettings], expand: Expanding) -> Launch:
    """Fuse a top-k with the expansion. The launch takes the tensors of both, in that order.

    The top-k must not map, and its scores must not be compacted. The expansion must have no
    offsets, and if it has a page table, it must use the top-k's `table_rows`.
    """
    (tensors, _), form, expansion = expand, topk.form_of(*select), _describe(*expand)
    unusual = is_unusual(tensors.out, _mapping(*expand)) or has_int64(tensors.tokens)
    return topk.prepare_launches(
        *select,
        form._replace(any_arguments=form.any_arguments or unusual, source=SELECT_POOLED_KEYS),
        [*(f"topk.{name}" for name in topk.PER_CALL[:-1]), *_PER_CALL],
        lambda own: SELECT_POOLED_KEYS.arguments(topk=own, expansion=expansion),
    )


def _mapping(tensors: ExpansionTensors, settings: ExpansionSettings) -> MappingFields:
    return tensors.table, settings.page_size, tensors.table_rows, tensors.offsets


def _describe(tensors: ExpansionTensors, settings: ExpansionSettings) -> Struct:
    return _Expansion(
        to=describe_destination(tensors.out, _mapping(tensors, settings)),
        tokens=describe_indices(tensors.tokens),
        size=settings.tokens_per_key,
        width=tensors.out.shape[1],
        unseen=not settings.sees_own_group,
        max_tokens=MAX_COLUMNS * settings.tokens_per_key,
    )
