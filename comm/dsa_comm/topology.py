"""`Topology`: how `tp` and `dp` split a job's ranks into groups. Also, ranks' names in messages."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from dsa_comm.errors import SetupError
from dsa_comm.numbers import index_below, positive_int

_V = TypeVar("_V", bound=Hashable)


@dataclass(frozen=True)
class Topology:
    """`dp` process groups of consecutive ranks. The first rank of each is its leader.

    `world_size` is `tp` (data-parallel attention inside one tensor-parallel group, so `dp` must
    divide `tp`) or `tp * dp` (`dp` replicas).
    """

    world_size: int
    tp: int
    dp: int = 1

    def __post_init__(self) -> None:
        for name in ("tp", "dp", "world_size"):
            object.__setattr__(self, name, positive_int(name, getattr(self, name)))
        tp, dp = self.tp, self.dp
        fitting = sorted({tp, tp * dp} if tp % dp == 0 else {tp * dp})
        if self.world_size not in fitting:
            why = f", since dp={dp} does not divide tp" if self.world_size == tp else ""
            raise SetupError(
                f"a world size of {self.world_size} does not fit tp={tp} and dp={dp}{why}: "
                f"start {' or '.join(map(str, fitting))} rank{'s' if tp * dp > 1 else ''}, "
                "or change tp and dp"
            )

    @property
    def group_size(self) -> int:
        """The number of ranks in each group."""
        return self.world_size // self.dp

    @property
    def groups(self) -> tuple[tuple[int, ...], ...]:
        """The global ranks of each group."""
        size = self.group_size
        return tuple(tuple(range(first, first + size)) for first in range(0, self.world_size, size))

    def group_of(self, rank: int) -> int:
        """The index of the group that holds a global rank."""
        return index_below("rank", rank, self.world_size) // self.group_size

    def describe(self) -> str:
        """The groups as `[0,1] [2,3]` or `[0..3] [4..7]`."""
        return " ".join(map(describe_group, self.groups))


def describe_group(ranks: Sequence[int]) -> str:
    if len(ranks) > 2 and list(ranks) == list(range(ranks[0], ranks[-1] + 1)):
        return f"[{ranks[0]}..{ranks[-1]}]"
    return f"[{','.join(map(str, ranks))}]"


def name_ranks(ranks: Sequence[int]) -> str:
    """`rank 2` or `ranks 2, 3`, for messages."""
    return f"rank{'s' if len(ranks) > 1 else ''} {', '.join(map(str, ranks))}"


def ranks_by_value(ranks: Sequence[int], values: Sequence[_V]) -> dict[_V, list[int]]:
    """The ranks that hold each value, given one value for each rank."""
    holders: dict[_V, list[int]] = {}
    for rank, value in zip(ranks, values, strict=True):
        holders.setdefault(value, []).append(rank)
    return holders
