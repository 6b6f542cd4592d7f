"""What ranks send each other when they divide a row's keys, and the merge that makes the result.

A key among the best k of a row is among the best k of any part of it, so the ranks' own selections
hold the answer. Forced tokens need no score: they are left out, and every rank adds them.

A rank's part is int32 words, addressed in quads of four. The first quad is a header, whose first
word is 1 if the rank's call failed. A list is a line of k positions, each plus 1, and may have a
line of keys, which stand for the scores (common/candidates.cuh). 0 is no candidate, so parts
that write to different lines can be added up. A rank's own plan says where each row's lists are.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from dsa_runtime.config.settings import KernelConfig
from dsa_runtime.kernels.common.candidates import QUAD_WORDS
from dsa_runtime.kernels.merge.launcher import MergeSettings, launch_merge
from dsa_runtime.topk.cpu import ordered_keys
from dsa_runtime.topk.mapping import map_positions
from dsa_runtime.topk.request import IndexMap

_SIGN = -(2**31)
_NO_CANDIDATE = -(2**63)
_LAST_POSITION = 2**31 - 1


class RowLists(NamedTuple):
    """The columns of an int32 `[rows, 8]` tensor, as in kernels/common/candidates.cuh."""

    length: Tensor
    """Of the whole row."""
    lists: Tensor
    """How many there are. 0: the row needs no scores."""
    first_positions: Tensor
    first_keys: Tensor
    """0: there are none, because the row's one list is its answer."""
    second_positions: Tensor
    second_keys: Tensor
    step: Tensor
    """From the second list to the third, and so on."""
    in_order: Tensor
    """Whether the positions ascend, if the lists are laid end to end."""

    def packed(self) -> Tensor:
        return torch.stack(torch.broadcast_tensors(*self), 1).int()


class MergeRules(NamedTuple):
    """As `select_topk`'s arguments of the same names."""

    k: int
    tie_break: str | None
    keep_first: int
    keep_last: int

    @property
    def free(self) -> int:
        """How many of a long row's k are selected by score."""
        return self.k - self.keep_first - self.keep_last

    def describe(self) -> str:
        keep = f"({self.keep_first}, {self.keep_last})"
        return f"tie_break={self.tie_break or 'small'}, keep={keep}"


def failed_part(quads: int, device: torch.device) -> Tensor:
    """What a rank sends when its call raised. Every row that is merged from it is empty."""
    part = torch.zeros(QUAD_WORDS * quads, dtype=torch.int32, device=device)
    part[:1] = 1
    return part


def write_lists(
    part: Tensor, places: tuple[Tensor, Tensor], positions: Tensor, scores: Tensor
) -> None:
    """On the CPU, write `[rows, count]` positions, padded with -1, and their scores' keys.

    `places` has each row's two lines. Keys whose place is 0 are left out.
    """
    columns, (for_positions, for_keys) = torch.arange(positions.shape[1]), places
    part[QUAD_WORDS * for_positions.long()[:, None] + columns] = (positions + 1).int()
    ranks = (ordered_keys(scores.float().view(torch.int32)) - 1) ^ _SIGN
    keys = _rank_keys(ranks).masked_fill_(positions < 0, 0)
    wanted = for_keys > 0
    part[QUAD_WORDS * for_keys[wanted].long()[:, None] + columns] = keys[wanted]


def merge(
    received: Tensor,
    lists: Tensor,
    rules: MergeRules,
    out: Tensor,
    mapping: IndexMap,
    config: KernelConfig,
) -> None:
    """Write the result from contiguous `[parts, words]`, where `lists` are packed `RowLists`."""
    if out.is_cuda:
        table, page_size, table_rows, offsets = mapping
        large = rules.tie_break == "large"
        settings = MergeSettings(rules.keep_first, rules.keep_last, large, page_size, config)
        launch_merge((out, table, table_rows, offsets, received, lists), settings)
    elif received[:, 0].any():
        out.fill_(-1)
    else:
        for count in lists[:, 1].unique().tolist():
            rows = lists[:, 1] == count
            alike = RowLists(*lists[rows].long().T[:, :, None])
            out[rows] = _merge_rows(received.flatten(), alike, count, rules)
        map_positions(out, mapping, config)


def _merge_rows(words: Tensor, rows: RowLists, count: int, rules: MergeRules) -> Tensor:
    """For rows that each have `count` lists. The fields of `rows` are `[rows, 1]`."""
    length = rows.length.clamp(min=0)
    head = length.clamp(max=rules.keep_first)
    tail = torch.maximum(length - rules.keep_last, head)
    free = _winners(words, rows, count, rules) if count else head + torch.arange(rules.free)
    first, last = torch.arange(rules.keep_first), tail + torch.arange(rules.keep_last)
    kinds = (first, first < head), (free, (free >= head) & (free < tail)), (last, last < length)
    positions = torch.cat([torch.where(real, each, _LAST_POSITION) for each, real in kinds], 1)
    ascending = positions.int().sort().values
    return ascending.masked_fill_(ascending == _LAST_POSITION, -1)


def _winners(words: Tensor, rows: RowLists, count: int, rules: MergeRules) -> Tensor:
    """The best by (key, position), in any order, padded with -1."""

    def read(first: Tensor, second: Tensor) -> Tensor:
        lines = torch.cat([first, second + rows.step * torch.arange(count - 1)], 1)
        return words[(QUAD_WORDS * lines[:, :, None] + torch.arange(rules.free)).flatten(1)]

    positions = read(rows.first_positions, rows.second_positions).long() - 1
    if count == 1:
        return positions
    keys = _rank_keys(read(rows.first_keys, rows.second_keys))
    preference = positions if rules.tie_break == "large" else _LAST_POSITION - positions
    standings = ((keys ^ _SIGN).long() << 32 | preference).masked_fill_(
        positions < 0, _NO_CANDIDATE
    )
    return positions.gather(1, standings.topk(rules.free, sorted=False).indices)


def _rank_keys(keys: Tensor) -> Tensor:
    """From keys, those that compare as the scores rank when read as unsigned; or the reverse."""
    return keys ^ (keys >> 31 & 0x7FFFFFFF)
