"""How the Hopper scorer's warpgroups share a call's work. No choice here changes a score."""

from typing import NamedTuple

from dsa_runtime.kernels.common.pages import PageLayout

_WARPGROUP_THREADS = 128
_SWIZZLE_BYTES = 1024  # the period of the swizzle, to which every matrix is aligned
# Query vectors in one matrix instruction. Fewer would be bound by shared memory, not arithmetic.
_FULL_WIDTH = 128


class ScorerVariant(NamedTuple):
    layout: PageLayout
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
        return _WARPGROUP_THREADS * (self.warpgroups + 1)

    @property
    def stage_bytes(self) -> int:
        return -(-self.layout.page_bytes // _SWIZZLE_BYTES) * _SWIZZLE_BYTES

    @property
    def shared_bytes(self) -> int:
        queries = self.warpgroups * self.rows * self.heads * self.layout.head_size
        return _SWIZZLE_BYTES + queries + self.stages * self.stage_bytes

    def defines(self) -> dict[str, int]:
        names = (*self._fields[1:], "stage_bytes")
        own = {f"DSA_{name.upper()}": getattr(self, name) for name in names}
        return {**self.layout.defines(), **own, "DSA_ANY_ARGUMENTS": True}


def choose_variant(layout: PageLayout, heads: int, rows_each: int) -> ScorerVariant:
    """Four warpgroups keep the tensor cores busier than three; decode waits for memory anyway.

    Eight stages score as fast as twelve, but the selection that follows can then be slower.
    """
    full = _FULL_WIDTH // heads
    if 0 < rows_each <= full:
        rows = 1 if rows_each == 1 else full
        return ScorerVariant(layout, heads, rows, 3, split_rows=False, stages=12)
    return ScorerVariant(layout, heads, full, 4, split_rows=True, stages=12)
