"""`Stage`, and the `Frame` of tensors that passes down from one stage to the next."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from dsa_runtime.config.settings import KernelConfig
from dsa_runtime.indexer.batch import Batch
from dsa_runtime.indexer.layout import BatchLayout, Layout
from dsa_runtime.indexer.request import Request
from dsa_runtime.indexer.scorers.base import Scorer
from dsa_runtime.indexer.scratch import Scratch
from dsa_runtime.jit.gpu import Gpu, describe_gpu
from dsa_runtime.jit.launch import BoundLaunch
from dsa_runtime.jit.loader import Build
from dsa_runtime.sync.context_parallel import SliceCandidates
from dsa_runtime.sync.header import CallDigest, MismatchFlag
from dsa_runtime.sync.modes import SyncMode
from dsa_runtime.topk.base import Backend

UNUSED = torch.empty(0, device="cpu")
"""Stands for a tensor that a plan does not have."""


class Buffers(NamedTuple):
    """What a call writes. The first three are one tensor, unless the plan needs them apart."""

    result: Tensor
    positions: Tensor
    """int32 `[rows, k]`: the whole batch's selection, before it is mapped or expanded."""
    part: Tensor
    """What this rank selects, and gives to the collective."""
    row_places: Tensor = UNUSED
    """For a divided call, where each row will be in what this rank receives."""
    own_work: Tensor = UNUSED
    """For a divided call, this rank's key ranges, or a copy of its rows."""
    scratch: Tensor = UNUSED


class StageContext(NamedTuple):
    """What stages work with. It is the same for every call of one layout."""

    mode: SyncMode
    scratch: Scratch
    scorer: Scorer
    backend: Backend
    config: KernelConfig
    mismatch: MismatchFlag
    settings_digest: int = 0
    """For the header of a call that the ranks divide."""


class Frame(NamedTuple):
    """The tensors of one call, as far as the stages have come."""

    context: StageContext
    request: Request
    buffers: Buffers
    batch: Batch
    """The rows at hand: this rank's, or one chunk of them. Stages replace queries and windows."""
    rows: slice = slice(None)
    """Where the chunk lies among this rank's rows."""
    scores: Tensor = UNUSED
    """float32, with a row for each row of `batch`. It may be wider than the windows."""
    candidates: SliceCandidates | None = None
    """Set under context parallelism."""
    received: Tensor = UNUSED
    """What the collective has delivered."""

    @property
    def gpu(self) -> Gpu:
        return describe_gpu(self.buffers.result.get_device(), self.context.config)

    @property
    def digest(self) -> CallDigest:
        return CallDigest(self.context.settings_digest, self.request.output.tokens)

    @property
    def selection(self) -> Tensor:
        """The chunk's rows of the part, if this rank selects whole rows."""
        buffers = self.buffers
        return self.context.mode.rows_in(buffers.part, buffers.positions)[self.rows]

    @property
    def window_scores(self) -> Tensor:
        """The scores without the columns that only fill the last page."""
        width = self.batch.windows.width
        return self.scores if self.scores.shape[1] == width else self.scores[:, :width]


@dataclass(frozen=True)
class Stage(ABC):
    """One step of a plan. Its fields are the planner's decisions, and never tensors."""

    @abstractmethod
    def run(self, frame: Frame) -> Frame:
        """Do the work, and return the frame that the next stage takes."""

    def kernels(self, layout: Layout, gpu: Gpu) -> Iterable[Build]:
        """List our kernels that this stage can launch, at any batch size. Warm-up loads them."""
        return ()


class KernelStage(Stage):
    """A stage that only launches a kernel, so that a repeated call need only fill in addresses."""

    @abstractmethod
    def bind(self, frame: Frame) -> tuple[BoundLaunch, Frame]:
        """Return the launch, without queueing it, and the frame that the next stage takes.

        The launch may take the request's tensors, those of `frame.batch`, and views of `buffers`.
        """

    def run(self, frame: Frame) -> Frame:
        launch, frame = self.bind(frame)
        launch.run()
        return frame


def batch_of(layout: Layout) -> BatchLayout:
    """For a stage that scores, whose call always has a batch."""
    assert layout.batch is not None
    return layout.batch
