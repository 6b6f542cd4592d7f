"""`Planner`: checks a request, gets its plan from `plan_call`, and remembers both by layout."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from dsa_runtime.cache.grouping import Grouping
from dsa_runtime.config.settings import PHASES, RuntimeConfig
from dsa_runtime.indexer.batch import Batch, float32_weights
from dsa_runtime.indexer.execution import (
    BoundWork,
    allocate,
    bind_work,
    chunks_of,
    run_stages,
    run_work,
)
from dsa_runtime.indexer.layout import BatchLayout, Layout, Setup
from dsa_runtime.indexer.plan import Plan, choose_mode, plan_call, plan_scoring
from dsa_runtime.indexer.request import OUT_PLACE, Output, Request, check_request
from dsa_runtime.indexer.scorers.base import Scorer
from dsa_runtime.indexer.scorers.native import NativeScorer
from dsa_runtime.indexer.stages.base import UNUSED, Buffers, Frame, StageContext
from dsa_runtime.jit.gpu import describe_gpu
from dsa_runtime.sync.context_parallel import ContextParallel
from dsa_runtime.sync.gathered_rows import Sharded
from dsa_runtime.sync.header import MismatchFlag, digest_settings
from dsa_runtime.sync.modes import Broadcast, Replicated, SyncMode
from dsa_runtime.sync.step import StepContext, check_phase
from dsa_runtime.topk.backends.native import NativeBackend
from dsa_runtime.topk.memo import CallMemo
from dsa_runtime.topk.overlap import overlaps
from dsa_runtime.topk.registry import backend_class
from dsa_runtime.topk.request import Rules


class _Prepared(NamedTuple):
    plan: Plan
    stage_context: StageContext
    bound: BoundWork | None


class Planner:
    """Checks, plans and starts the calls of one indexer."""

    def __init__(
        self, context: StepContext, config: RuntimeConfig, scorer: Scorer, memory_budget: int
    ) -> None:
        self.context, self._scorer, self._budget = context, scorer, memory_budget
        self._memo = CallMemo[_Prepared](OUT_PLACE)
        self._is_native = {
            phase: backend_class(config.backend_for(phase)) is NativeBackend
            for phase in (None, *PHASES)
        }

    def mode_for(self, request: Request, mode: SyncMode, rows: int, k: int) -> SyncMode:
        """Refine `mode` for a request that need not have been checked."""
        if isinstance(mode, Sharded):
            phase_matters = len(set(self._is_native.values())) > 1
            native = self._is_native[check_phase(request.phase) if phase_matters else None]
            plain = native and request.publish is None and request.within is None
        elif isinstance(mode, Broadcast):  # a follower knows neither the phase nor `within`
            plain = request.publish is None
        else:
            return mode
        return choose_mode(mode, rows, k, plain, self.context.position_bound)

    def describe_settings(self, request: Request, mode: SyncMode) -> dict[str, str]:
        """Describe what the selection depends on besides its shape and the tensors' values.

        The request is a checked one, of a rank that scores.
        """
        (_, heads, size), arithmetic = request.queries.shape, request.cache.quantisation
        settings = {
            "rules": request.rules.describe(),
            "keys": f"{heads} heads of {size} on {request.cache.key_format.name} keys",
            "arithmetic": f"arithmetic of keys {arithmetic.keys} and queries {arithmetic.queries}",
            "scorer": f"scorer {self._scorer.name!r}",
            "grouping": repr(request.grouping),
            "blocks": "no candidate blocks",
        }
        for name, given in (("publish", request.publish), ("within", request.within)):
            if given is not None:
                settings["blocks"] = f"{name}={given.blocks.shape[1]} blocks of {given.size}"
        if isinstance(mode, ContextParallel):
            settings["interleave"] = mode.describe()
        if self.sends_slots(request, mode):
            settings["form"] = "mapped indices"
        return settings

    def sends_slots(self, request: Request, mode: SyncMode) -> bool:
        """Whether the ranks exchange slots, as they may if they share one page table."""
        may = self.context.maps_in(mode) and mode.communicates and not mode.merges
        return may and request.output.slots

    def start(self, request: Request, mode: SyncMode) -> tuple[Plan, Frame]:
        """Do all of a call that comes before its collective. Return its plan and its tensors."""
        if not mode.needs_scores:
            request = request.without_scoring()
        elif (weights := float32_weights(request.weights, request.queries)) is not request.weights:
            request = request._replace(weights=weights)
        tensors, settings = request.arguments()
        settings.append(type(mode))
        if (found := self._memo.find(tensors, settings)) is None:
            request, prepared, addresses = self._prepare(request, mode)
        else:
            prepared, addresses = found
        plan, stage_context, bound = prepared
        buffers = allocate(plan, request.output.out, self.context.device)
        if bound is None:
            frame = run_work(plan.work, _first_frame(stage_context, request, buffers))
        else:
            bound.run(addresses, buffers, request.cache)
            frame = Frame(stage_context, request, buffers, request.batch)
        return plan, run_stages(plan.encode, frame) if plan.encode else frame

    def _prepare(self, request: Request, mode: SyncMode) -> tuple[Request, _Prepared, list[int]]:
        """Check and plan a request that the memo does not know as it stands."""
        context, kind, device = self.context, type(mode), self.context.device
        rows, k = request.exchanged_shape(device)
        mode = self.mode_for(request, mode, rows, k)
        # A rank that has no row need not pass a batch. If it does, the ranks compare it too.
        compares = rows > 0 and request.cache is not None
        scores = compares or len(range(rows)[mode.own_rows(rows)]) > 0 or kind is ContextParallel
        phase = request.phase if mode.needs_scores else None
        backend = context.backend_for(phase, merges=kind is ContextParallel)
        request = check_request(request, device, scores)
        tensors, settings = request.arguments()
        settings.append(kind)
        # The checks may have converted an argument, such as a NumPy integer, to a known layout.
        if (found := self._memo.find(tensors, settings[:])) is not None:
            return request, *found

        if scores:
            context.check_width("windows", request.windows.width)
        out = tensors[OUT_PLACE]
        layout = Layout.of(request, out is not None and overlaps(out, tensors[:OUT_PLACE]))
        setup = _setup(self._scorer, device, self._budget)._replace(
            native_topk=isinstance(backend, NativeBackend) and backend.memo is not None,
            skips_short_windows=backend.takes_short_windows_unread,
            maps_while_selecting=context.maps_in(mode),
            audits=context.audits,
        )
        plan = plan_call(layout, setup, mode)
        digest = digest_settings(self.describe_settings(request, mode)) if scores else 0
        stage_context = StageContext(
            mode,
            plan.work.scratch,
            self._scorer,
            backend,
            context.kernels,
            context.mismatch,
            digest,
        )
        prepared = _Prepared(plan, stage_context, None)
        # The CPU checks the values in each call's tensors, so it cannot skip to a known plan.
        if setup.gpu is not None and not layout.out_overlaps:
            if scores and plan.only_launches:
                frame = _first_frame(stage_context, _distinct(request), allocate(plan, out, device))
                prepared = prepared._replace(bound=bind_work(plan.work, frame))
            self._memo.add(tensors, settings, prepared)
        return request, prepared, [0 if each is None else each.data_ptr() for each in tensors]


def score_in_chunks(
    batch: Batch, scorer: Scorer, memory_budget: int, skip_up_to: int
) -> Iterator[tuple[slice, Tensor]]:
    """Yield some rows of a checked batch at a time, with their `[rows, width]` scores.

    The next chunk overwrites the scores. Those of a window of at most `skip_up_to` keys, and those
    past the end of any window, may be anything.
    """
    device, rows = batch.cache.device, batch.queries.shape[0]
    setup = _setup(scorer, device, memory_budget)
    work = plan_scoring(rows, BatchLayout.of(batch), setup, skip_up_to)
    scratch = torch.empty(work.scratch.size, dtype=torch.float32, device=device)
    # Scoring is the start of a call on a rank that is alone. Nothing is selected.
    mode, backend, mismatch = _lone_rank()
    context = StageContext(mode, work.scratch, scorer, backend, scorer.config, mismatch)
    request = Request(*batch, Rules(1, None, 0, 0), Grouping(), Output())
    buffers = Buffers(UNUSED, UNUSED, UNUSED, scratch=scratch)
    for chunk in chunks_of(Frame(context, request, buffers, batch)):
        yield chunk.rows, run_stages(work.each_chunk, chunk).window_scores


@functools.cache
def _lone_rank() -> tuple[SyncMode, NativeBackend, MismatchFlag]:
    """The parts of a `StageContext` that no scoring stage uses."""
    return Replicated(1, 0), NativeBackend(RuntimeConfig()), MismatchFlag((0,), torch.device("cpu"))


def _setup(scorer: Scorer, device: torch.device, memory_budget: int) -> Setup:
    gpu = describe_gpu(device.index, scorer.config) if device.type == "cuda" else None
    return Setup(gpu, memory_budget, native_scorer=type(scorer) is NativeScorer)


def _distinct(request: Request) -> Request:
    """Give each index tensor an object of its own, for a caller may pass one tensor twice."""
    windows, output = request.windows, request.output
    table, tokens = (None if t is None else t.detach() for t in (output.slot_table, output.tokens))
    return request._replace(
        windows=windows._replace(lengths=windows.lengths.detach()),
        output=output._replace(slot_table=table, tokens=tokens),
    )


def _first_frame(stage_context: StageContext, request: Request, buffers: Buffers) -> Frame:
    batch = request.batch
    if batch.cache is not None:
        batch = batch.take(stage_context.mode.own_rows(batch.queries.shape[0]))
    return Frame(stage_context, request, buffers, batch)
