"""A batch of few rows, such as decode's: each rank reads an equal stretch of the keys."""

import hashlib

import torch
from torch import Tensor

from dsa_comm import Broadcaster
from dsa_runtime.cache.key_format import PAGE_TOKENS, pages_for
from dsa_runtime.cache.windows import Windows
from dsa_runtime.config.settings import KernelConfig
from dsa_runtime.indexer.batch import Batch
from dsa_runtime.indexer.division.launches import PieceLaunches
from dsa_runtime.indexer.division.plan import RowPieces, divide_keys
from dsa_runtime.indexer.step import IndexerStep
from dsa_runtime.kernels.common.candidates import QUAD_WORDS, ROW_LISTS_WORDS
from dsa_runtime.kernels.division.launcher import Divided, launch_division, launch_selection
from dsa_runtime.kernels.division.shapes import DivisionShape
from dsa_runtime.sync.candidates import failed_part, merge, write_lists
from dsa_runtime.sync.modes import SyncMode
from dsa_runtime.topk.base import Backend
from dsa_runtime.topk.request import IndexMap, Selection
from dsa_runtime.topk.run import run_selection


class DividedKeys(SyncMode[IndexerStep]):
    """The mode of one call. A whole row travels as its answer, and a cut one as candidates."""

    fills_all, merges = False, True

    def __init__(self, group: Broadcaster, shape: DivisionShape, launches: PieceLaunches) -> None:
        super().__init__(group)
        self._shape, self._launches = shape, launches

    def describe_call(self, rows: int, k: int) -> str:
        windows = describe_windows(self._windows)
        return f"{self.call}(rows={rows}, k={k}, {self._rules.describe()}, {windows})"

    def blank(self, rows: int, k: int) -> Tensor:
        return failed_part(self._shape.part_quads, self.group.device)

    def compute(self, step: IndexerStep, backend: Backend, mapped: bool, out: Tensor) -> Tensor:
        shape, rank = self._shape, self.group.rank_in_group
        batch = step.check_batch(shape.rows, out.device)
        self._rules, self._windows = rules, windows = step.check_rules(), batch.windows
        if out.is_cpu:
            pieces, self._lists = divide_keys(shape, rank, windows, rules)
            return self._select_on_cpu(step, backend, batch, RowPieces(*pieces.T))
        part = out.new_empty(QUAD_WORDS * shape.part_quads)
        pieces = out.new_empty((shape.rows, len(RowPieces._fields)))
        self._lists = out.new_empty((shape.rows, ROW_LISTS_WORDS))
        large, kernels = rules.tie_break == "large", step.chunks.kernels
        settings = shape, Divided(rank, windows.width, PAGE_TOKENS, *rules[2:], large, kernels)
        if self._launches.select(batch, settings, pieces, self._lists, part):
            return part
        table, lengths, table_rows, _ = windows
        launch_division((lengths, table_rows, pieces, self._lists, part, table), settings)
        if windows.width > shape.k and len(table):
            own = _piece_windows(windows, RowPieces(*pieces.T), windows.width)
            for rows, _, scores in step.chunks.score(batch._replace(windows=own), 0):
                launch_selection((scores, pieces[rows], part), settings)
        return part

    def exchange(self, part: Tensor) -> Tensor:
        return (
            self.group.all_gather(part)
            if self._shape.gathers
            else self.group.all_reduce(part)[None]
        )

    def assemble(
        self, received: Tensor, out: Tensor, mapping: IndexMap, config: KernelConfig
    ) -> None:
        merge(received, self._lists, self._rules, out, mapping, config)

    def _select_on_cpu(
        self, step: IndexerStep, backend: Backend, batch: Batch, pieces: RowPieces
    ) -> Tensor:
        part = torch.zeros(QUAD_WORDS * self._shape.part_quads, dtype=torch.int32)
        own, rules = pieces.selectable.nonzero()[:, 0], self._rules
        if not len(own):
            return part
        windows = _piece_windows(batch.windows, pieces, int(pieces.tokens.max()))
        for rows, _, scores in step.chunks.score(batch._replace(windows=windows).pick(own), 0):
            piece = RowPieces(*(column[own[rows]] for column in pieces))
            request = Selection(scores, piece.selectable, rules.free, piece.skip, rules.tie_break)
            found = run_selection(backend, request)
            columns = (found + piece.skip[:, None]).masked_fill_(found < 0, 0).long()
            positions = (columns + piece.start[:, None]).masked_fill_(found < 0, -1)
            write_lists(part, (piece.positions, piece.keys), positions, scores.gather(1, columns))
        return part


def describe_windows(windows: Windows) -> str:
    """All that a division rests on, as a digest. On a GPU it waits for the stream."""
    lengths = windows.mapping.cut(windows.lengths.long()).clamp(0, windows.width).cpu()
    owners = windows.owners().cpu()
    both = torch.cat([lengths, owners[1:] != owners[:-1]]).numpy().tobytes()
    digest = hashlib.sha256(both).hexdigest()[:8]
    return f"{int(lengths.sum())} tokens in lengths and table_rows of digest {digest}"


def _piece_windows(windows: Windows, pieces: RowPieces, width: int) -> Windows:
    """Windows that start where the pieces do, through a page table of their own."""
    table = windows.page_table
    pages = pieces.start[:, None] // PAGE_TOKENS + torch.arange(
        pages_for(width), device=table.device
    )
    owners = windows.owners().clamp(0, len(table) - 1)
    shifted = table[owners[:, None], pages.clamp_(max=table.shape[1] - 1)]
    return Windows(shifted, pieces.tokens, pieces.leader, width)
