"""The sizes of the buffers in which candidates travel, and of candidates.cuh's `RowLists`."""

QUAD_WORDS = 4
"""Places in a buffer are counted in quads of int32 words. The first quad is a header."""
ROW_LISTS_WORDS = 8


def list_quads(k: int) -> int:
    """The size of a list of `k` positions, or of their keys."""
    return -(-k // QUAD_WORDS)
