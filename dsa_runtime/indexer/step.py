"""The indexer's step, which the runtime runs across the group."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from dsa_runtime.cache.windows import Windows, check_windows
from dsa_runtime.indexer.division.modes import DividedKeys
from dsa_runtime.indexer.execution import run_stages
from dsa_runtime.indexer.plan import OUTPUT_ONLY, Plan
from dsa_runtime.indexer.planner import Planner
from dsa_runtime.indexer.request import Request, check_request
from dsa_runtime.indexer.stages.base import Buffers, Frame
from dsa_runtime.sync.describing import describe_lengths, describe_sent_indices, describe_values
from dsa_runtime.sync.modes import SyncMode
from dsa_runtime.sync.received_rows import check_received
from dsa_runtime.sync.step import Pending, Step
from dsa_runtime.topk.request import check_per_row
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
        self._plan, self._frame = planner.start(request, OUTPUT_ONLY)

    def write(self, positions: Tensor) -> Tensor:
        context, request, buffers, batch, *_ = self._frame
        buffers = Buffers(buffers.result, positions, positions)
        return _finish(self._plan, Frame(context, request, buffers, batch)).result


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
class _StartedFollower(_Started):
    """A follower on the CPU, which checks the positions against its `lengths` before using them."""

    lengths: Tensor

    def finish(self, selection: Tensor) -> Selected:
        check_received(selection[:, : self.frame.request.rules.k], self.lengths)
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
        on_cpu = self.planner.context.device.type == "cpu"
        if on_cpu and (lengths := self._followers_lengths()) is not None:
            output = self.request.output._replace(keeps_positions=True)  # to check before mapping
            plan, frame = self.planner.start(self.request._replace(output=output), self.mode)
            return _StartedFollower(plan.mode, frame.buffers.part, plan, frame, lengths)
        plan, frame = self.planner.start(self.request, self.mode)
        return _Started(plan.mode, frame.buffers.part, plan, frame)

    def describe(self) -> dict[str, str]:
        planner, request, (rows, k) = self.planner, self.request, self.result_shape()
        mode, device, details = self.mode_for(rows, k), planner.context.device, {}
        if mode.needs_scores and rows and request.cache is not None:
            request = check_request(request, device, scores=True)
            details = planner.describe_settings(request, mode)
            details["backend"] = f"backend {planner.context.backend_for(request.phase).name!r}"
            if request.within is not None:
                details["within"] = describe_values("within.blocks", request.within.blocks)
        if request.publish is not None:  # a follower receives blocks too
            details["publish"] = f"published blocks of {request.publish.size}"
        sends_slots = planner.sends_slots(request, mode)
        details["form"] = "mapped indices" if sends_slots else "positions"
        if (lengths := request.check_lengths(rows, device)) is None:
            return details
        if request.whole_lengths is None:  # on a GPU, a window is cut to fit
            windows = check_windows(request.windows, rows, device, None)
            lengths = windows.mapping.cut(lengths.long()).clamp(max=windows.width)
            if sends_slots:
                details["mapping"] = describe_sent_indices(windows.mapping, lengths)
            if isinstance(mode, DividedKeys):
                sequences = windows.owners()
                changes = sequences[1:] != sequences[:-1]
                details["table_rows"] = describe_values("runs of table_rows", changes)
        if (tokens := request.output.tokens) is not None:
            details["tokens"] = describe_lengths(check_per_row("lengths", tokens, rows, device))
        return {"lengths": describe_lengths(lengths), **details}

    def _followers_lengths(self) -> Tensor | None:
        """This rank's lengths, if it passed any and only receives positions."""
        request, mode, planner = self.request, self.mode, self.planner
        has_windows = isinstance(request.windows, Windows)
        if mode.needs_scores or not has_windows or planner.sends_slots(request, mode):
            return None
        rows, device = request.shape()[0], planner.context.device
        return check_per_row("lengths", request.windows.lengths, rows, device)


def _finish(plan: Plan, frame: Frame) -> Selected:
    result, positions, *_ = run_stages(plan.finish, frame).buffers
    if frame.request.output.out is not None:
        mark_written(result)
    return Selected(result, positions)
