"""The indexer's step, which the runtime runs across the group."""

import hashlib
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from dsa_runtime.cache.windows import Windows
from dsa_runtime.indexer.division.modes import DividedKeys, DividedRows
from dsa_runtime.indexer.execution import run_stages
from dsa_runtime.indexer.plan import GIVEN, Plan
from dsa_runtime.indexer.planner import Planner
from dsa_runtime.indexer.request import Request
from dsa_runtime.indexer.stages.base import Buffers, Frame
from dsa_runtime.sync.context_parallel import ContextParallel
from dsa_runtime.sync.modes import SyncMode
from dsa_runtime.sync.step import Pending, Step
from dsa_runtime.tracing import mark_written


class Selected(NamedTuple):
    result: Tensor
    positions: Tensor
    """The keys' `[rows, k]` positions, if the request keeps them."""


class OutputWriter:
    """Checks a request's output, and can then write it from positions that are selected already."""

    def __init__(self, planner: Planner, request: Request) -> None:
        if request.publish is not None:  # the blocks were written with the positions, if at all
            request = request._replace(publish=None)
        self._plan, self._frame = planner.start(request, GIVEN)

    def write(self, positions: Tensor) -> Tensor:
        tools, request, buffers, batch, *_ = self._frame
        buffers = Buffers(buffers.result, positions, positions)
        return _finish(self._plan, Frame(tools, request, buffers, batch)).result


@dataclass(slots=True)
class _Started(Pending[Selected]):
    plan: Plan
    frame: Frame

    def assemble(self, received: Tensor) -> Tensor:
        if self.plan.assemble:
            run_stages(self.plan.assemble, self.frame._replace(received=received))
        return self.frame.buffers.positions

    def finish(self, selection: Tensor) -> Selected:
        return _finish(self.plan, self.frame)


@dataclass(slots=True)
class IndexerStep(Step[Selected]):
    planner: Planner
    mode: SyncMode
    request: Request

    def result_shape(self) -> tuple[int, int]:
        return self.request.exchanged_shape(self.planner.context.device)

    def mode_for(self, rows: int, k: int) -> SyncMode:
        return self.planner.mode_for(self.request, self.mode, rows, k)

    def compute(self) -> Pending[Selected]:
        plan, frame = self.planner.start(self.request, self.mode)
        return _Started(plan.mode, frame.buffers.part, plan, frame)

    def describe(self) -> str:
        (rows, k), request = self.result_shape(), self.request
        mode, details = self.mode_for(rows, k), []
        if isinstance(mode, ContextParallel):
            details.append(f"interleave={mode.interleave}")
        if mode.merges:
            details.append(request.rules.describe())
        if isinstance(mode, DividedKeys | DividedRows):
            details.append(describe_windows(request.windows))
        return f"{mode.call}({', '.join([f'rows={rows}', f'k={k}', *details])})"


def describe_windows(windows: Windows) -> str:
    """Return a digest of all that a division depends on. On a GPU it waits for the stream."""
    lengths = windows.mapping.cut(windows.lengths.long()).clamp(0, windows.width).cpu()
    owners = windows.owners().cpu()
    both = torch.cat([lengths, owners[1:] != owners[:-1]]).numpy().tobytes()
    digest = hashlib.sha256(both).hexdigest()[:8]
    return f"{int(lengths.sum())} tokens in lengths and table_rows of digest {digest}"


def _finish(plan: Plan, frame: Frame) -> Selected:
    result, positions, *_ = run_stages(plan.finish, frame).buffers
    if frame.request.output.out is not None:
        mark_written(result)
    return Selected(result, positions)
