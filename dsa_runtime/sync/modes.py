"""The sync modes: which rows of a call a rank computes, and which collective joins the ranks.

mode             in                         a rank computes            collective
Replicated       here                       every row                  none
Broadcast        here                       every row, or none         broadcast
CodedBroadcast   gathered_rows.py           every row, or none         broadcast
Sharded          gathered_rows.py           every n-th row             all-gather
DividedRows      indexer/division/modes.py  rows of equal total length all-gather
DividedKeys      indexer/division/modes.py  a range of the keys        all-gather or all-reduce
ContextParallel  context_parallel.py        its own slice of the keys  all-gather
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from dsa_comm import Broadcaster


@dataclass(frozen=True)
class SyncMode(ABC):
    """One rank's share of a call.

    A rank computes its *part*, an int32 tensor, and passes it to `exchange`. A part's shape depends
    only on the result's shape, so a rank whose other arguments are wrong can still join with a
    `blank` part, and the others do not wait for ever.
    """

    ranks: int
    rank: int

    call: ClassVar[str] = "select"
    """The method that error messages name."""
    communicates: ClassVar[bool] = True
    merges: ClassVar[bool] = False
    """Whether ranks send candidates for a merge. Then the backend must be exact, and cannot map."""

    @property
    def needs_scores(self) -> bool:
        """Whether this rank computes anything."""
        return True

    @property
    def part_is_result(self) -> bool:
        """Whether the collective, if there is one, works in place on the `[rows, k]` result."""
        return False

    def own_rows(self, rows: int) -> slice:
        """The rows of the batch whose inputs this rank reads."""
        return slice(0, rows if self.needs_scores else 0, 1)

    def part_shape(self, rows: int, k: int) -> tuple[int, ...]:
        """Return the shape of each rank's part, for a result of `[rows, k]`."""
        return rows, k

    def rows_in(self, part: Tensor, result: Tensor) -> Tensor:
        """Return where a rank that selects whole rows writes them, for a `[rows, k]` result."""
        return part

    def blank(self, rows: int, k: int, device: torch.device) -> Tensor:
        """Return the part that a rank sends when its own call has failed.

        Its rows are empty. If it has a header, that says that the call failed.
        """
        return torch.full(self.part_shape(rows, k), -1, dtype=torch.int32, device=device)

    @abstractmethod
    def exchange(self, group: Broadcaster, part: Tensor) -> Tensor:
        """Make the call's one collective, and return what this rank has received."""


class Replicated(SyncMode):
    """Every rank computes every row. A group of one rank always runs in this mode."""

    communicates = False
    part_is_result = True

    def exchange(self, group: Broadcaster, part: Tensor) -> Tensor:
        return part


class Broadcast(SyncMode):
    """The leader, rank 0, computes every row, and the followers only receive."""

    part_is_result = True

    @property
    def needs_scores(self) -> bool:
        return self.rank == 0

    def exchange(self, group: Broadcaster, part: Tensor) -> Tensor:
        return group.broadcast(part)
