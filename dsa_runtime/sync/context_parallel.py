"""Selection when each rank holds a slice of every row's keys.

Each rank selects in its slice, and sends a list of candidates for every row (candidates.py). On
the CPU, the second and third words of its header are the bounds of a contiguous slice.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from dsa_comm import Broadcaster
from dsa_runtime.arguments import check_integer
from dsa_runtime.config.limits import MAX_COLUMNS
from dsa_runtime.config.settings import KernelConfig
from dsa_runtime.errors import ArgumentError
from dsa_runtime.kernels.common.candidates import QUAD_WORDS, ROW_LISTS_WORDS, list_quads
from dsa_runtime.kernels.merge.launcher import SliceSettings, launch_find_ranges, launch_pack
from dsa_runtime.sync.candidates import RowLists, failed_part, merge, write_lists
from dsa_runtime.sync.modes import SyncMode
from dsa_runtime.sync.step import DivisibleStep, WholeRows
from dsa_runtime.topk.base import Backend
from dsa_runtime.topk.host_checks import check_host_mapping, check_host_values
from dsa_runtime.topk.request import IndexMap, Selection
from dsa_runtime.topk.run import run_selection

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
    """The mode of one call, in which each rank gives the scores of the keys that it holds."""

    call = "select_context_parallel"
    fills_all, merges = False, True

    def __init__(
        self, group: Broadcaster, first_column: int | None, interleave: int | None
    ) -> None:
        super().__init__(group)
        self._first_column, self._interleave = first_column, interleave

    def describe_call(self, rows: int, k: int) -> str:
        rules = self._whole.rules.describe()
        return f"{self.call}(rows={rows}, k={k}, interleave={self._interleave}, {rules})"

    def blank(self, rows: int, k: int) -> Tensor:
        return failed_part(_part_quads(rows, k), self.group.device)

    def compute(self, step: DivisibleStep, backend: Backend, mapped: bool, out: Tensor) -> Tensor:
        rows, k = out.shape
        self._whole = whole = step.check_rows(rows, out.device)
        rules, row_starts = whole.rules, whole.row_starts
        mapping, held = step.check_mapping(rows, out.device), self._key_slice(whole.held_keys)
        selects = whole.held_keys and rules.free
        allocate = out.new_empty if selects and out.is_cuda else out.new_zeros
        part = allocate(QUAD_WORDS * _part_quads(rows, k))
        if not rows:
            return part
        sizes = whole.held_keys, self.group.size, k, rules.keep_first, rules.keep_last
        settings = SliceSettings(held, *sizes, mapping.page_size, backend.config.kernels)
        if out.is_cpu:
            ranges = self._ranges_on_cpu(held, mapping, part)
        else:
            ranges, self._lists = out.new_empty((2, rows)), out.new_empty((rows, ROW_LISTS_WORDS))
            read = whole.lengths, row_starts, whole.held_lengths, mapping[0], mapping[2]
            launch_find_ranges((*read, ranges, self._lists, part), settings)

        lines = part[QUAD_WORDS:].view(rows, -1)
        for some, scores in step.held_scores() if selects else ():
            begins, starts = ranges[0, some], None if row_starts is None else row_starts[some]
            request = Selection(scores, ranges[1, some], rules.free, begins, rules.tie_break)
            found = run_selection(backend, request)
            if out.is_cuda:
                launch_pack((scores, found, begins, starts, lines[some]), settings)
                continue
            columns = (found + begins[:, None]).masked_fill_(found < 0, 0)
            positions = held.whole_columns(columns) - (0 if starts is None else starts[:, None])
            places = self._lists[some, 2], self._lists[some, 3]
            chosen = scores.detach().gather(1, columns)
            write_lists(part, places, positions.masked_fill_(found < 0, -1), chosen)
        return part

    def exchange(self, part: Tensor) -> Tensor:
        return self.group.all_gather(part)

    def assemble(
        self, received: Tensor, out: Tensor, mapping: IndexMap, config: KernelConfig
    ) -> None:
        if not len(out):
            return
        if out.is_cpu and self._interleave is None:
            self._check_slices(received[:, :3].tolist())
        merge(received, self._lists, self._whole.rules, out, mapping, config)

    def _ranges_on_cpu(self, held: KeySlice, mapping: IndexMap, part: Tensor) -> Tensor:
        """As the kernel `find_ranges`, once the values have been checked."""
        whole = self._whole
        lengths, rules, cols = whole.lengths.long(), whole.rules, whole.held_keys
        starts = torch.zeros_like(lengths) if whole.row_starts is None else whole.row_starts.long()
        self._check_windows(whole, held, starts)
        check_host_mapping(mapping, lengths)
        lengths = lengths.clamp(0, _LAST_POSITION)
        if self._interleave is None:
            part[1], part[2] = held.first, held.first + cols
        quads, step = list_quads(rules.k), torch.tensor(len(part) // QUAD_WORDS)
        place, ranks = 1 + 2 * quads * torch.arange(len(lengths)), torch.tensor(self.group.size)
        lines = place, place + quads, place + step, place + step + quads
        self._lists = RowLists(lengths, ranks, *lines, step, torch.tensor(False)).packed()
        begin = held.count_before(starts + rules.keep_first).clamp_(max=cols)
        end = held.count_before(starts + lengths - rules.keep_last).clamp_(max=cols)
        return torch.stack([begin, end - begin])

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

    def _check_windows(self, whole: WholeRows, held: KeySlice, starts: Tensor) -> None:
        lengths, cols = whole.lengths, whole.held_keys
        live = lengths > 0
        for row in (live & (starts < 0)).nonzero().flatten()[:1].tolist():
            raise ArgumentError(f"row_starts[{row}] = {int(starts[row])} is negative")
        if self._interleave is None:
            return
        needed, own = held.count_before(starts + lengths), whole.held_lengths
        wrong = live & (needed > cols) if own is None else needed != own.clamp(min=0)
        for row in wrong.nonzero().flatten()[:1].tolist():
            length, keys = f"lengths[{row}] = {int(lengths[row])}", int(needed[row])
            if own is None:
                raise ArgumentError(
                    f"{length} from column {int(starts[row])} gives this rank {keys} keys, "
                    f"but scores has {cols} columns"
                )
            raise ArgumentError(
                f"{length} with interleave={held.run} gives rank {self.group.rank_in_group} of "
                f"{self.group.size} {keys} keys, but its windows' length is {int(own[row])}"
            )

    def _check_slices(self, headers: list[list[int]]) -> None:
        """Refuse, alike on every rank, contiguous slices that do not make up the whole row."""
        if any(failed for failed, _, _ in headers):  # that rank reports its own error
            return
        bounds, reach = [(first, end) for _, first, end in headers], 0
        for first, end in sorted(bounds):
            if first != reach and end > first:
                raise ArgumentError(
                    "first_column and the width of scores must cover each column once, but the "
                    f"ranks hold {', '.join(f'[{first}, {end})' for first, end in bounds)}"
                )
            reach += end - first
        lengths = self._whole.lengths
        whole = torch.empty(()).expand(len(lengths), reach)
        check_host_values(Selection(whole, lengths, 1, self._whole.row_starts))


def _part_quads(rows: int, k: int) -> int:
    return 1 + 2 * rows * list_quads(k) if rows else 0
