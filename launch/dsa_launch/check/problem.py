"""The scores and page tables of a check, and the comparison of a result with the reference."""

import enum
import hashlib

import torch
from torch import Tensor

from dsa_launch.check.plan import Plan
from dsa_runtime.reference import reference_topk

PAGE_SIZE = 64


class Promise(enum.Enum):
    """What a result is held to, beyond being the same on every rank."""

    BYTES = "the reference's bytes"
    SCORES = "the reference's scores, in any order and with any choice among ties"
    WINDOW = "distinct positions inside the window"


class Problem:
    """One batch. Groups with different `seed`s get different scores, so a mix-up shows."""

    def __init__(self, plan: Plan, seed: int, tied: bool) -> None:
        self.name, self.tied = "tied" if tied else "ordinary", tied
        generator = torch.Generator().manual_seed(2 * seed + tied)
        self.scores = torch.randn(plan.rows, plan.cols, generator=generator)
        if tied:
            self.scores.mul_(2).round_()
        self.lengths = torch.randint(
            plan.k, plan.cols + 1, (plan.rows,), generator=generator, dtype=torch.int32
        )
        edges = torch.tensor([plan.cols, plan.k // 2, plan.k + 1, 0])[: plan.rows]
        self.lengths[: len(edges)] = edges
        self.expected = reference_topk(self.scores, self.lengths, plan.k)

    def fault_in(self, positions: Tensor, promise: Promise) -> str | None:
        """The first thing wrong with a rank's unmapped result."""
        valid = self.expected >= 0
        if promise is Promise.BYTES:
            wrong = positions != self.expected
        else:
            inside = (positions >= 0) & (positions < self.lengths[:, None])
            wrong = torch.where(valid, ~inside, positions != -1)
            ascending = positions.sort().values
            wrong[:, 1:] |= (ascending[:, 1:] == ascending[:, :-1]) & (ascending[:, 1:] >= 0)
            if promise is Promise.SCORES and not wrong.any():
                wrong = self._scores_at(positions) != self._scores_at(self.expected)
        return name_wrong_rows(wrong, promise.value)

    def _scores_at(self, positions: Tensor) -> Tensor:
        chosen = self.scores.gather(1, positions.long().clamp(min=0))
        return chosen.masked_fill(positions < 0, -torch.inf).sort().values


class OwnPages:
    """A page table that no other rank has, and its inverse."""

    def __init__(self, plan: Plan, rank: int) -> None:
        pages = -(-plan.cols // PAGE_SIZE)
        generator = torch.Generator().manual_seed(rank)
        self.table = torch.randperm(plan.rows * pages, generator=generator).view(-1, pages).int()

    def positions_of(self, slots: Tensor) -> Tensor:
        return positions_of(slots, self.table, torch.arange(len(slots)))


def positions_of(slots: Tensor, table: Tensor, owners: Tensor) -> Tensor:
    """Undo the mapping by a table that has every page once. A slot that is not in row `owners[r]`
    of it becomes -2."""
    pages, width = slots.long() // PAGE_SIZE, table.shape[1]
    known = pages.clamp(0, table.numel() - 1)
    entry = table.flatten().argsort()[known]
    own = (pages == known) & (entry // width == owners[:, None])
    positions = torch.where(own, entry % width * PAGE_SIZE + slots % PAGE_SIZE, -2)
    return torch.where(slots == -1, -1, positions).int()


def name_wrong_rows(wrong: Tensor, right: str) -> str | None:
    if not (rows := wrong.any(1).nonzero().flatten().tolist()):
        return None
    return f"{len(rows)} of {len(wrong)} rows (first: row {rows[0]}) are not {right}"


def digest(positions: Tensor) -> str:
    return hashlib.sha256(positions.contiguous().numpy().tobytes()).hexdigest()[:16]
