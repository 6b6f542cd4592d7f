"""The sync modes: which part of a step a rank computes, and what travels."""

from abc import ABC, abstractmethod
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from dsa_comm import Broadcaster
from dsa_runtime.config.settings import KernelConfig
from dsa_runtime.sync.step import RowShare, Step
from dsa_runtime.topk.base import Backend
from dsa_runtime.topk.mapping import map_gathered, map_positions
from dsa_runtime.topk.request import UNMAPPED, IndexMap

AnyStep = TypeVar("AnyStep", bound=Step, contravariant=True)


class SyncMode(ABC, Generic[AnyStep]):
    """A call is `compute`, which may raise; `exchange`, which every rank must reach; `assemble`."""

    call = "select"
    """What the call is named in messages."""
    has_traffic = True
    needs_scores = True
    """Whether this rank is asked to `compute`."""
    fills_all = True
    """Whether this rank computes every row, in the result itself."""
    merges = False
    """Whether ranks send candidates, so that the backend must be exact and cannot map."""

    def __init__(self, group: Broadcaster) -> None:
        self.group = group

    def for_call(self, phase: str | None, rows: int, k: int) -> "SyncMode[Any]":
        """The mode that takes one call. Every rank must come to the same."""
        return self

    def describe_call(self, rows: int, k: int) -> str:
        """All that the ranks' calls must have in common."""
        return f"{self.call}(rows={rows}, k={k})"

    def own_rows(self, rows: int) -> slice:
        return slice(0, rows, 1)

    def blank(self, rows: int, k: int) -> Tensor:
        """What a rank gives to `exchange` when `compute` raised: empty rows."""
        return torch.full((rows, k), -1, dtype=torch.int32, device=self.group.device)

    def compute(self, step: AnyStep, backend: Backend, mapped: bool, out: Tensor) -> Tensor:
        """Do this rank's part, here every row, and return what it gives to `exchange`."""
        rows = out.shape[0]
        step.fill(RowShare(slice(0, rows, 1), rows, backend, mapped), out)
        return out

    @abstractmethod
    def exchange(self, part: Tensor) -> Tensor:
        """Make the call's one collective, and return what this rank then has."""

    def assemble(
        self, received: Tensor, out: Tensor, mapping: IndexMap, config: KernelConfig
    ) -> None:
        """Leave the whole result in `out`, and map it. Here `received` is `out` already."""
        if mapping is not UNMAPPED:
            map_positions(out, mapping, config)


class Replicated(SyncMode[Step]):
    """Every rank computes every row. Also what any mode comes to in a group of one."""

    has_traffic = False

    def exchange(self, part: Tensor) -> Tensor:
        return part


class Broadcast(SyncMode[Step]):
    """The leader computes every row, and the followers only receive."""

    def __init__(self, group: Broadcaster) -> None:
        super().__init__(group)
        self.needs_scores = self.fills_all = group.rank_in_group == 0

    def own_rows(self, rows: int) -> slice:
        return slice(0, rows if self.needs_scores else 0, 1)

    def exchange(self, part: Tensor) -> Tensor:
        return self.group.broadcast(part)


class Sharded(SyncMode[Step]):
    """Rank r computes rows r, r + n, r + 2 n and so on, and an all-gather joins them.

    Neighbouring rows have much the same length, so however lengths rise down the batch, the
    ranks' work differs by at most one row a sequence, and nobody has to read the lengths.
    """

    fills_all = False

    def own_rows(self, rows: int) -> slice:
        return slice(min(self.group.rank_in_group, rows), rows, self.group.size)

    def blank(self, rows: int, k: int) -> Tensor:
        return super().blank(-(-rows // self.group.size), k)

    def compute(self, step: Step, backend: Backend, mapped: bool, out: Tensor) -> Tensor:
        rows, k = out.shape
        share = RowShare(self.own_rows(rows), rows, backend, mapped)
        part = out.new_empty((-(-rows // self.group.size), k))  # a spare row is never read
        step.fill(share, part[: share.size])
        return part

    def exchange(self, part: Tensor) -> Tensor:
        return self.group.all_gather(part)

    def assemble(
        self, received: Tensor, out: Tensor, mapping: IndexMap, config: KernelConfig
    ) -> None:
        map_gathered(received, None, out, mapping, config)


MODES: dict[str, type[SyncMode[Step]]] = {
    "broadcast": Broadcast,
    "sharded": Sharded,
    "replicated": Replicated,
}
