"""Stages that score a chunk's queries against their windows' keys."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from dsa_runtime.indexer.layout import Layout
from dsa_runtime.indexer.scorers.base import Scoring
from dsa_runtime.indexer.scorers.native import bind_scoring, locate_cache
from dsa_runtime.indexer.stages.base import Frame, KernelStage, Stage, batch_of
from dsa_runtime.jit.gpu import Gpu
from dsa_runtime.jit.launch import BoundLaunch
from dsa_runtime.jit.loader import Build
from dsa_runtime.kernels.bf16_scoring import launcher as bf16_scoring
from dsa_runtime.kernels.scoring import launcher as scoring
from dsa_runtime.kernels.scoring.launcher import ScoringSettings, ScoringTensors


@dataclass(frozen=True)
class ScoringStage(Stage):
    """`Scoring` documents the fields."""

    skip_up_to: int
    rows_each: int


class CallScorer(ScoringStage):
    """Scores through the `Scorer` interface: on the CPU, with DeepGEMM, or with a user's own."""

    def run(self, frame: Frame) -> Frame:
        request = Scoring(*frame.batch, self.skip_up_to, self.rows_each)
        return frame._replace(scores=frame.context.scorer(request, frame.scores))


class KernelScoringStage(ScoringStage, KernelStage):
    """A stage that launches one of our scoring kernels, or a kernel that is built around one."""

    def arguments(self, frame: Frame) -> tuple[ScoringTensors, ScoringSettings]:
        (queries, weights, cache, windows), config = frame.batch, frame.context.config
        table, lengths, table_rows, _ = windows
        chunk_table = frame.context.scratch.chunk_table(frame.buffers.scratch)
        return (
            ScoringTensors(
                queries, weights, frame.scores, table, lengths, table_rows, *chunk_table
            ),
            ScoringSettings(cache.key_format, self.skip_up_to, self.rows_each, config),
        )

    def cache_words(self, frame: Frame) -> Sequence[int]:
        queries, _, cache, _ = frame.batch
        return locate_cache(cache.data, cache.key_format, queries.shape[1], frame.context.config)


@dataclass(frozen=True)
class Score(KernelScoringStage):
    compacted: bool = False
    """Score only the first of the chunks that `PlanChunks` has cut."""

    def bind(self, frame: Frame) -> tuple[BoundLaunch, Frame]:
        return bind_scoring(*self.arguments(frame), frame.batch.cache), frame

    def kernels(self, layout: Layout, gpu: Gpu) -> Iterable[Build]:
        batch = batch_of(layout)
        if batch.has_fp8_kernel:
            return scoring.builds(gpu, batch.key_format, batch.heads, self.compacted)
        return [bf16_scoring.build(gpu, batch.key_format, batch.heads)]
