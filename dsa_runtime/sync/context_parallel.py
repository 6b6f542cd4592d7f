"""Context parallelism: a selection for which each rank holds a slice of every row's keys.

Each rank selects within its slice, and sends a list of candidates for every row (candidates.py).
Its header has the bounds of a contiguous slice, so that the ranks can check that their slices cover
the row.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from dsa_comm import Broadcaster
from dsa_runtime.arguments import check_integer
from dsa_runtime.config.limits import MAX_COLUMNS
from dsa_runtime.config.settings import KernelConfig
from dsa_runtime.errors import ArgumentError
from dsa_runtime.kernels.common.candidates import ROW_LISTS_WORDS, VECTOR_WORDS, list_vectors
from dsa_runtime.kernels.merge.launcher import SliceSettings, launch_find_ranges, launch_pack
from dsa_runtime.sync.candidates import CandidateMode, RowLists, merge, write_lists
from dsa_runtime.sync.header import HEADER_WORDS, CallDigest, MismatchFlag
from dsa_runtime.topk.base import Backend
from dsa_runtime.topk.host_checks import check_host_mapping, check_host_values
from dsa_runtime.topk.request import IndexMap, Rules, Selection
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


@dataclass(frozen=True)
class ContextParallel(CandidateMode):
    """The last two fields are the caller's arguments, which `key_slice` checks."""

    first_column: int | None
    interleave: int | None

    call = "select_context_parallel"

    def part_shape(self, rows: int, k: int) -> tuple[int, ...]:
        return (VECTOR_WORDS * (1 + 2 * rows * list_vectors(k)) if rows else 0,)

    def exchange(self, group: Broadcaster, part: Tensor) -> Tensor:
        return group.all_gather(part)

    def describe(self) -> str:
        return f"interleave={self.interleave}"

    def key_slice(self, cols: int) -> KeySlice:
        """Return the columns of the whole row that this rank's `cols` keys stand for."""
        first, block = self.first_column, self.interleave
        if first is not None and block is None:
            first = check_integer("first_column", first, 0, _LAST_POSITION - 1 - cols)
            return KeySlice(first, max(cols, 1), 2**62)
        if block is not None and first is None:
            block = check_integer("interleave", block, 1, MAX_COLUMNS)
            return KeySlice(self.rank * block, block, self.ranks * block)
        raise ArgumentError(
            "pass either first_column (a contiguous slice) or interleave (blocks given to the "
            f"ranks in turn), got first_column={first!r} and interleave={block!r}"
        )


class WholeRows(NamedTuple):
    """The checked arguments of a selection over whole rows, of which this rank holds a slice."""

    lengths: Tensor
    row_starts: Tensor | None
    rules: Rules
    digest: CallDigest
    local_columns: int
    """How many keys of each row this rank has room for."""
    local_lengths: Tensor | None = None
    """`[rows]`: how many keys of each row this rank has, if the caller has said so."""


