"""The candidates that ranks exchange when they divide a row's keys, and the merge that follows.

A key among the best k of a row is also among the best k of any range that holds it. So the union of
the ranks' own selections contains the answer. Forced tokens need no score: the ranks leave them
out, and each adds them again after the merge.

A rank's part of the collective is int32 words, addressed in 16-byte vectors. It has a header
(header.py) and then candidate lists. A list is k positions, each plus 1, and may have k radix keys
that stand for the scores (kernels/common/candidates.cuh). Zero means "no candidate", so an
all-reduce can add up parts that fill different lists. Each rank works out for itself where a row's
lists are, as `RowLists`.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from dsa_runtime.config.settings import KernelConfig
from dsa_runtime.kernels.common.candidates import VECTOR_WORDS
from dsa_runtime.kernels.merge.launcher import MergeSettings, launch_merge
from dsa_runtime.sync.header import MismatchFlag
from dsa_runtime.sync.modes import SyncMode
from dsa_runtime.topk.cpu import ordered_keys
from dsa_runtime.topk.mapping import map_positions
from dsa_runtime.topk.request import IndexMap, Rules

_SIGN = -(2**31)
_NO_CANDIDATE = -(2**63)
_LAST_POSITION = 2**31 - 1


class RowLists(NamedTuple):
    """Where each row's candidate lists are, in the buffer that a rank receives.

    The fields are the columns of an int32 `[rows, 8]` tensor, as in kernels/common/candidates.cuh.
    """

    length: Tensor
    """The length of the whole row."""
    lists: Tensor
    """The number of lists. It is 0 for a row that needs no scores."""
    first_positions: Tensor
    first_keys: Tensor
    """0 if the row has only one list, which is then its answer and needs no radix keys."""
    second_positions: Tensor
    second_keys: Tensor
    step: Tensor
    """The distance from the second list to the third, and between any later two."""
    in_order: Tensor
    """Whether the positions ascend when the lists are concatenated."""

    def stacked(self) -> Tensor:
        return torch.stack(torch.broadcast_tensors(*self), 1).int()


class CandidateMode(SyncMode):
    """A mode in which the ranks' parts hold candidate lists."""

    merges = True

    def blank(self, rows: int, k: int, device: torch.device) -> Tensor:
        """The header says that this rank failed, so that the merge leaves every row empty."""
        part = torch.zeros(self.part_shape(rows, k), dtype=torch.int32, device=device)
        part[:1] = 1
        return part


def write_lists(
    part: Tensor, places: tuple[Tensor, Tensor], positions: Tensor, scores: Tensor
) -> None:
    """On the CPU, write `[rows, count]` positions, padded with -1, and their scores' radix keys.

    `places` says where each row's positions and radix keys go. A place of 0 leaves the keys out.
    """
    columns, (for_positions, for_keys) = torch.arange(positions.shape[1]), places
    part[VECTOR_WORDS * for_positions.long()[:, None] + columns] = (positions + 1).int()
    ranks = (ordered_keys(scores.float().view(torch.int32)) - 1) ^ _SIGN
    keys = _rank_keys(ranks).masked_fill_(positions < 0, 0)
    wanted = for_keys > 0
    part[VECTOR_WORDS * for_keys[wanted].long()[:, None] + columns] = keys[wanted]


def merge(
    received: Tensor,
    lists: Tensor,
    rules: Rules,
    out: Tensor,
    mapping: IndexMap,
    mismatch: MismatchFlag,
    config: KernelConfig,
) -> None:
    """Write the result from contiguous `[parts, words]`, where `lists` are stacked `RowLists`."""
    if out.is_cuda:
        table, page_size, table_rows, offsets = mapping
        large = rules.tie_break == "large"
        settings = MergeSettings(*rules[2:], large, page_size, mismatch.target, config)
        launch_merge((out, table, table_rows, offsets, received, lists), settings)
    elif any(mismatch.check_on_cpu(received)):
        out.fill_(-1)
    else:
        for count in lists[:, 1].unique().tolist():
            rows = lists[:, 1] == count
            alike = RowLists(*lists[rows].long().T[:, :, None])
            out[rows] = _merge_rows(received.flatten(), alike, count, rules)
        map_positions(out, mapping, config)


def _merge_rows(words: Tensor, rows: RowLists, count: int, rules: Rules) -> Tensor:
    """Merge rows that each have `count` lists. The fields of `rows` are `[rows, 1]`."""
    length = rows.length.clamp(min=0)
    head = length.clamp(max=rules.keep_first)
    tail = torch.maximum(length - rules.keep_last, head)
    free = _winners(words, rows, count, rules) if count else head + torch.arange(rules.free)
    first, last = torch.arange(rules.keep_first), tail + torch.arange(rules.keep_last)
    kinds = (first, first < head), (free, (free >= head) & (free < tail)), (last, last < length)
    positions = torch.cat([torch.where(real, each, _LAST_POSITION) for each, real in kinds], 1)
    ascending = positions.int().sort().values
    return ascending.masked_fill_(ascending == _LAST_POSITION, -1)


def _winners(words: Tensor, rows: RowLists, count: int, rules: Rules) -> Tensor:
    """Return the best positions by (score, position), in any order, padded with -1."""

    def read(first: Tensor, second: Tensor) -> Tensor:
        lines = torch.cat([first, second + rows.step * torch.arange(count - 1)], 1)
        return words[(VECTOR_WORDS * lines[:, :, None] + torch.arange(rules.free)).flatten(1)]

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
    """Convert the keys in a list to or from order-preserving unsigned radix keys."""
    return keys ^ (keys >> 31 & 0x7FFFFFFF)
