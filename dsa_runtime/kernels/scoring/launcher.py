"""Launches scoring.cu on Hopper, and scoring_portable.cu on every other GPU."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from dsa_runtime.config.settings import KernelConfig
from dsa_runtime.jit.gpu import Gpu, describe_gpu
from dsa_runtime.jit.launch import Launch, Launcher
from dsa_runtime.jit.loader import Build, Grid
from dsa_runtime.jit.structs import Struct
from dsa_runtime.kernels.common.mapping import describe_indices, has_int64
from dsa_runtime.kernels.common.pages import PageLayout
from dsa_runtime.kernels.common.sources import cuda_struct, kernel_source
from dsa_runtime.kernels.scoring.plan import (
    MAX_SHARING_ROWS,
    ScorerVariant,
    choose_variant,
    every_variant,
)
from dsa_runtime.kernels.scoring.tensor_map import page_map

# A block of the portable scorer holds one row, or this many query vectors: 64 in each of 8 warps.
_PORTABLE_VECTORS = 512
_MIN_PAGES_TO_LOOK = 32  # for each block, as in shared_prefix.cuh

ScoringCall = cuda_struct("scoring/scoring.cuh", "ScoringCall")
_TENSORS = "queries", "weights", "scores", "table.data", "lengths.data", "table_rows.data"
TENSOR_FIELDS = [*(f"call.{name}" for name in _TENSORS), "call.compaction"]
"""The fields that take the addresses of the `ScoringTensors`."""
PER_CALL = [*TENSOR_FIELDS, "cache"]
HOPPER_SCORER = kernel_source("scoring/scoring.cu", "score_pages")
PORTABLE_SCORER = kernel_source("scoring/scoring_portable.cu", "score_pages")


class ScoringTensors(NamedTuple):
    queries: Tensor
    weights: Tensor
    scores: Tensor
    """float32 `[rows, columns]`, of whole pages."""
    table: Tensor
    lengths: Tensor
    table_rows: Tensor | None
    chunks: Tensor | None = None
    starts: Tensor | None = None
    """`chunks` and `starts` are a `Compaction`: only its first chunk is scored. Hopper only."""

    @property
    def has_int64(self) -> bool:
        return has_int64(self.table, self.lengths, self.table_rows)


class ScoringSettings(NamedTuple):
    layout: PageLayout
    skip_up_to: int
    """A window of at most this many keys is not scored."""
    rows_each: int
    """The expected number of rows for each sequence, or 0 if it varies. It affects only speed."""
    config: KernelConfig


@Launcher
def launch_scoring(tensors: ScoringTensors, settings: ScoringSettings) -> Launch:
    """After the tensors, the launch takes the words of `describe_cache`."""
    gpu = describe_gpu(tensors.scores.get_device(), settings.config)
    return (_on_hopper if has_wgmma(gpu) else _portably)(gpu, tensors, settings)


def builds(gpu: Gpu, layout: PageLayout, heads: int, compacted: bool) -> list[Build]:
    """Every variant that `launch_scoring` can launch for these keys, heads and int32 windows."""
    if has_wgmma(gpu):
        variants = every_variant(layout, heads)
        return [HOPPER_SCORER.build(with_wgmma(gpu), each.defines(compacted)) for each in variants]
    both = (portable_defines(layout, heads, one_row) for one_row in (False, True))
    return [PORTABLE_SCORER.build(gpu, defines) for defines in both]


def describe_cache(pages: Tensor, layout: PageLayout, config: KernelConfig) -> Sequence[int]:
    """Return the argument words that locate a cache: a TMA tensor map, or a `StridedPages`."""
    gpu = describe_gpu(pages.get_device(), config)
    plain = pages.data_ptr(), pages.shape[0], pages.stride(0)
    return page_map(gpu, layout, *plain) if has_wgmma(gpu) else plain


def portable_defines(layout: PageLayout, heads: int, one_row: bool = False) -> dict[str, int]:
    return {
        **layout.defines(),
        "DSA_HEADS": heads,
        "DSA_ONE_ROW": one_row,
        "DSA_ANY_ARGUMENTS": True,
        "DSA_COMPACTED": False,
    }


def has_wgmma(gpu: Gpu) -> bool:
    return gpu.hopper and gpu.arch == "sm_90"


def with_wgmma(gpu: Gpu) -> Gpu:
    return dataclasses.replace(gpu, arch="sm_90a")


def hopper_arguments(
    tensors: ScoringTensors, settings: ScoringSettings, variant: ScorerVariant
) -> dict[str, object]:
    tile = _tile(variant.capacity, settings.rows_each)
    read_once = variant.row_sets < 4 or 0 < settings.rows_each <= tile
    return {"call": describe_call(tensors, settings, tile), "read_once": read_once}


def hopper_variant(
    gpu: Gpu, tensors: ScoringTensors, settings: ScoringSettings, pages: int
) -> ScorerVariant:
    """Choose the variant for a launch whose rows have at most `pages` pages in all."""
    rows_each, (rows, heads, _) = settings.rows_each, tensors.queries.shape
    may_share = (
        max(rows_each, 1) < rows <= MAX_SHARING_ROWS
        and pages >= _MIN_PAGES_TO_LOOK * gpu.multiprocessors
    )
    return choose_variant(settings.layout, heads, rows_each, may_share)


def _on_hopper(gpu: Gpu, tensors: ScoringTensors, settings: ScoringSettings) -> Launch:
    pages = tensors.scores.numel() // settings.layout.page_tokens
    variant = hopper_variant(gpu, tensors, settings, pages)
    defines = variant.defines(tensors.chunks is not None, tensors.has_int64)
    kernel = HOPPER_SCORER.load(with_wgmma(gpu), defines)
    arguments = HOPPER_SCORER.arguments(**hopper_arguments(tensors, settings, variant))
    grid = Grid(min(gpu.multiprocessors, pages), variant.threads, shared_bytes=variant.shared_bytes)
    return Launch(kernel, grid, arguments, PER_CALL)


def _portably(gpu: Gpu, tensors: ScoringTensors, settings: ScoringSettings) -> Launch:
    layout, heads = settings.layout, tensors.queries.shape[1]
    one_row = settings.rows_each == 1
    kernel = PORTABLE_SCORER.load(gpu, portable_defines(layout, heads, one_row))
    tile = 1 if one_row else _tile(_PORTABLE_VECTORS // heads, settings.rows_each)
    threads, blocks_per_sm = (128, 128 // max(heads, 32)) if one_row else (256, 1)
    blocks = min(blocks_per_sm * gpu.multiprocessors, tensors.scores.numel() // layout.page_tokens)
    arguments = PORTABLE_SCORER.arguments(call=describe_call(tensors, settings, tile))
    return Launch(kernel, Grid(blocks, threads), arguments, PER_CALL)


def _tile(capacity: int, rows_each: int) -> int:
    """Round the tile down so that no sequence's rows straddle two tiles, if they fit in one."""
    return capacity - capacity % rows_each if 0 < rows_each <= capacity else capacity


def describe_call(tensors: ScoringTensors, settings: ScoringSettings, tile: int) -> Struct:
    _, _, scores, table, lengths, table_rows, _, _ = tensors
    return ScoringCall(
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
