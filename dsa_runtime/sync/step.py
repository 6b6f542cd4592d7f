"""`Step`: a piece of work that fills the rows of a selection, as `TopKRuntime.run` takes it.

A step knows nothing of ranks. The runtime's sync mode says which part this rank computes, moves
the parts between ranks, and then audits and maps the whole. A step checks its caller's arguments
only when it is run, so that a rank with a bad one can still join the collective before it raises.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from dsa_runtime.config.settings import PHASES
from dsa_runtime.errors import ArgumentError
from dsa_runtime.sync.candidates import MergeRules
from dsa_runtime.topk.base import Backend
from dsa_runtime.topk.request import IndexMap


@dataclass(slots=True)
class RowShare:
    """The rows that this rank computes."""

    own: slice
    rows: int
    """In the whole batch."""
    backend: Backend
    mapped: bool
    """Write mapped indices. Otherwise write positions, which the runtime will map."""

    @property
    def size(self) -> int:
        return len(range(self.rows)[self.own])


class Step(ABC):
    phase: str | None = None
    backend: str | Backend | None = None
    """None: the config's backend for `phase`."""

    @abstractmethod
    def result_shape(self, out: Tensor | None) -> tuple[int, int]:
        """`(rows, k)`, from as few arguments as can tell it. With it, a rank can always join."""

    def repeat(self, backend: Backend) -> Tensor | None:
        """Every row, mapped, if a step like this has been checked before. It only saves time."""
        return None

    @abstractmethod
    def check_mapping(self, rows: int, device: torch.device) -> IndexMap:
        """How this rank's positions become its indices. It needs no other argument."""

    @abstractmethod
    def fill(self, share: RowShare, out: Tensor) -> None:
        """Check the arguments, and write the rows of `share`, which may be none, to `out`."""


class WholeRows(NamedTuple):
    """The selection over whole rows, of which a rank holds only some keys. All of it is checked."""

    lengths: Tensor
    row_starts: Tensor | None
    rules: MergeRules
    held_keys: int
    """How many keys of each row this rank has room for."""
    held_lengths: Tensor | None = None
    """`[rows]`: how many it has, if it knows."""


class DivisibleStep(Step):
    """A step that can also be asked for the scores of a slice of each row's keys."""

    @abstractmethod
    def check_rows(self, rows: int, device: torch.device) -> WholeRows:
        """Check the arguments. It comes before `held_scores`."""

    @abstractmethod
    def held_scores(self) -> Iterator[tuple[slice, Tensor]]:
        """Some rows at a time, and their `[rows, held_keys]` scores, valid until the next."""


def check_phase(phase: str | None) -> str | None:
    if phase is not None and phase not in PHASES:
        raise ArgumentError(f"phase must be one of {', '.join(PHASES)} or None, got {phase!r}")
    return phase
