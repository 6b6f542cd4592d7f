"""The sync modes: which rows a rank computes, and what travels."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from dsa_comm import Broadcaster
from dsa_runtime.errors import ArgumentError
from dsa_runtime.topk.base import Backend
from dsa_runtime.topk.request import (
    UNMAPPED,
    IndexMap,
    Selection,
    check_host_values,
    check_mapping,
    check_selection,
)
from dsa_runtime.topk.select import run_selection


class SyncMode(ABC):
    """A call is `compute`, which may raise, and then `share`, which every rank must reach."""

    has_traffic = True
    needs_scores = True

    def __init__(self, group: Broadcaster) -> None:
        self.group = group

    def own_rows(self, rows: int) -> slice:
        return slice(0, rows, 1)

    def blank(self, rows: int, k: int) -> Tensor:
        """What a rank gives to `share` when `compute` raised: empty rows."""
        return torch.full((rows, k), -1, dtype=torch.int32, device=self.group.device)

    def compute(self, backend: Backend, request: Selection, fused: bool, out: Tensor) -> Tensor:
        """Check the arguments and do this rank's part, here every row.

        `fused`: the backend also maps. Only a rank that `needs_scores` is asked.
        """
        if request.scores is None and not out.shape[0]:
            return out
        try:
            if not fused and request.mapping is not UNMAPPED:
                if out.is_cpu:
                    _check_whole(request)
                check_mapping(request.mapping, out.shape[0], self.group.device)
                request = request._replace(mapping=UNMAPPED)
            return run_selection(backend, request, out)
        except ArgumentError:  # where scores does not fit `out`, the fault is not `out`'s
            _check_placement(request.scores, out, (out.shape[0],))
            raise

    @abstractmethod
    def share(self, part: Tensor, out: Tensor | None) -> None:
        """Make the collective, and leave the whole result in `out`. None: only keep in step."""


class Replicated(SyncMode):
    """Every rank computes every row. Also what any mode comes to in a group of one."""

    has_traffic = False

    def share(self, part: Tensor, out: Tensor | None) -> None:
        pass


class Broadcast(SyncMode):
    """The leader computes every row, and the followers only receive."""

    def __init__(self, group: Broadcaster) -> None:
        super().__init__(group)
        self.needs_scores = group.rank_in_group == 0

    def own_rows(self, rows: int) -> slice:
        return slice(0, rows if self.needs_scores else 0, 1)

    def share(self, part: Tensor, out: Tensor | None) -> None:
        self.group.broadcast(part)


class Sharded(SyncMode):
    """Rows are dealt out in turn, like cards.

    Neighbouring rows have much the same length, so however lengths rise down the batch, the
    ranks' work differs by at most one row a sequence, and nobody has to read the lengths.
    """

    def own_rows(self, rows: int) -> slice:
        return slice(min(self.group.rank_in_group, rows), rows, self.group.size)

    def blank(self, rows: int, k: int) -> Tensor:
        return super().blank(-(-rows // self.group.size), k)

    def compute(self, backend: Backend, request: Selection, fused: bool, out: Tensor) -> Tensor:
        rows, k = out.shape
        own = self.own_rows(rows)
        count = len(range(rows)[own])
        part = out.new_empty((-(-rows // self.group.size), k))  # a spare row is never read
        scores = request.scores
        if scores is None and not count:
            check_mapping(request.mapping, rows, out.device)
            return part
        _check_placement(scores, out, (rows, count))
        if scores.shape[0] == rows:
            _check_whole(request)
            scores = scores[own]
        else:  # only the shape of the other rows is looked at
            row = scores[:1] if count else scores.new_empty((1, scores.shape[1]))
            _check_whole(request._replace(scores=row.expand(rows, -1)))
        share = request._replace(
            scores=scores,
            lengths=_take(request.lengths, own),
            row_starts=_take(request.row_starts, own),
            mapping=_mapping_of_rows(request.mapping, own) if fused else UNMAPPED,
        )
        run_selection(backend, share, part[:count])
        return part

    def share(self, part: Tensor, out: Tensor | None) -> None:
        in_turn = self.group.all_gather(part).transpose(0, 1)
        if out is None:
            return
        rounds, rest = divmod(out.shape[0], self.group.size)
        dealt = out.shape[0] - rest
        if rounds:
            out[:dealt].unflatten(0, (rounds, self.group.size)).copy_(in_turn[:rounds])
        if rest:
            out[dealt:].copy_(in_turn[rounds, :rest])


MODES: dict[str, type[SyncMode]] = {
    "broadcast": Broadcast,
    "sharded": Sharded,
    "replicated": Replicated,
}


def _check_placement(scores: Tensor | None, out: Tensor, row_counts: tuple[int, ...]) -> None:
    if not isinstance(scores, Tensor):
        raise ArgumentError(
            f"this rank computes rows, so scores must be a tensor, got {type(scores).__name__}"
        )
    if scores.device != out.device:
        raise ArgumentError(
            f"scores is on {scores.device}, but the runtime is on {out.device}; "
            "move it, or set the config's device"
        )
    if scores.dim() != 2 or scores.shape[0] not in row_counts:
        shapes = " or ".join(f"[{count}, cols]" for count in dict.fromkeys(row_counts))
        raise ArgumentError(f"scores must have shape {shapes}, got {list(scores.shape)}")


def _check_whole(request: Selection) -> None:
    """Refuse what `select_topk` would, with the caller's own row numbers."""
    check_selection(request)
    if request.scores.is_cpu and len(request.scores):
        check_host_values(request)


def _take(values: Tensor | None, own: slice) -> Tensor | None:
    return None if values is None else values[own]


def _mapping_of_rows(mapping: IndexMap, own: slice) -> IndexMap:
    table, page_size, table_rows, offsets = mapping
    if table_rows is None:
        table = _take(table, own)
    return IndexMap(table, page_size, _take(table_rows, own), _take(offsets, own))
