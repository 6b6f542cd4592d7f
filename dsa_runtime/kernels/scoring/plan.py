"""Chooses how the Hopper scorer's warpgroups divide a call. No choice here changes a score."""

import itertools
from typing import NamedTuple

from dsa_runtime.kernels.common.pages import PageLayout

_WARPGROUP_THREADS = 128
SWIZZLE_BYTES = 1024  # the period of the swizzle, to which every matrix is aligned
# The query vectors in one wgmma (its N). With fewer, shared memory's bandwidth would be the limit.
_FULL_WIDTH = 128
MAX_SHARING_ROWS = 512
"""The largest batch in which shared_prefix.cuh can look for shared prefixes."""


class ScorerVariant(NamedTuple):
    layout: PageLayout
    heads: int
    rows: int
    """The query rows that one consumer warpgroup holds."""
    warpgroups: int
    """The consumer warpgroups. The block has one more, the producer."""
    row_sets: int
    """How many different sets of rows the consumers hold. Every set is scored on every page."""
    prefix_tile_rows: int = 0
    """The most rows that one read of a shared prefix serves, or 0 not to look for prefixes."""
    stages: int = 12
    """The pages in flight. More hide more latency, but take shared memory from the L1 cache."""

    @property
    def capacity(self) -> int:
        """The most adjacent rows of one sequence that one read of its pages serves."""
        return self.rows * self.row_sets

    @property
    def threads(self) -> int:
        return _WARPGROUP_THREADS * (self.warpgroups + 1)

    @property
    def stage_bytes(self) -> int:
        return -(-self.layout.page_bytes // SWIZZLE_BYTES) * SWIZZLE_BYTES

    @property
    def shared_bytes(self) -> int:
        rows = max(self.warpgroups * self.rows, self.prefix_tile_rows)
        queries = rows * self.heads * self.layout.head_size
        return SWIZZLE_BYTES + queries + self.stages * self.stage_bytes

    def defines(self, compacted: bool = False, wide: bool = False) -> dict[str, int]:
        """`wide` admits int64 index tensors, but each read of an index then waits for the last.

        A variant that looks for prefixes always admits them, because it would otherwise spill.
        """
        names = (*self._fields[1:], "stage_bytes")
        own = {f"DSA_{name.upper()}": getattr(self, name) for name in names}
        return {
            **self.layout.defines(),
            **own,
            "DSA_ANY_ARGUMENTS": wide or self.prefix_tile_rows > 0,
            "DSA_COMPACTED": compacted,
        }


def choose_variant(
    layout: PageLayout,
    heads: int,
    rows_each: int,
    may_share: bool = False,
    four_consumers: bool = False,
) -> ScorerVariant:
    """Choose the variant for a batch.

    Four consumers keep the tensor cores busier than three. Plain decode needs only three, because
    memory is its limit. With three rows of 64 heads, two full sets would score an empty fourth row,
    so such a sequence gets three sets of half the width.

    Args:
        rows_each: the expected number of rows for each sequence, or 0 if it varies.
        may_share: whether shared prefixes are worth looking for in this batch. That search also
            finds a sequence that has more rows than expected.
        four_consumers: for a kernel whose consumers also select, which takes 512 threads.
    """
    full = _FULL_WIDTH // heads
    if rows_each > 2 * full or not (rows_each or may_share):
        return ScorerVariant(layout, heads, full, 4, row_sets=4)
    if full < rows_each <= 3 * full // 2 and not four_consumers:
        return ScorerVariant(layout, heads, full // 2, 6, row_sets=3)
    if rows_each > full:
        return ScorerVariant(layout, heads, full, 4, row_sets=2)
    rows = 1 if rows_each == 1 else full
    if not may_share:
        return ScorerVariant(layout, heads, rows, 4 if four_consumers else 3, row_sets=1)
    # With more stages, so little shared memory is left for L1 that the following top-k is slower.
    return ScorerVariant(layout, heads, rows, 4, row_sets=1, prefix_tile_rows=4 * full, stages=8)


def every_variant(
    layout: PageLayout, heads: int, four_consumers: bool = False
) -> list[ScorerVariant]:
    """Every variant that `choose_variant` can return for these keys and heads."""
    counts = range(2 * _FULL_WIDTH // heads + 2)  # any larger count is treated as the last
    choices = itertools.product(counts, (False, True))
    found = (choose_variant(layout, heads, *each, four_consumers) for each in choices)
    return list(dict.fromkeys(found))
