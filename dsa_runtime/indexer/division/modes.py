"""The sync modes in which `sharded` runs an indexer's call with our own top-k."""

from dataclasses import dataclass

from torch import Tensor

from dsa_comm import Broadcaster
from dsa_runtime.kernels.common.candidates import VECTOR_WORDS
from dsa_runtime.kernels.division.shapes import AssignmentShape, DivisionShape
from dsa_runtime.sync.candidates import CandidateMode
from dsa_runtime.sync.gathered_rows import GatheredRows, Sharded


class ShardedByRows(Sharded):
    """`Sharded`, but a call of few rows is `DividedRows` too, which sends fewer bytes."""


@dataclass(frozen=True)
class DividedKeys(CandidateMode):
    """For few rows, as in decode: each rank scores an equal range of the batch's keys.

    A rank sends the answer of a row that it has whole, and candidates for a row that was cut.
    """

    shape: DivisionShape

    def part_shape(self, rows: int, k: int) -> tuple[int, ...]:
        return (VECTOR_WORDS * self.shape.part_vectors,)

    def exchange(self, group: Broadcaster, part: Tensor) -> Tensor:
        return group.all_gather(part) if self.shape.gathers else group.all_reduce(part)[None]


@dataclass(frozen=True)
class DividedRows(GatheredRows):
    """For many rows, as in prefill: each rank takes whole rows, of about equal total length."""

    shape: AssignmentShape

    def rows_each(self, rows: int) -> int:
        return self.shape.rows_each
