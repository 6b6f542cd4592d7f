"""Sizes in the buffers of candidates that ranks exchange, and of candidates.cuh's `RowLists`."""

VECTOR_WORDS = 4
"""Offsets in a buffer count 16-byte vectors of four int32 words."""
ROW_LISTS_WORDS = 8


def list_vectors(k: int) -> int:
    """Return the number of vectors in a list of `k` positions, or of their keys."""
    return -(-k // VECTOR_WORDS)
