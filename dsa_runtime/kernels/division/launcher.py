"""Launches divide_keys.cu, score_key_ranges.cu, select_key_ranges.cu and assign_rows.cu.

A rank's `part` is the buffer that it contributes to the collective.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from dsa_runtime.config.settings import KernelConfig
from dsa_runtime.jit.gpu import Gpu, describe_gpu
from dsa_runtime.jit.launch import Launch, Launcher
from dsa_runtime.jit.loader import Build, Grid, KernelSource
from dsa_runtime.jit.structs import Struct
from dsa_runtime.kernels.common.candidates import list_vectors
from dsa_runtime.kernels.common.header import describe_digest
from dsa_runtime.kernels.common.mapping import describe_indices, has_int64
from dsa_runtime.kernels.common.pages import PageLayout
from dsa_runtime.kernels.common.sources import cuda_struct, kernel_source
from dsa_runtime.kernels.division.shapes import (
    MAX_DIVIDED_ROWS,
    MAX_TILES,
    MIN_PAGES_PER_RANK,
    AssignmentShape,
    DivisionShape,
)
from dsa_runtime.kernels.scoring import launcher as scoring
from dsa_runtime.kernels.scoring.plan import ScorerVariant, every_variant
from dsa_runtime.kernels.topk.plan import (
    CANDIDATE_BYTES,
    LARGE_TILE,
    LONG_FEW,
    MAX_CLUSTER_SIZE,
    MAX_K_FOR_ONE_TILE,
    SELECT_TOPK,
    Form,
    Role,
    TopkVariant,
)

_DividedBatch = cuda_struct("division/batch.cuh", "DividedBatch")
_RowCopy = cuda_struct("division/assign_rows.cu", "RowCopy")
DIVIDE_KEYS = kernel_source("division/divide_keys.cu", "divide_keys")
SCORE_KEY_RANGES = kernel_source("division/score_key_ranges.cu", "score_key_ranges")
SELECT_KEY_RANGES = kernel_source("division/select_key_ranges.cu", "select_key_ranges")
ASSIGN_ROWS = kernel_source("division/assign_rows.cu", "assign_rows")

_BATCH_ADDRESSES = "batch.lengths.data", "batch.table_rows.data", "batch.digest.tokens.data"
_DIVISION_ADDRESSES = *_BATCH_ADDRESSES, "key_ranges", "lists", "part"
_MIN_PLANNER_THREADS = 128
_VECTORS_CLEARED_PER_THREAD = 8
_MAX_SELECTING_BLOCKS = 240  # select_key_ranges.cu can count subclusters for this many


class DividedWindows(NamedTuple):
    """The tensors that the division reads. A launch takes their addresses first."""

    lengths: Tensor
    table_rows: Tensor | None
    tokens: Tensor | None
    """Each row's length in tokens, for the header's digest."""


class DivisionSettings(NamedTuple):
    """What the launches of one rank's share depend on, besides their tensors' layout."""

    rank: int
    width: int
    page_tokens: int
    keep_first: int
    keep_last: int
    prefer_large: bool
    settings_digest: int
    config: KernelConfig


def planner_defines(page_tokens: int, wide: bool) -> dict[str, int]:
    return {
        "DSA_ANY_ARGUMENTS": wide,
        "DSA_PAGE_TOKENS": page_tokens,
        "DSA_MAX_ROWS": MAX_DIVIDED_ROWS,
        "DSA_MAX_TILES": MAX_TILES,
        "DSA_MIN_PAGES_PER_RANK": MIN_PAGES_PER_RANK,
    }


def scorer_defines(variant: ScorerVariant, wide: bool) -> dict[str, int]:
    return {**variant.defines(), **planner_defines(variant.layout.page_tokens, wide)}


def selector_for(k: int) -> TopkVariant:
    """The role `SCHEDULED` is the one that lets several rows share a cluster."""
    return (LONG_FEW if k <= MAX_K_FOR_ONE_TILE else LARGE_TILE)._replace(role=Role.SCHEDULED)


def selector_defines(variant: TopkVariant, hopper: bool) -> dict[str, int]:
    form = Form(torch.float32, any_arguments=False)
    return {**variant.defines(form, hopper), "DSA_MAX_ROWS": MAX_DIVIDED_ROWS}


def planner_builds(source: KernelSource, gpu: Gpu, page_tokens: int) -> list[Build]:
    """The variants of `DIVIDE_KEYS` or `ASSIGN_ROWS`, for int32 and int64 index tensors."""
    return [source.build(gpu, planner_defines(page_tokens, wide)) for wide in (False, True)]


def scorer_builds(gpu: Gpu, layout: PageLayout, heads: int) -> list[Build]:
    """Every variant that `prepare_key_range_scoring` can launch for these keys and heads."""
    return [
        SCORE_KEY_RANGES.build(scoring.with_wgmma(gpu), scorer_defines(variant, wide))
        for variant in every_variant(layout, heads)
        for wide in (False, True)
    ]


def selector_build(gpu: Gpu, k: int) -> Build:
    return SELECT_KEY_RANGES.build(gpu, selector_defines(selector_for(k), gpu.hopper))


@Launcher
def launch_division(tensors: Any, settings: tuple[DivisionShape, DivisionSettings]) -> Launch:
    """Divide the keys among the ranks, and clear this rank's part.

    The tensors are the `DividedWindows`; the key ranges, the lists and the part, which are written;
    and the page table, of which only the shape and strides are used.
    """
    windows, table, (shape, call) = DividedWindows(*tensors[:3]), tensors[-1], settings
    arguments = _describe_division(windows, table, shape, call)
    gpu = describe_gpu(table.get_device(), call.config)
    threads = max(-(-shape.rows // 32) * 32, _MIN_PLANNER_THREADS)
    clearing = -(-shape.part_vectors // (threads * _VECTORS_CLEARED_PER_THREAD))
    grid = Grid(1 + min(clearing, gpu.multiprocessors - 1), threads)
    kernel = DIVIDE_KEYS.load(gpu, planner_defines(call.page_tokens, has_int64(*windows)))
    return Launch(kernel, grid, arguments, _DIVISION_ADDRESSES)


def prepare_key_range_scoring(
    score: tuple[scoring.ScoringTensors, scoring.ScoringSettings],
    windows: DividedWindows,
    table: Tensor,
    settings: tuple[DivisionShape, DivisionSettings],
) -> Launch:
    """Fuse `launch_division` with scoring every row's key range, on a GPU that has `wgmma`.

    The launch takes the scoring's tensors, the division's, and then the cache.
    """
    (tensors, how), (shape, call) = score, settings
    gpu = describe_gpu(tensors.scores.get_device(), call.config)
    pages = -(-tensors.scores.numel() // (call.page_tokens * shape.ranks))
    variant = scoring.hopper_variant(gpu, tensors, how, pages)
    kernel = SCORE_KEY_RANGES.load(
        scoring.with_wgmma(gpu), scorer_defines(variant, has_int64(*windows, table))
    )
    arguments = SCORE_KEY_RANGES.arguments(
        scoring=scoring.HOPPER_SCORER.arguments(**scoring.hopper_arguments(*score, variant)),
        division=_describe_division(windows, table, *settings),
    )
    per_call = [f"scoring.{name}" for name in scoring.TENSOR_FIELDS]
    per_call += [f"division.{name}" for name in _DIVISION_ADDRESSES]
    per_call.append("scoring.cache")
    grid = Grid(gpu.multiprocessors, variant.threads, shared_bytes=variant.shared_bytes)
    return Launch(kernel, grid, arguments, per_call)


def flat_table(table: Tensor) -> Tensor | None:
    """Return a view of the page table whose row e starts at element e.

    Choosing a row of this view lets a window start at any page. The view's shape says one column,
    but kernels read as far along a row as the original table allows. Returns None if the table is
    empty, or has more elements than an int32 can count.
    """
    (tables, pages), (down, across) = table.shape, table.stride()
    elements = (tables - 1) * down + (pages - 1) * across + 1
    usable = table.numel() and max(elements, down, across) < 2**31
    return table.as_strided((elements, 1), (1, across)) if usable else None


@Launcher
def launch_selection(tensors: Any, settings: tuple[DivisionShape, DivisionSettings]) -> Launch:
    """Select from some rows' key ranges. It takes float32 scores, the ranges, and the part."""
    (scores, _, _), (shape, call) = tensors, settings
    gpu, variant = describe_gpu(scores.get_device(), call.config), selector_for(shape.k)
    kernel = selector_build(gpu, shape.k).load()
    spare = kernel.spare_shared_bytes
    capacity = variant.capacity(spare)
    cluster_size, clusters = 1, gpu.multiprocessors
    for size in (MAX_CLUSTER_SIZE, 8, 4, 2) if gpu.hopper else ():
        # Asking for all the shared memory keeps a second block off the multiprocessor.
        if resident := kernel.resident_clusters(variant.threads, size, spare):
            cluster_size, clusters = size, resident
            break
    clusters = min(clusters, len(scores), _MAX_SELECTING_BLOCKS // cluster_size)
    topk = SELECT_TOPK.arguments(
        row_stride=scores.stride(0),
        rows=len(scores),
        k=shape.k - call.keep_first - call.keep_last,
        prefer_large=call.prefer_large,
        capacity=capacity,
    )
    grid = Grid(clusters * cluster_size, variant.threads, cluster_size, capacity * CANDIDATE_BYTES)
    return Launch(
        kernel, grid, SELECT_KEY_RANGES.arguments(topk=topk), ("topk.scores", "key_ranges", "part")
    )


@Launcher
def launch_assignment(tensors: Any, settings: tuple[AssignmentShape, DivisionSettings]) -> Launch:
    """Assign whole rows to ranks, and copy this rank's rows into a batch of their own.

    The tensors are the `DividedWindows`, all queries, this rank's queries, all float32 weights,
    this rank's weights, this rank's `[2, rows]` windows, each row's rank and index in that rank,
    the part, and the page table. Queries and weights are contiguous, and the queries are aligned to
    16 bytes.
    """
    windows, (queries, _, weights, *_, table) = DividedWindows(*tensors[:3]), tensors[3:]
    shape, call = settings
    arguments = ASSIGN_ROWS.arguments(
        batch=_describe_batch(windows, table, shape, call),
        queries=_RowCopy(size=queries[0].nbytes // 16),
        weights=_RowCopy(size=weights.shape[1]),
        tile_rows=shape.tile_rows,
        tiles=shape.tiles,
    )
    gpu = describe_gpu(table.get_device(), call.config)
    copies = "queries.source", "queries.target", "weights.source", "weights.target"
    return Launch(
        ASSIGN_ROWS.load(gpu, planner_defines(call.page_tokens, has_int64(*windows))),
        Grid(shape.rows_each // shape.tile_rows + 1, MAX_TILES),
        arguments,
        (*_BATCH_ADDRESSES, *copies, "windows", "places", "header"),
    )


def _describe_division(
    windows: DividedWindows, table: Tensor, shape: DivisionShape, call: DivisionSettings
) -> Struct:
    flat = flat_table(table) is not None
    return DIVIDE_KEYS.arguments(
        batch=_describe_batch(windows, table, shape, call),
        table_stride=table.stride(0) * flat,
        page_stride=table.stride(1) * flat,
        keep_first=call.keep_first,
        keep_last=call.keep_last,
        run_rows=shape.run_rows,
        list_vectors=list_vectors(shape.k),
        part_vectors=shape.part_vectors,
        gathers=shape.gathers,
    )


def _describe_batch(
    windows: DividedWindows,
    table: Tensor,
    shape: DivisionShape | AssignmentShape,
    call: DivisionSettings,
) -> Struct:
    return _DividedBatch(
        lengths=describe_indices(windows.lengths),
        table_rows=describe_indices(windows.table_rows),
        digest=describe_digest(windows.tokens, call.settings_digest),
        rows=shape.rows,
        tables=len(table),
        width=call.width,
        k=shape.k,
        ranks=shape.ranks,
        rank=call.rank,
    )
