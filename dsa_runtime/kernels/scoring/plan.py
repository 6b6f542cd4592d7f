"""How the Hopper scorer's warpgroups share a call's work. No choice here changes a score."""

from typing import NamedTuple

from dsa_runtime.kernels.common.pages import PageLayout

_WARPGROUP_THREADS = 128
SWIZZLE_BYTES = 1024  # the period of the swizzle, to which every matrix is aligned
# Query vectors in one matrix instruction. Fewer would be bound by shared memory, not arithmetic.
_FULL_WIDTH = 128
MOST_SHARING_ROWS = 512
"""As in sharing.cuh."""


class ScorerVariant(NamedTuple):
    layout: PageLayout
    heads: int
    rows: int
    """Query rows that a warpgroup holds."""
    warpgroups: int
    crews: int
    """Sets of warpgroups that hold different rows and read the same pages."""
    bundle_rows: int = 0
    """The most rows that read a page which their sequences share. 0: it does not look for those."""
    stages: int = 12
    """Pages in flight."""

    @property
    def capacity(self) -> int:
        """The most neighbouring rows of one sequence that share a reading of its pages."""
        return self.rows * self.crews

    @property
    def threads(self) -> int:
        return _WARPGROUP_THREADS * (self.warpgroups + 1)

    @property
    def stage_bytes(self) -> int:
        return -(-self.layout.page_bytes // SWIZZLE_BYTES) * SWIZZLE_BYTES

    @property
    def shared_bytes(self) -> int:
        rows = max(self.warpgroups * self.rows, self.bundle_rows)
        queries = rows * self.heads * self.layout.head_size
        return SWIZZLE_BYTES + queries + self.stages * self.stage_bytes

    def defines(self, packed: bool = False) -> dict[str, int]:
        names = (*self._fields[1:], "stage_bytes")
        own = {f"DSA_{name.upper()}": getattr(self, name) for name in names}
        return {
            **self.layout.defines(),
            **own,
            "DSA_ANY_ARGUMENTS": True,
            "DSA_PACKED": packed,
        }


def choose_variant(
    layout: PageLayout, heads: int, rows_each: int, may_share: bool = False
) -> ScorerVariant:
    """Four warpgroups keep the tensor cores busier than three; decode waits for memory anyway.

    Args:
        rows_each: how many rows each sequence seems to have; 0 if they differ.
        may_share: the batch is one in which shared pages are worth looking for. That search also
            finds a sequence with more rows than expected.
    """
    full = _FULL_WIDTH // heads
    if rows_each > 2 * full or not (rows_each or may_share):
        return ScorerVariant(layout, heads, full, 4, crews=4)
    if rows_each > full:
        return ScorerVariant(layout, heads, full, 4, crews=2)
    rows = 1 if rows_each == 1 else full
    if not may_share:
        return ScorerVariant(layout, heads, rows, 3, crews=1)
    # With more stages, so little is left for L1 that the selection which follows is slower.
    return ScorerVariant(layout, heads, rows, 4, crews=1, bundle_rows=4 * full, stages=8)


def every_variant(layout: PageLayout, heads: int) -> list[ScorerVariant]:
    """Every variant that `choose_variant` can return for these keys and heads."""
    counts = range(2 * _FULL_WIDTH // heads + 2)  # any larger count is treated as the last
    found = (choose_variant(layout, heads, n, shares) for n in counts for shares in (False, True))
    return list(dict.fromkeys(found))
