"""The scores and page tables of a check, and the comparison of a result with the reference."""

import enum

import torch
from torch import Tensor

from dsa_launch.check.plan import Plan
from dsa_runtime.reference import reference_topk

PAGE_SIZE = 64


class Guarantee(enum.Enum):
    """What a backend's result must be, besides being the same on every rank."""

    BYTES = "the reference's bytes"
    SCORES = "the reference's scores, in any order and with any choice among ties"
    WINDOW = "distinct positions inside the window"


class ScoreBatch:
    """Scores and their right answer. Each process group has its own `seed`, so a mix-up shows."""

    def __init__(self, plan: Plan, seed: int, tied: bool) -> None:
        self.tied = tied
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

    def find_error(self, guarantee: Guarantee, positions: Tensor) -> str | None:
        """Say which rows of a rank's unmapped result break `guarantee`, if any do."""
        if guarantee is Guarantee.BYTES:
            return compare_bytes(self.expected, positions)
        inside = (positions >= 0) & (positions < self.lengths[:, None])
        wrong = torch.where(self.expected >= 0, ~inside, positions != -1)
        ascending = positions.sort().values
        wrong[:, 1:] |= (ascending[:, 1:] == ascending[:, :-1]) & (ascending[:, 1:] >= 0)
        if guarantee is Guarantee.SCORES and not wrong.any():
            wrong = self._scores_at(positions) != self._scores_at(self.expected)
        return _name_rows(wrong, guarantee.value)

    def _scores_at(self, positions: Tensor) -> Tensor:
        chosen = self.scores.gather(1, positions.long().clamp(min=0))
        return chosen.masked_fill(positions < 0, -torch.inf).sort().values


class ShuffledPages:
    """A page table that holds every page once, in an order that differs from rank to rank."""

    def __init__(self, sequences: int, tokens: int, rank: int) -> None:
        pages, generator = sequences * -(-tokens // PAGE_SIZE), torch.Generator().manual_seed(rank)
        self.table = torch.randperm(pages, generator=generator).view(sequences, -1).int()

    def positions_of(self, slots: Tensor) -> Tensor:
        """Undo the mapping, given equally many rows for each sequence. A stray slot becomes -2."""
        pages, width = slots.long() // PAGE_SIZE, self.table.shape[1]
        sequences = torch.arange(len(slots)) // (len(slots) // len(self.table))
        known = pages.clamp(0, self.table.numel() - 1)
        entry = self.table.flatten().argsort()[known]
        own = (pages == known) & (entry // width == sequences[:, None])
        positions = torch.where(own, entry % width * PAGE_SIZE + slots % PAGE_SIZE, -2)
        return torch.where(slots == -1, -1, positions).int()


def compare_bytes(
    expected: Tensor, positions: Tensor, what: str = Guarantee.BYTES.value
) -> str | None:
    """Say which rows of `positions` differ from `expected`, which the message calls `what`."""
    return _name_rows(positions != expected, what)


def _name_rows(wrong: Tensor, what: str) -> str | None:
    if not (rows := wrong.any(1).nonzero().flatten().tolist()):
        return None
    return f"{len(rows)} of {len(wrong)} rows (first: row {rows[0]}) are not {what}"
