"""Launches scoring.cu on Hopper, and scoring_portable.cu on every other GPU."""

import dataclasses
import functools
import struct
from typing import NamedTuple

from torch import Tensor

from dsa_runtime.jit.compiler import SOURCES
from dsa_runtime.jit.loader import Gpu, Kernel, describe_gpu
from dsa_runtime.kernels.common.arguments import pack_indices
from dsa_runtime.kernels.scoring.tensor_map import page_map
from dsa_runtime.settings.config import KernelConfig

_PROBLEM = struct.Struct("3P2q5i4x")
_PORTABLE_CACHE = struct.Struct("Pq2i")
_HOPPER_TAIL = struct.Struct("i52x")  # padded to the tensor map's alignment
_PAGE_TOKENS, _HEAD_SIZE, _STAGE_BYTES, _SWIZZLE_BYTES = 64, 128, 9216, 1024
_PORTABLE_THREADS, _PORTABLE_BLOCKS_PER_SM = 128, 8
# Query vectors in one matrix instruction. Fewer would be bound by shared memory, not arithmetic.
_FULL_WIDTH = 128

WindowFields = tuple[Tensor, Tensor, Tensor | None, int | None]
"""page_table, lengths, table_rows and max_length."""
ScoringFields = tuple[Tensor, Tensor, Tensor, WindowFields, int, int]
"""queries, weights, pages, the windows, skip_up_to and rows_each."""


class Variant(NamedTuple):
    """How a block's warpgroups share the work. No field changes a score."""

    heads: int
    rows: int
    """Query rows that a warpgroup holds."""
    warpgroups: int
    split_rows: bool
    """Warpgroups hold different rows and read the same pages, not the other way round."""
    stages: int
    """Pages in flight."""

    @property
    def capacity(self) -> int:
        """The most rows that share one reading of a page."""
        return self.rows * self.warpgroups if self.split_rows else self.rows

    @property
    def threads(self) -> int:
        return 128 * (self.warpgroups + 1)

    @property
    def shared_bytes(self) -> int:
        queries = self.warpgroups * self.rows * self.heads * _HEAD_SIZE
        return _SWIZZLE_BYTES + queries + self.stages * _STAGE_BYTES

    def defines(self) -> dict[str, int]:
        fields = {f"DSA_{name.upper()}": value for name, value in self._asdict().items()}
        return {**fields, "DSA_ANY_ARGUMENTS": True}


def choose_variant(heads: int, rows_each: int) -> Variant:
    """Four warpgroups keep the tensor cores busier than three; decode waits for memory anyway.

    Eight stages score as fast as twelve, but the selection that follows can then be slower.
    """
    full = _FULL_WIDTH // heads
    if 0 < rows_each <= full:
        return Variant(heads, 1 if rows_each == 1 else full, 3, split_rows=False, stages=12)
    return Variant(heads, full, 4, split_rows=True, stages=12)


def launch_scoring(request: ScoringFields, scores: Tensor, config: KernelConfig) -> None:
    """Write whole pages of float32 `scores`, on the current stream."""
    queries, _, pages, _, _, rows_each = request
    gpu, heads = describe_gpu(scores.get_device(), config), queries.shape[1]
    rows, row_pages = len(scores), scores.shape[1] // _PAGE_TOKENS
    cache = pages.data_ptr(), len(pages), pages.stride(0)
    if not (gpu.hopper and gpu.arch == "sm_90"):
        parts = min(row_pages, -(-_PORTABLE_BLOCKS_PER_SM * gpu.multiprocessors // rows))
        tail = _PORTABLE_CACHE.pack(cache[0], cache[2], cache[1], parts)
        arguments = _pack(request, scores, 1) + tail
        _portable_kernel(gpu, heads).launch(arguments, rows * parts, _PORTABLE_THREADS)
        return
    variant = choose_variant(heads, rows_each)
    tile = variant.capacity
    read_once = 0 < rows_each <= tile
    if read_once:
        tile -= tile % rows_each  # so that no sequence's rows straddle two tiles
    kernel = _hopper_kernel(gpu, variant)
    arguments = (
        page_map(kernel, *cache) + _pack(request, scores, tile) + _HOPPER_TAIL.pack(read_once)
    )
    blocks = min(gpu.multiprocessors, rows * row_pages)
    kernel.launch(arguments, blocks, variant.threads, 1, variant.shared_bytes)


def portable_defines(heads: int) -> dict[str, int]:
    return {"DSA_HEADS": heads, "DSA_ANY_ARGUMENTS": True}


def _pack(request: ScoringFields, scores: Tensor, tile: int) -> bytes:
    """A `Problem` (scoring.cuh)."""
    queries, weights, _, (table, lengths, table_rows, _), skip_up_to, _ = request
    indices = pack_indices(table) + pack_indices(lengths) + pack_indices(table_rows)
    addresses = queries.data_ptr(), weights.data_ptr(), scores.data_ptr()
    strides = scores.stride(0), table.stride(1) * table.element_size()
    return indices + _PROBLEM.pack(
        *addresses, *strides, *scores.shape, len(table), skip_up_to, tile
    )


@functools.cache
def _hopper_kernel(gpu: Gpu, variant: Variant) -> Kernel:
    with_wgmma = dataclasses.replace(gpu, arch="sm_90a")
    return Kernel(with_wgmma, SOURCES / "scoring/scoring.cu", "score_pages", variant.defines())


@functools.cache
def _portable_kernel(gpu: Gpu, heads: int) -> Kernel:
    return Kernel(
        gpu, SOURCES / "scoring/scoring_portable.cu", "score_pages", portable_defines(heads)
    )
