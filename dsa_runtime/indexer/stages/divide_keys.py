"""Stages by which each rank scores a range of the keys: under `DividedKeys`, or of its own slice.

Under `DividedKeys`, a rank has at most one range of each row. The scorer is given every row, with
that range as its window, so most of its windows are empty.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

from dsa_runtime.cache.key_format import PAGE_TOKENS, pages_for
from dsa_runtime.cache.windows import Windows
from dsa_runtime.indexer.division.balance import KeyRanges, divide_keys
from dsa_runtime.indexer.division.modes import DividedKeys
from dsa_runtime.indexer.layout import Layout
from dsa_runtime.indexer.scorers.native import bind_scoring
from dsa_runtime.indexer.stages.base import Frame, KernelStage, Stage, batch_of
from dsa_runtime.indexer.stages.score import Score
from dsa_runtime.jit.gpu import Gpu
from dsa_runtime.jit.launch import BoundLaunch, Tensors
from dsa_runtime.jit.loader import Build
from dsa_runtime.kernels.division import launcher
from dsa_runtime.kernels.division.shapes import DivisionShape
from dsa_runtime.kernels.merge.launcher import slice_builds
from dsa_runtime.kernels.scoring.launcher import ScoringSettings, ScoringTensors
from dsa_runtime.kernels.topk import plan as topk
from dsa_runtime.sync.candidates import write_lists
from dsa_runtime.sync.context_parallel import ContextParallel, SliceCandidates, WholeRows
from dsa_runtime.sync.header import HEADER_WORDS
from dsa_runtime.topk.request import UNMAPPED, Selection
from dsa_runtime.topk.run import run_selection


class DivideKeys(KernelStage):
    """Writes this rank's key ranges and the rows' places, and starts the part with its header."""

    def bind(self, frame: Frame) -> tuple[BoundLaunch, Frame]:
        tensors = *_division_tensors(frame), frame.request.windows.page_table
        return launcher.launch_division.bind(tensors, _settings(frame)), frame

    def kernels(self, layout: Layout, gpu: Gpu) -> Iterable[Build]:
        return launcher.planner_builds(launcher.DIVIDE_KEYS, gpu, PAGE_TOKENS)


class DivideKeysOnCpu(Stage):
    def run(self, frame: Frame) -> Frame:
        (shape, call), request, buffers = _settings(frame), frame.request, frame.buffers
        ranges, row_places = divide_keys(shape, call.rank, request.windows, request.rules)
        buffers.own_work.copy_(ranges)
        buffers.row_places.copy_(row_places)
        header = buffers.part.zero_().view(-1, HEADER_WORDS)[call.rank % shape.headers]
        place_in_run = torch.arange(shape.rows) - KeyRanges(*ranges.T).leader
        frame.digest.write_on_cpu(header, request.windows.lengths, place_in_run)
        return frame


class ShiftPageTable(Stage):
    """Makes the key ranges ordinary windows, for any scorer, by copying the page table shifted."""

    def run(self, frame: Frame) -> Frame:
        windows, ranges = frame.batch.windows, KeyRanges(*frame.buffers.own_work.T)
        table, width = windows.page_table, windows.width
        onward = torch.arange(pages_for(width), device=table.device)
        pages = (ranges.start[:, None] // PAGE_TOKENS + onward).clamp_(max=table.shape[1] - 1)
        shifted = table[windows.owners().clamp(0, len(table) - 1)[:, None], pages]
        windows = Windows(shifted, ranges.tokens, ranges.leader, width)
        return frame._replace(batch=frame.batch._replace(windows=windows))


class ScoreRanges(Score):
    """Scores the key ranges through a `flat_table` view of the page table, so nothing is copied."""

    def arguments(self, frame: Frame) -> tuple[ScoringTensors, ScoringSettings]:
        tensors, settings = super().arguments(frame)
        ranges, table = frame.buffers.own_work[frame.rows], frame.request.windows.page_table
        tokens, entries = (ranges[:, KeyRanges._fields.index(n)] for n in ("tokens", "entry"))
        flat = launcher.flat_table(table)
        assert flat is not None
        return tensors._replace(table=flat, lengths=tokens, table_rows=entries), settings

    def bind(self, frame: Frame) -> tuple[BoundLaunch, Frame]:
        tensors, settings = self.arguments(frame)
        launch = bind_scoring(tensors, settings, frame.batch.cache)
        return launch._replace(tensors=_on_callers_table(frame, tensors)), frame


class DivideAndScore(ScoreRanges):
    """`DivideKeys` and `ScoreRanges` in one launch, on Hopper, for a batch that is one chunk."""

    def bind(self, frame: Frame) -> tuple[BoundLaunch, Frame]:
        tensors, settings = self.arguments(frame)
        table, windows = frame.request.windows.page_table, divided_windows(frame)
        score = tensors, settings
        launch = launcher.prepare_key_range_scoring(score, windows, table, _settings(frame))
        both = *_on_callers_table(frame, tensors), *_division_tensors(frame)
        return BoundLaunch(launch, both, self.cache_words(frame)), frame

    def kernels(self, layout: Layout, gpu: Gpu) -> Iterable[Build]:
        batch = batch_of(layout)
        return launcher.scorer_builds(gpu, batch.key_format, batch.heads)


class SelectInRanges(KernelStage):
    """Selects the best k of each key range, and writes them to the part as a candidate list."""

    def bind(self, frame: Frame) -> tuple[BoundLaunch, Frame]:
        tensors = frame.scores, frame.buffers.own_work[frame.rows], frame.buffers.part
        return launcher.launch_selection.bind(tensors, _settings(frame)), frame

    def kernels(self, layout: Layout, gpu: Gpu) -> Iterable[Build]:
        return [launcher.selector_build(gpu, layout.k)]


class SelectInRangesOnCpu(Stage):
    def run(self, frame: Frame) -> Frame:
        ranges, rules = KeyRanges(*frame.buffers.own_work[frame.rows].T), frame.request.rules
        if not (own := ranges.selectable > 0).any():
            return frame
        request = Selection(
            frame.scores, ranges.selectable, rules.free, ranges.skip, rules.tie_break
        )
        found = run_selection(frame.context.backend, request)
        columns = (found + ranges.skip[:, None]).masked_fill_(found < 0, 0).long()
        positions = (columns + ranges.start[:, None]).masked_fill_(found < 0, -1)
        places, scores = (ranges.positions[own], ranges.keys[own]), frame.scores.gather(1, columns)
        write_lists(frame.buffers.part, places, positions[own], scores[own])
        return frame


class FindSlices(Stage):
    """Under context parallelism, finds which of this rank's keys lie in each row's window."""

    def run(self, frame: Frame) -> Frame:
        request, windows, mode = frame.request, frame.batch.windows, frame.context.mode
        assert isinstance(mode, ContextParallel)
        assert request.whole_lengths is not None
        local = (
            windows.lengths if windows.table_rows is None else windows.mapping.cut(windows.lengths)
        )
        whole = WholeRows(
            request.whole_lengths, None, request.rules, frame.digest, windows.width, local
        )
        candidates = SliceCandidates(mode, whole, UNMAPPED, frame.context.config)
        return frame._replace(
            buffers=frame.buffers._replace(part=candidates.part), candidates=candidates
        )

    def kernels(self, layout: Layout, gpu: Gpu) -> Iterable[Build]:
        return slice_builds(gpu, torch.float32)


class SelectInSlices(Stage):
    def run(self, frame: Frame) -> Frame:
        assert frame.candidates is not None
        frame.candidates.select(frame.context.backend, frame.rows, frame.window_scores)
        return frame

    def kernels(self, layout: Layout, gpu: Gpu) -> Iterable[Build]:
        return topk.builds(gpu, topk.Form(torch.float32, any_arguments=False))


def divided_windows(frame: Frame) -> launcher.DividedWindows:
    _, lengths, table_rows, _ = frame.request.windows
    return launcher.DividedWindows(lengths, table_rows, frame.request.output.tokens)


def division_settings(frame: Frame) -> launcher.DivisionSettings:
    _, tie_break, first, last = frame.request.rules
    place = frame.context.mode.rank, frame.request.windows.width, PAGE_TOKENS
    rules, context = (first, last, tie_break == "large"), frame.context
    return launcher.DivisionSettings(*place, *rules, context.settings_digest, context.config)


def _settings(frame: Frame) -> tuple[DivisionShape, launcher.DivisionSettings]:
    assert isinstance(frame.context.mode, DividedKeys)
    return frame.context.mode.shape, division_settings(frame)


def _division_tensors(frame: Frame) -> tuple[Tensor | None, ...]:
    buffers = frame.buffers
    return *divided_windows(frame), buffers.own_work, buffers.row_places, buffers.part


def _on_callers_table(frame: Frame, tensors: ScoringTensors) -> Tensors:
    """The flat view starts where the caller's table does, so the launch can take that tensor."""
    return tensors._replace(table=frame.request.windows.page_table)