class SliceCandidates:
    """This rank's candidates in one call. `select` writes them to `part`, some rows at a time."""

    def __init__(
        self, mode: ContextParallel, whole: WholeRows, mapping: IndexMap, config: KernelConfig
    ) -> None:
        """Find the range of this rank's columns that lies in each row's window."""
        lengths, row_starts, rules, digest, columns, local_lengths = whole
        self._mode, self._whole, self._slice = mode, whole, mode.key_slice(columns)
        first, rows = self._slice.first, len(lengths)
        # On a GPU, a rank that is alone has nowhere to report a gap, so it sends no bounds.
        sends_bounds = mode.interleave is None and (mode.ranks > 1 or lengths.is_cpu)
        bounds = (first, first + columns) if sends_bounds else (0, 0)
        sizes = columns, mode.ranks, rules.k, rules.keep_first, rules.keep_last, mapping.page_size
        self._settings = SliceSettings(self._slice, *sizes, bounds, digest.settings, config)
        self.needs_scores = bool(rows and columns and rules.free)
        allocate = lengths.new_empty if self.needs_scores and lengths.is_cuda else lengths.new_zeros
        self.part = part = allocate(mode.part_shape(rows, rules.k), dtype=torch.int32)
        if rows and part.is_cpu:
            self._ranges, self._lists = self._find_ranges_on_cpu(mapping)
        elif rows:
            self._ranges = part.new_empty((2, rows))
            self._lists = part.new_empty((rows, ROW_LISTS_WORDS))
            read = lengths, row_starts, local_lengths, digest.tokens
            table = mapping.page_table, mapping.table_rows
            launch_find_ranges((*read, *table, self._ranges, self._lists, part), self._settings)

    def select(self, backend: Backend, rows: slice, scores: Tensor) -> None:
        """Write the candidates of `rows`, from their `[rows, local_columns]` scores."""
        lengths, row_starts, rules, *_ = self._whole
        begins, counts = self._ranges[0, rows], self._ranges[1, rows]
        starts = None if row_starts is None else row_starts[rows]
        found = run_selection(
            backend, Selection(scores, counts, rules.free, begins, rules.tie_break)
        )
        if found.is_cuda:
            lists = self.part[HEADER_WORDS:].view(len(lengths), -1)[rows]
            launch_pack((scores, found, begins, starts, lists), self._settings)
            return
        columns = (found + begins[:, None]).masked_fill_(found < 0, 0)
        positions = self._slice.whole_columns(columns) - (0 if starts is None else starts[:, None])
        places = self._lists[rows, 2], self._lists[rows, 3]
        chosen = scores.detach().gather(1, columns)
        write_lists(self.part, places, positions.masked_fill_(found < 0, -1), chosen)

    def merge(
        self, received: Tensor, out: Tensor, mapping: IndexMap, mismatch: MismatchFlag
    ) -> None:
        """Write the whole rows' selection to `out`, from every rank's part."""
        if not len(out):
            return
        if out.is_cpu and self._mode.interleave is None:
            self._check_slices(received[:, :3].tolist())
        config = self._settings.config
        merge(received, self._lists, self._whole.rules, out, mapping, mismatch, config)

    def _find_ranges_on_cpu(self, mapping: IndexMap) -> tuple[Tensor, Tensor]:
        """Check the values, and return what the kernel `find_ranges` writes on a GPU."""
        whole, own, part = self._whole, self._slice, self.part
        lengths, rules, cols = whole.lengths.long(), whole.rules, whole.local_columns
        starts = torch.zeros_like(lengths) if whole.row_starts is None else whole.row_starts.long()
        self._check_windows(starts)
        check_host_mapping(mapping, lengths)
        lengths = lengths.clamp(0, _LAST_POSITION)
        whole.digest.write_on_cpu(part[:HEADER_WORDS], lengths, starts * (lengths > 0))
        part[1], part[2] = self._settings.bounds
        vectors, step = list_vectors(rules.k), torch.tensor(len(part) // VECTOR_WORDS)
        place, ranks = 1 + 2 * vectors * torch.arange(len(lengths)), torch.tensor(self._mode.ranks)
        places = place, place + vectors, place + step, place + step + vectors
        lists = RowLists(lengths, ranks, *places, step, torch.tensor(False)).stacked()
        begin = own.count_before(starts + rules.keep_first).clamp_(max=cols)
        end = own.count_before(starts + lengths - rules.keep_last).clamp_(max=cols)
        return torch.stack([begin, end - begin]), lists

    def _check_windows(self, starts: Tensor) -> None:
        mode, (lengths, _, _, _, cols, own) = self._mode, self._whole
        live = lengths > 0
        for row in (live & (starts < 0)).nonzero().flatten()[:1].tolist():
            raise ArgumentError(f"row_starts[{row}] = {int(starts[row])} is negative")
        if mode.interleave is None:
            return
        needed = self._slice.count_before(starts + lengths)
        wrong = live & (needed > cols) if own is None else needed != own.clamp(min=0)
        for row in wrong.nonzero().flatten()[:1].tolist():
            length, keys = f"lengths[{row}] = {int(lengths[row])}", int(needed[row])
            if own is None:
                raise ArgumentError(
                    f"{length} from column {int(starts[row])} gives this rank {keys} keys, "
                    f"but scores has {cols} columns"
                )
            raise ArgumentError(
                f"{length} with interleave={mode.interleave} gives rank {mode.rank} of "
                f"{mode.ranks} {keys} keys, but its windows' length is {int(own[row])}"
            )

    def _check_slices(self, headers: list[list[int]]) -> None:
        """Refuse, alike on every rank, contiguous slices that do not make up the whole row."""
        if any(failed for failed, _, _ in headers):  # that rank reports its own error
            return
        bounds, covered = [(first, end) for _, first, end in headers], 0
        for first, end in sorted(bounds):
            if first != covered and end > first:
                raise ArgumentError(
                    "first_column and the width of scores must cover each column once, but the "
                    f"ranks hold {', '.join(f'[{first}, {end})' for first, end in bounds)}"
                )
            covered += end - first
        lengths = self._whole.lengths
        whole = torch.empty(()).expand(len(lengths), covered)
        check_host_values(Selection(whole, lengths, 1, self._whole.row_starts))
