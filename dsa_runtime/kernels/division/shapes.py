"""The sizes of what travels when an indexer's work is divided.

They follow from the result's shape and the group's size alone. So a captured collective suits any
lengths, and a rank whose other arguments are wrong can still join it.
"""

import functools
from typing import NamedTuple

from dsa_runtime.kernels.common.candidates import QUAD_WORDS, list_quads

MOST_DIVIDED_ROWS = 512
"""A larger batch has enough rows to be dealt whole, which sends half as many bytes or fewer."""
MOST_TILES = 1024
LEAST_PAGES = 4
"""With fewer pages than this for each rank, reading them costs nothing, and rows go in turn."""

# Rows in a run. Each adds three lists for each cut, and more than this are bound by arithmetic.
_MOST_RUN_ROWS = 8
# The buffer may be this many times the size of the result, or of one with this many rows.
_MOST_TIMES_THE_RESULT, _LEAST_COUNTED_ROWS = 3, 64
_LEAST_TILE_ROWS = 4


class DivisionShape(NamedTuple):
    """For a batch whose keys are divided."""

    rows: int
    k: int
    ranks: int
    gathers: bool
    """Each rank sends a list and its keys for every row. Otherwise the ranks add up one buffer. It
    has a list for each row, and then for each row of each cut: the keys of the piece before the
    cut if that is the row's first, and the list and the keys of the piece after it."""
    run_rows: int
    """The most rows of a sequence that are divided as one."""
    part_quads: int


@functools.lru_cache(maxsize=1024)
def division_shape(rows: int, k: int, ranks: int) -> DivisionShape:
    quads = list_quads(k)
    counted, for_cuts = max(rows, _LEAST_COUNTED_ROWS), 3 * (ranks - 1) * quads
    spare = _MOST_TIMES_THE_RESULT * counted * k // QUAD_WORDS - 1 - counted * quads
    run_rows = min(max(spare // for_cuts, 1), _MOST_RUN_ROWS)
    # Up to 3 * run_rows, gathering every rank's list of every row moves less than the all-reduce.
    if rows <= max(3 * run_rows, _MOST_RUN_ROWS):
        return DivisionShape(rows, k, ranks, True, _MOST_RUN_ROWS, 1 + 2 * rows * quads)
    return DivisionShape(rows, k, ranks, False, run_rows, 1 + rows * quads + run_rows * for_cuts)


class DealingShape(NamedTuple):
    """For a batch whose rows are dealt whole, in tiles of neighbours."""

    rows: int
    k: int
    ranks: int

    @property
    def tile_rows(self) -> int:
        return -(-self.rows // (MOST_TILES * _LEAST_TILE_ROWS)) * _LEAST_TILE_ROWS

    @property
    def tiles(self) -> int:
        return -(-self.rows // self.tile_rows)

    @property
    def rows_each(self) -> int:
        """The room in each rank's part."""
        return -(-self.tiles // self.ranks) * self.tile_rows
