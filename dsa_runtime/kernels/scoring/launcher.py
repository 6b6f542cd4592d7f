"""Launches scoring.cu on Hopper, and scoring_portable.cu on every other GPU."""

import dataclasses
from typing import NamedTuple

from torch import Tensor

from dsa_runtime.jit.gpu import Gpu, describe_gpu
from dsa_runtime.jit.launch import Launch, Launcher
from dsa_runtime.jit.loader import Grid
from dsa_runtime.jit.structs import INT32, INT64, POINTER, Struct, c_struct
from dsa_runtime.kernels.common.mapping import Indices, describe_indices
from dsa_runtime.kernels.common.pages import PageLayout
from dsa_runtime.kernels.common.sources import kernel_source
from dsa_runtime.kernels.scoring.plan import choose_variant
from dsa_runtime.kernels.scoring.tensor_map import TENSOR_MAP_ALIGNMENT, TensorMap, page_map
from dsa_runtime.settings.config import KernelConfig

_PORTABLE_THREADS, _PORTABLE_BLOCKS_PER_SM = 128, 8

_Problem = c_struct(
    "Problem",
    table=Indices,
    lengths=Indices,
    table_rows=Indices,
    queries=POINTER,
    weights=POINTER,
    scores=POINTER,
    row_stride=INT64,
    entry_stride=INT64,
    rows=INT32,
    columns=INT32,
    tables=INT32,
    skip_up_to=INT32,
    tile=INT32,
)
_HopperArguments = c_struct(
    "ScoringArguments", TENSOR_MAP_ALIGNMENT, cache=TensorMap, problem=_Problem, read_once=INT32
)
_PortableArguments = c_struct(
    "PortableArguments",
    problem=_Problem,
    cache=POINTER,
    page_stride=INT64,
    pages=INT32,
    parts=INT32,
)
_ADDRESSES = [
    f"problem.{name}"
    for name in ("queries", "weights", "scores", "table.data", "lengths.data", "table_rows.data")
]
HOPPER_SCORER = kernel_source("scoring/scoring.cu", "score_pages", _HopperArguments)
PORTABLE_SCORER = kernel_source("scoring/scoring_portable.cu", "score_pages", _PortableArguments)


class ScoringTensors(NamedTuple):
    queries: Tensor
    weights: Tensor
    scores: Tensor
    """float32 `[rows, columns]`, of whole pages."""
    table: Tensor
    lengths: Tensor
    table_rows: Tensor | None


class ScoringSettings(NamedTuple):
    layout: PageLayout
    cache: tuple[int, int, int]
    """Its address, its number of pages, and the bytes from one to the next."""
    skip_up_to: int
    rows_each: int
    config: KernelConfig


@Launcher
def launch_scoring(tensors: ScoringTensors, settings: ScoringSettings) -> Launch:
    gpu = describe_gpu(tensors.scores.get_device(), settings.config)
    return (_on_hopper if gpu.hopper and gpu.arch == "sm_90" else _portably)(gpu, tensors, settings)


def portable_defines(layout: PageLayout, heads: int) -> dict[str, int]:
    return {**layout.defines(), "DSA_HEADS": heads, "DSA_ANY_ARGUMENTS": True}


def _on_hopper(gpu: Gpu, tensors: ScoringTensors, settings: ScoringSettings) -> Launch:
    layout, rows_each = settings.layout, settings.rows_each
    variant = choose_variant(layout, tensors.queries.shape[1], rows_each)
    tile = variant.capacity
    read_once = 0 < rows_each <= tile
    if read_once:
        tile -= tile % rows_each  # so that no sequence's rows straddle two tiles
    kernel = HOPPER_SCORER.load(dataclasses.replace(gpu, arch="sm_90a"), variant.defines())
    arguments = _HopperArguments(
        cache=page_map(gpu, layout, *settings.cache),
        problem=_describe(tensors, settings, tile),
        read_once=read_once,
    )
    blocks = min(gpu.multiprocessors, tensors.scores.numel() // layout.page_tokens)
    grid = Grid(blocks, variant.threads, shared_bytes=variant.shared_bytes)
    return Launch(kernel, grid, arguments, _ADDRESSES)


def _portably(gpu: Gpu, tensors: ScoringTensors, settings: ScoringSettings) -> Launch:
    layout, (address, pages, page_stride) = settings.layout, settings.cache
    rows, columns = tensors.scores.shape
    filling = -(-_PORTABLE_BLOCKS_PER_SM * gpu.multiprocessors // rows)
    parts = min(columns // layout.page_tokens, filling)
    kernel = PORTABLE_SCORER.load(gpu, portable_defines(layout, tensors.queries.shape[1]))
    arguments = _PortableArguments(
        problem=_describe(tensors, settings, 1),
        cache=address,
        page_stride=page_stride,
        pages=pages,
        parts=parts,
    )
    return Launch(kernel, Grid(rows * parts, _PORTABLE_THREADS), arguments, _ADDRESSES)


def _describe(tensors: ScoringTensors, settings: ScoringSettings, tile: int) -> Struct:
    _, _, scores, table, lengths, table_rows = tensors
    return _Problem(
        table=describe_indices(table),
        lengths=describe_indices(lengths),
        table_rows=describe_indices(table_rows),
        row_stride=scores.stride(0),
        entry_stride=table.stride(1) * table.element_size(),
        rows=scores.shape[0],
        columns=scores.shape[1],
        tables=len(table),
        skip_up_to=settings.skip_up_to,
        tile=tile,
    )
