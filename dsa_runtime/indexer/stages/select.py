"""Stages that select the best k from a chunk's scores, into this rank's part."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch

from dsa_runtime.indexer.layout import Layout
from dsa_runtime.indexer.stages.base import Frame, KernelStage, Stage
from dsa_runtime.indexer.stages.output import token_writer
from dsa_runtime.jit.gpu import Gpu
from dsa_runtime.jit.launch import BoundLaunch
from dsa_runtime.jit.loader import Build
from dsa_runtime.kernels.expansion.launcher import SELECT_POOLED_KEYS, prepare_pooled_selection
from dsa_runtime.kernels.topk import plan as topk
from dsa_runtime.kernels.topk.launcher import TopkSettings, TopkTensors, launch_topk
from dsa_runtime.topk.backends.native import kernel_settings
from dsa_runtime.topk.request import Selection
from dsa_runtime.topk.run import run_selection


@dataclass(frozen=True)
class CallBackend(Stage):
    """Selects through the `Backend` interface: on the CPU, or with another library's top-k."""

    maps: bool
    """Write cache slots. Otherwise write positions."""

    def run(self, frame: Frame) -> Frame:
        request = _selection(frame, self.maps)
        run_selection(frame.context.backend, request, frame.selection[:, : request.k])
        return frame


@dataclass(frozen=True)
class Select(KernelStage):
    """Launches our top-k kernel."""

    maps: bool
    """Write cache slots. Otherwise write positions."""
    compacted: bool = False
    """Select only in the first of the chunks that `PlanChunks` has cut."""

    def arguments(self, frame: Frame) -> tuple[TopkTensors, TopkSettings]:
        request = _selection(frame, self.maps)
        tensors = request.tensors(frame.selection[:, : request.k])
        settings = kernel_settings(request, frame.context.config)._replace(compacted=self.compacted)
        return tensors, settings  # type: ignore[return-value]

    def bind(self, frame: Frame) -> tuple[BoundLaunch, Frame]:
        tensors, settings = self.arguments(frame)
        chunk_table = frame.context.scratch.chunk_table(frame.buffers.scratch)
        return BoundLaunch(launch_topk.prepared(tensors, settings), (*tensors, *chunk_table)), frame

    def kernels(self, layout: Layout, gpu: Gpu) -> Iterable[Build]:
        return topk.builds(gpu, topk.Form(torch.float32, layout.forced > 0, self.compacted))


class SelectAndExpand(KernelStage):
    """Selects the whole batch's positions, and writes their tokens to the result too."""

    def bind(self, frame: Frame) -> tuple[BoundLaunch, Frame]:
        select, expand = Select(maps=False).arguments(frame), token_writer(frame).arguments()
        launch = prepare_pooled_selection(select, expand)
        return BoundLaunch(launch, (*select[0], *expand[0])), frame

    def kernels(self, layout: Layout, gpu: Gpu) -> Iterable[Build]:
        form = topk.Form(torch.float32, layout.forced > 0, source=SELECT_POOLED_KEYS)
        return topk.builds(gpu, form)


class SelectNothing(Stage):
    """For windows that cannot hold a key."""

    def run(self, frame: Frame) -> Frame:
        frame.selection.fill_(-1)
        return frame


def _selection(frame: Frame, maps: bool) -> Selection:
    (k, tie_break, first, last), windows = frame.request.rules, frame.batch.windows
    scores, mapping = frame.window_scores, windows.mapping
    request = Selection(scores, windows.lengths, k, None, tie_break, first, last, mapping)
    return request if maps else request.unmapped()
