"""Stages for compacted scores, by which a page table as wide as a model's context costs little.

The host does not know the lengths, so its chunks give every row room for the widest window. On
Hopper, a kernel can lay the rows' scores end to end by their real lengths, and cut them into
chunks that fit the scratch. The usual kernels then score and select the first chunk, which is
nearly always the only one, and one more kernel takes any others.
"""

from collections.abc import Iterable
from dataclasses import dataclass

from dsa_runtime.indexer.layout import Layout
from dsa_runtime.indexer.stages.base import Frame, batch_of
from dsa_runtime.indexer.stages.score import KernelScoringStage
from dsa_runtime.indexer.stages.select import Select
from dsa_runtime.jit.gpu import Gpu
from dsa_runtime.jit.launch import BoundLaunch
from dsa_runtime.jit.loader import Build
from dsa_runtime.kernels.chunks import launcher


class PlanChunks(KernelScoringStage):
    def bind(self, frame: Frame) -> tuple[BoundLaunch, Frame]:
        tensors, settings = self.arguments(frame)
        room = frame.context.scratch.queries_at
        launch = launcher.prepare_planning(frame.gpu, tensors, settings, room)
        taken = tensors.lengths, tensors.table_rows, tensors.chunks, tensors.starts
        return BoundLaunch(launch, taken), frame

    def kernels(self, layout: Layout, gpu: Gpu) -> Iterable[Build]:
        return [launcher.planning_build(gpu, batch_of(layout).key_format)]


@dataclass(frozen=True)
class LaterChunks(KernelScoringStage):
    """Scores and selects every chunk after the first."""

    select: Select

    def bind(self, frame: Frame) -> tuple[BoundLaunch, Frame]:
        score, select = self.arguments(frame), self.select.arguments(frame)
        launch = launcher.prepare_later_chunks(frame.gpu, score, select)
        tensors = *score[0], *select[0], score[0].chunks, score[0].starts
        return BoundLaunch(launch, tensors, self.cache_words(frame)), frame

    def kernels(self, layout: Layout, gpu: Gpu) -> Iterable[Build]:
        batch = batch_of(layout)
        return launcher.later_chunk_builds(gpu, batch.key_format, batch.heads)
