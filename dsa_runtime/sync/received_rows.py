"""Under `broadcast`, a follower's check that the leader's positions fit the follower's own windows.

It runs only on the CPU. The leader's rows have no header, and a GPU would have to be waited for.
"""

from torch import Tensor

from dsa_runtime.sync.errors import PeerError


def check_received(positions: Tensor, lengths: Tensor) -> None:
    """Raise `PeerError`, on this rank alone, if a `[rows, k]` position is past its window."""
    last, lengths = positions.amax(1), lengths.clamp(min=0)
    if (outside := last >= lengths).any():
        row = int(outside.nonzero()[0])
        raise PeerError(
            f"the leader selected position {int(last[row])} for row {row}, but on this rank that "
            f"row's length is {int(lengths[row])}; pass the same lengths on every rank"
        )
