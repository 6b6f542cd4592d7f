"""Selection when each rank holds a slice of every row's keys.

A key among the best k of a row is among the best k of its own slice, so the ranks' local
selections hold the answer. Each candidate travels as one int64: the high half is its score, as an
integer that sorts the same way, and the low half its position in the whole row. No two are equal,
so the k largest are the selection over the whole row, ties included.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from dsa_comm import Broadcaster
from dsa_runtime.arguments import check_integer
from dsa_runtime.errors import ArgumentError
from dsa_runtime.settings.limits import MAX_COLUMNS
from dsa_runtime.sync.modes import SyncMode
from dsa_runtime.sync.step import DivisibleStep
from dsa_runtime.topk.base import Backend
from dsa_runtime.topk.cpu import ordered_keys
from dsa_runtime.topk.host_checks import check_host_mapping, check_host_values
from dsa_runtime.topk.request import Selection

_NO_CANDIDATE = -(2**63)
_LAST_POSITION = 2**31 - 1


class KeySlice(NamedTuple):
    """Runs of `run` columns of the whole row, the first at `first` and then one every `period`."""

    first: int
    run: int
    period: int

    def count_before(self, columns: Tensor) -> Tensor:
        """How many of this rank's columns lie before each of `columns` of the whole row."""
        past = (columns - self.first).clamp_(min=0)
        return past // self.period * self.run + (past % self.period).clamp_(max=self.run)

    def whole_columns(self, local: Tensor) -> Tensor:
        return local // self.run * self.period + local % self.run + self.first


class ContextParallel(SyncMode[DivisibleStep]):
    """The mode of one call, in which each rank is asked for the range of keys that it holds."""

    call = "select_context_parallel"
    fills_all, merges = False, True

    def __init__(
        self, group: Broadcaster, first_column: int | None, interleave: int | None
    ) -> None:
        super().__init__(group)
        self._first_column, self._interleave = first_column, interleave

    def describe_call(self, rows: int, k: int) -> str:
        whole = self._whole
        return (
            f"{self.call}(rows={rows}, k={k}, interleave={self._interleave}, "
            f"tie_break={whole.tie_break or 'small'}, keep=({whole.keep_first}, {whole.keep_last}))"
        )

    def blank(self, rows: int, k: int) -> Tensor:
        """Flat: `[rows, k]` candidates, then on the CPU the bounds of a contiguous slice."""
        size, device = (rows * k + 2 if rows else 0,), self.group.device
        return torch.full(size, _NO_CANDIDATE, dtype=torch.int64, device=device)

    def compute(self, step: DivisibleStep, backend: Backend, mapped: bool, out: Tensor) -> Tensor:
        """This rank's candidates. Forced positions need no score, so are not here."""
        whole, (rows, k) = step.check_rows(out.device), out.shape
        lengths, cols, mapping = (
            whole.lengths,
            whole.held_keys,
            step.check_mapping(rows, out.device),
        )
        held = self._key_slice(cols)
        starts = (
            torch.zeros_like(lengths) if whole.row_starts is None else whole.row_starts
        ).long()
        if out.is_cpu:
            self._check_windows(held, cols, starts, lengths)
            check_host_mapping(mapping, lengths)
        else:
            lengths = mapping.cut(lengths)
        self._whole = whole._replace(lengths=lengths)
        free = k - whole.keep_first - whole.keep_last
        part = self.blank(rows, k)
        if rows and out.is_cpu and self._interleave is None:
            part[-2], part[-1] = held.first, held.first + cols
        if not (rows and cols and free):
            return part
        begin = held.count_before(starts + whole.keep_first).clamp_(max=cols)
        end = held.count_before(starts + lengths - whole.keep_last).clamp_(max=cols)
        local, scores = step.best_between(backend, begin, end, free)
        keys = ordered_keys(scores.float().view(torch.int32)).long()
        positions = held.whole_columns(local) - starts[:, None]
        items = keys.bitwise_left_shift_(32).bitwise_or_(self._preference(positions))
        part[:-2].view(rows, k)[:, :free] = items.masked_fill_(local < 0, _NO_CANDIDATE)
        return part

    def share(self, part: Tensor, out: Tensor | None) -> None:
        gathered = self.group.all_gather(part)
        if out is None or not len(out):
            return
        lengths, _, k, _, keep_first, keep_last, _ = self._whole
        free = k - keep_first - keep_last
        if out.is_cpu and self._interleave is None:
            self._check_slices(gathered[:, -2:].tolist(), lengths)
        candidates = gathered[:, :-2].unflatten(1, out.shape)[:, :, :free]
        items = candidates.transpose(0, 1).flatten(1).topk(free, sorted=False).values
        positions = self._preference(items & _LAST_POSITION)
        positions.masked_fill_(items == _NO_CANDIDATE, _LAST_POSITION)
        if free < k:
            length = lengths.long()[:, None]
            head = torch.arange(keep_first, device=out.device)
            tail = length - 1 - torch.arange(keep_last, device=out.device)
            head = torch.where(head < length, head, _LAST_POSITION)
            tail.masked_fill_(tail < keep_first, _LAST_POSITION)
            positions = torch.cat([head, positions, tail], dim=1)
        ascending = positions.int().sort().values
        out.copy_(ascending.masked_fill_(ascending == _LAST_POSITION, -1))

    def _preference(self, positions: Tensor) -> Tensor:
        """Larger wins a tie. Its own inverse."""
        return positions if self._whole.tie_break == "large" else _LAST_POSITION - positions

    def _key_slice(self, cols: int) -> KeySlice:
        first, block = self._first_column, self._interleave
        if first is not None and block is None:
            first = check_integer("first_column", first, 0, _LAST_POSITION - 1 - cols)
            return KeySlice(first, max(cols, 1), 2**62)
        if block is not None and first is None:
            block = check_integer("interleave", block, 1, MAX_COLUMNS)
            return KeySlice(self.group.rank_in_group * block, block, self.group.size * block)
        raise ArgumentError(
            "pass either first_column (a contiguous slice) or interleave (blocks dealt out in "
            f"turn), got first_column={first!r} and interleave={block!r}"
        )

    def _check_windows(self, held: KeySlice, cols: int, starts: Tensor, lengths: Tensor) -> None:
        live = lengths > 0
        for row in (live & (starts < 0)).nonzero().flatten()[:1].tolist():
            raise ArgumentError(f"row_starts[{row}] = {int(starts[row])} is negative")
        if self._interleave is not None:
            needed = held.count_before(starts + lengths)
            for row in (live & (needed > cols)).nonzero().flatten()[:1].tolist():
                raise ArgumentError(
                    f"lengths[{row}] = {int(lengths[row])} from column {int(starts[row])} gives "
                    f"this rank {int(needed[row])} keys, but scores has {cols} columns"
                )

    def _check_slices(self, bounds: list[list[int]], lengths: Tensor) -> None:
        """Refuse, alike on every rank, contiguous slices that do not make up the whole row."""
        if any(first == _NO_CANDIDATE for first, _ in bounds):  # that rank reports its own error
            return
        reach = 0
        for first, end in sorted(bounds):
            if first != reach and end > first:
                raise ArgumentError(
                    "first_column and the width of scores must cover each column once, but the "
                    f"ranks hold {', '.join(f'[{first}, {end})' for first, end in bounds)}"
                )
            reach += end - first
        whole = torch.empty(()).expand(len(lengths), reach)
        check_host_values(Selection(whole, lengths, 1, self._whole.row_starts))
