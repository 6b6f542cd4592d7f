"""The sizes of the buffers that ranks exchange when they divide an indexer's work.

The sizes depend only on the result's shape and the number of ranks. So a captured collective stays
valid for any lengths, and a rank whose other arguments are wrong can still join the collective.
"""

import functools
from typing import NamedTuple

from dsa_runtime.kernels.common.candidates import VECTOR_WORDS, list_vectors

MAX_DIVIDED_ROWS = 512
"""A larger batch has enough rows to assign them whole, which sends at most half the bytes."""
MAX_TILES = 1024
"""assign_rows.cu has a thread for each tile of rows."""
MIN_PAGES_PER_RANK = 4
"""A batch with fewer pages than this is too cheap to cut, so its rows go round-robin."""

# A run is adjacent rows of a sequence, which are cut together and share one read of their keys.
# Each row of a run adds three lists for each cut. Longer runs gain nothing: arithmetic limits them.
_MAX_RUN_ROWS = 8
# The buffer may be this many times the result's size, counting a small batch as this many rows.
_MAX_TIMES_THE_RESULT, _MIN_COUNTED_ROWS = 3, 64
_MIN_TILE_ROWS = 4


class DivisionShape(NamedTuple):
    """The buffer's layout for a batch whose keys are divided among the ranks."""

    rows: int
    k: int
    ranks: int
    gathers: bool
    """True for an all-gather, in which each rank sends a list of positions and a list of their keys
    for every row, after its header. False for an all-reduce of one buffer. That buffer starts with
    a header for each rank, and a list of positions for each row. Then it has three lists for each
    row of each cut: the keys of the key range before the cut (if that is the row's first), and the
    positions and the keys of the key range after the cut."""
    run_rows: int
    """The most rows of a sequence that are cut together."""
    part_vectors: int
    """The size of what one rank sends, in 16-byte vectors."""

    @property
    def headers(self) -> int:
        """The number of headers at the start of a part."""
        return 1 if self.gathers else self.ranks


@functools.lru_cache(maxsize=1024)
def division_shape(rows: int, k: int, ranks: int) -> DivisionShape:
    vectors = list_vectors(k)
    counted, for_cuts = max(rows, _MIN_COUNTED_ROWS), 3 * (ranks - 1) * vectors
    spare = _MAX_TIMES_THE_RESULT * counted * k // VECTOR_WORDS - ranks - counted * vectors
    run_rows = min(max(spare // for_cuts, 1), _MAX_RUN_ROWS)
    # Up to 3 * run_rows, gathering every rank's list of every row moves less than the all-reduce.
    if rows <= max(3 * run_rows, _MAX_RUN_ROWS):
        return DivisionShape(rows, k, ranks, True, _MAX_RUN_ROWS, 1 + 2 * rows * vectors)
    part_vectors = ranks + rows * vectors + run_rows * for_cuts
    return DivisionShape(rows, k, ranks, False, run_rows, part_vectors)


class AssignmentShape(NamedTuple):
    """The sizes for a batch whose rows are assigned to ranks whole, in tiles of adjacent rows."""

    rows: int
    k: int
    ranks: int

    @property
    def tile_rows(self) -> int:
        return -(-self.rows // (MAX_TILES * _MIN_TILE_ROWS)) * _MIN_TILE_ROWS

    @property
    def tiles(self) -> int:
        return -(-self.rows // self.tile_rows)

    @property
    def rows_each(self) -> int:
        """The number of rows that each rank sends, some of which may be padding."""
        return -(-self.tiles // self.ranks) * self.tile_rows
