"""Launches plan_chunks.cu and later_chunks.cu, which run only on Hopper."""

import torch

from dsa_runtime.jit.gpu import Gpu
from dsa_runtime.jit.launch import Launch
from dsa_runtime.jit.loader import Build, Grid
from dsa_runtime.kernels.common.pages import PageLayout
from dsa_runtime.kernels.common.sources import kernel_source
from dsa_runtime.kernels.scoring import launcher as scoring
from dsa_runtime.kernels.scoring.launcher import ScoringSettings, ScoringTensors
from dsa_runtime.kernels.scoring.plan import ScorerVariant, choose_variant, every_variant
from dsa_runtime.kernels.topk import launcher as topk
from dsa_runtime.kernels.topk.launcher import TopkSettings, TopkTensors
from dsa_runtime.kernels.topk.plan import CANDIDATE_BYTES, LONG_FEW, Form

PLAN_CHUNKS = kernel_source("chunks/plan_chunks.cu", "plan_chunks")
LATER_CHUNKS = kernel_source("chunks/later_chunks.cu", "later_chunks")

_MAX_PLANNER_WARPS, _PLANNER_WARP_ROWS = 32, 128  # as in plan_chunks.cu
_SELECTOR = LONG_FEW._replace(clusters=False, register_tiles=1)
_FORM = Form(torch.float32, any_arguments=True, compacted=True)


def compaction_bytes(rows: int) -> tuple[int, int]:
    """Return the sizes of a `Compaction`'s starts and of its plan, for at most one chunk a row."""
    return 8 * (rows + 1), 4 * (rows + 4)


def planning_build(gpu: Gpu, layout: PageLayout, wide: bool = False) -> Build:
    defines = scoring.portable_defines(layout, 0) | {"DSA_ANY_ARGUMENTS": wide}
    return PLAN_CHUNKS.build(gpu, defines)


def later_chunk_builds(gpu: Gpu, layout: PageLayout, heads: int) -> list[Build]:
    """Every variant that `prepare_later_chunks` can launch for these keys and heads."""
    variants = every_variant(layout, heads, four_consumers=True)
    return [_later_chunk_build(gpu, each) for each in variants if not each.prefix_tile_rows]


def _later_chunk_build(gpu: Gpu, variant: ScorerVariant) -> Build:
    return LATER_CHUNKS.build(scoring.with_wgmma(gpu), later_defines(variant))


def prepare_planning(
    gpu: Gpu, tensors: ScoringTensors, settings: ScoringSettings, room: int
) -> Launch:
    """Plan for `room` scores of scratch. Takes lengths, table_rows and a `Compaction`."""
    kernel = planning_build(gpu, settings.layout, tensors.has_int64).load()
    arguments = PLAN_CHUNKS.arguments(call=scoring.describe_call(tensors, settings, 1), room=room)
    per_call = "call.lengths.data", "call.table_rows.data", "call.compaction"
    warps = min(-(-len(tensors.scores) // _PLANNER_WARP_ROWS), _MAX_PLANNER_WARPS)
    return Launch(kernel, Grid(1, 32 * warps), arguments, per_call)


def prepare_later_chunks(
    gpu: Gpu,
    score: tuple[ScoringTensors, ScoringSettings],
    select: tuple[TopkTensors, TopkSettings],
) -> Launch:
    """The launch takes the first chunk's tensors for scoring and selecting, then the cache."""
    tensors, settings = score
    heads = tensors.queries.shape[1]
    variant = choose_variant(settings.layout, heads, settings.rows_each, four_consumers=True)
    kernel = _later_chunk_build(gpu, variant).load()
    arguments = LATER_CHUNKS.arguments(
        **scoring.hopper_arguments(tensors, settings, variant),
        topk=topk.describe_topk(*select, _SELECTOR.tile),
    )
    shared_bytes = max(variant.shared_bytes, _SELECTOR.tile * CANDIDATE_BYTES)
    grid = Grid(gpu.multiprocessors, variant.threads, shared_bytes=shared_bytes)
    per_call = [*scoring.TENSOR_FIELDS, *(f"topk.{name}" for name in topk.PER_CALL), "cache"]
    return Launch(kernel, grid, arguments, per_call)


def later_defines(variant: ScorerVariant) -> dict[str, int]:
    own = {"DSA_LATER_CHUNKS": True}
    return {**variant.defines(compacted=True), **_SELECTOR.defines(_FORM, hopper=True), **own}
