"""Launches bf16_scoring.cu. No choice here changes a score."""

from dsa_runtime.jit.gpu import Gpu, describe_gpu
from dsa_runtime.jit.launch import Launch, Launcher
from dsa_runtime.jit.loader import Build, Grid
from dsa_runtime.kernels.common.pages import PageLayout
from dsa_runtime.kernels.common.sources import kernel_source
from dsa_runtime.kernels.scoring.launcher import (
    PER_CALL,
    ScoringSettings,
    ScoringTensors,
    describe_call,
    has_wgmma,
    with_wgmma,
)
from dsa_runtime.kernels.scoring.plan import SWIZZLE_BYTES

_THREADS = 128
# The wgmma path multiplies 32 heads at a time. With four heads, or with a larger head size,
# `mma.sync` is faster.
_WGMMA_HEADS, _WGMMA_HEAD_SIZE = 32, 128
_BLOCKS_PER_SM = 3  # more would leave a thread under the 168 registers that the widest keys need
# A block holds this many query values, 64 KB. With more, one read of the keys would serve more
# rows, but three blocks would no longer fit one of Hopper's multiprocessors.
_QUERY_VALUES = 1 << 15
_MAX_ROWS = 32  # schedule.cuh gives a lane to each row of a tile

BF16_SCORER = kernel_source("bf16_scoring/bf16_scoring.cu", "score_as_bf16")


@Launcher
def launch_bf16_scoring(tensors: ScoringTensors, settings: ScoringSettings) -> Launch:
    """After the tensors, the launch takes the pages' address, number and stride."""
    layout, heads, rows_each = settings.layout, tensors.queries.shape[1], settings.rows_each
    gpu = describe_gpu(tensors.scores.get_device(), settings.config)
    kernel = build(gpu, layout, heads).load()
    n_tile_bytes = 8 * 2 * layout.head_size  # an MMA's N tile: eight bfloat16 query vectors
    n_tiles = (kernel.spare_shared_bytes - SWIZZLE_BYTES) // n_tile_bytes
    vectors = min(8 * n_tiles, _QUERY_VALUES // layout.head_size)
    tile = min(vectors // heads, _MAX_ROWS, rows_each or _MAX_ROWS)
    pages = tensors.scores.numel() // layout.page_tokens
    grid = Grid(
        min(_BLOCKS_PER_SM * gpu.multiprocessors, pages),
        _THREADS,
        shared_bytes=SWIZZLE_BYTES + -(-tile * heads // 8) * n_tile_bytes,
    )
    arguments = BF16_SCORER.arguments(call=describe_call(tensors, settings, tile))
    return Launch(kernel, grid, arguments, PER_CALL)


def build(gpu: Gpu, layout: PageLayout, heads: int) -> Build:
    wgmma = has_wgmma(gpu) and heads >= _WGMMA_HEADS and layout.head_size == _WGMMA_HEAD_SIZE
    return BF16_SCORER.build(with_wgmma(gpu) if wgmma else gpu, defines(layout, heads, wgmma))


def defines(layout: PageLayout, heads: int, wgmma: bool) -> dict[str, int]:
    return {
        **layout.defines(),
        "DSA_HEADS": heads,
        "DSA_THREADS": _THREADS,
        "DSA_WGMMA": wgmma,
        "DSA_BLOCKS_PER_SM": _BLOCKS_PER_SM,
        "DSA_MAX_VECTORS": _QUERY_VALUES // layout.head_size,
        "DSA_ANY_ARGUMENTS": True,
        "DSA_COMPACTED": False,
    }
