"""Runs, on one rank, each combination of backend, sync mode and transport that a `Plan` names."""

import zlib
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch

from dsa_comm.transports.registry import AUTO, DEFAULT, needs_cuda, transport_class
from dsa_launch.check.indexer_timing import IndexerTiming
from dsa_launch.check.indexer_trial import IndexerTrial
from dsa_launch.check.plan import CONTEXT_PARALLEL, SYNCS, IndexerLoad, Plan, transports_to_check
from dsa_launch.check.problem import Problem, Promise
from dsa_launch.check.report import FAIL, INDEXER, SKIP, Outcome
from dsa_launch.check.together import Mismatch
from dsa_launch.check.trial import Trial
from dsa_runtime import DSAError, RuntimeConfig, TopKRuntime
from dsa_runtime.config.capabilities import Capabilities
from dsa_runtime.config.spelling import canonical
from dsa_runtime.errors import ConfigError
from dsa_runtime.topk.registry import backend_class, backend_names, create_backends


class Harness:
    """Yields the same cases in the same order on every rank of a job, whatever goes wrong."""

    def __init__(self, label: str, config: RuntimeConfig, plan: Plan, group: Any = None) -> None:
        self._label, self._config, self._plan, self._group = label, config, plan, group
        self.hardware = f"{label}: did not start"

    def outcomes(self) -> Iterator[Outcome]:
        plan = self._plan
        try:
            first = self._open(DEFAULT)
        except DSAError as error:
            yield Outcome(self._label, status=FAIL, detail=str(error))
            return
        with first:
            self.hardware = f"{self._label}: {_hardware(first)}"
            seed = zlib.crc32(repr(first.group.ranks).encode()) >> 2
            self._problems = [Problem(plan, seed, tied) for tied in (False, True)]
            self._indexer_trial = IndexerTrial()
            self._obstacles = _backend_obstacles(first, plan.backends)
            on_gpu = first.device.type == "cuda"
            self._executions = ("eager", "captured") if on_gpu else ("eager",)
            fitting = [name for name in transports_to_check() if on_gpu or not needs_cuda(name)]
            transports = plan.transports or fitting
            for transport in transports if first.group.size > 1 else ("none",):
                if transport in ("none", DEFAULT):
                    yield from self._over(first, transport)
                else:
                    yield from self._over_direct(transport)
        if plan.indexer is not None:
            yield from self._time_indexer(plan.indexer)

    def _time_indexer(self, load: IndexerLoad) -> Iterator[Outcome]:
        """Over the first transport that was named, or the one that a runtime would choose."""
        transport = next(iter(self._plan.transports), AUTO)
        case = Outcome(self._label, INDEXER, "-", transport, self._executions[-1])
        syncs = [sync for sync in self._plan.syncs or SYNCS if sync != CONTEXT_PARALLEL]
        with ExitStack() as cleanup:
            timing, fault = None, ""
            try:
                base = cleanup.enter_context(self._open(transport))
                timing = IndexerTiming(base, load, self._plan)
                case = replace(case, transport=base.group.transport(capturing=True))
            except (Mismatch, DSAError) as error:
                fault = str(error)
            for sync in syncs:
                try:
                    if timing is None:
                        raise Mismatch(fault)
                    microseconds = round(timing.microseconds(sync), 1)
                except (Mismatch, RuntimeError, DSAError) as error:
                    yield replace(case, sync=sync, status=FAIL, detail=str(error))
                else:
                    yield replace(
                        case, sync=sync, microseconds=microseconds, detail=load.describe()
                    )

    def _open(self, transport: str) -> TopKRuntime:
        """A runtime whose group the cases share. Its own backend works wherever torch does."""
        plain = replace(self._config, backend="torch", sync="broadcast", transport=transport)
        return TopKRuntime(plain, self._group)

    def _cases(self, transport: str) -> Iterator[list[Outcome]]:
        """For each runtime that is needed, the cases that it serves."""
        for backend in self._obstacles:
            for sync in self._plan.syncs or SYNCS:
                yield [Outcome(self._label, backend, sync, transport, e) for e in self._executions]

    def _over_direct(self, transport: str) -> Iterator[Outcome]:
        with ExitStack() as cleanup:
            if transport_class(transport).needs_engine and self._group is None:
                refusal: DSAError = ConfigError(
                    f"transport {transport!r} belongs to an engine: check it from inside one, with "
                    "dsa_launch.testing.assert_group"
                )
            else:
                try:
                    base = cleanup.enter_context(self._open(transport))
                except DSAError as error:
                    refusal = error
                else:
                    yield from self._over(base, transport)
                    return
        optional = isinstance(refusal, ConfigError) and not self._plan.transports
        for cases in self._cases(transport):
            for case in cases:
                yield replace(case, status=SKIP if optional else FAIL, detail=str(refusal))

    def _over(self, base: TopKRuntime, transport: str) -> Iterator[Outcome]:
        for cases in self._cases(transport):
            yield from [self._run(base, case) for case in cases]

    def _run(self, base: TopKRuntime, case: Outcome) -> Outcome:
        sync = "broadcast" if case.sync == CONTEXT_PARALLEL else case.sync
        config = replace(base.config, backend=case.backend, sync=sync)
        if obstacle := self._obstacles[case.backend]:
            return replace(case, status=FAIL if self._plan.backends else SKIP, detail=obstacle)
        able = backend_class(case.backend).capabilities_with(config)
        if unfit := _why_unfit(case, able, self._plan.k):
            return replace(case, status=SKIP, detail=f"backend {case.backend!r} {unfit}")
        promised = [(each, _promise(case.backend, able, each)) for each in self._problems]
        sliced, captured = case.sync == CONTEXT_PARALLEL, case.execution == "captured"
        try:
            with TopKRuntime(config, base.group) as runtime:
                microseconds = Trial(runtime, self._plan, sliced).run(promised, captured)
                if case.backend == "native":
                    self._indexer_trial.run(runtime, sliced, captured)
        except (Mismatch, RuntimeError, DSAError) as error:
            return replace(case, status=FAIL, detail=str(error))
        return replace(case, microseconds=round(microseconds, 1))


def _backend_obstacles(runtime: TopKRuntime, named: tuple[str, ...]) -> dict[str, str | None]:
    """For each backend to check, why some rank of the group cannot use it, or None."""
    mine: dict[str, str | None] = {}
    for name in map(canonical, named) if named else runtime.group.exchange(backend_names())[0]:
        try:
            if runtime.device.type not in (able := backend_class(name).capabilities).devices:
                raise ConfigError(able.lacks_device(runtime.device.type))
            create_backends(replace(runtime.config, backend=name), runtime.device)
            mine[name] = None
        except DSAError as error:
            mine[name] = f"backend {name!r}: {error}"
    theirs = runtime.group.exchange(mine)
    return {name: next(filter(None, (each[name] for each in theirs)), None) for name in mine}


def _why_unfit(case: Outcome, able: Capabilities, k: int) -> str | None:
    """Why the runtime would refuse this case, from what the backend declares."""
    if k not in able.k:
        return able.lacks_k(k)
    if torch.float32 not in able.dtypes:
        return "takes no float32 scores"
    if case.sync == "replicated" and not able.repeats:
        return "does not repeat its bytes, which sync 'replicated' needs"
    if case.sync == CONTEXT_PARALLEL and not able.exact:
        return "is not exact, which context parallelism needs"
    return None


def _promise(backend: str, able: Capabilities, problem: Problem) -> Promise:
    if backend == "native":
        return Promise.BYTES
    # sgl-kernel is inexact only where many scores lie close together.
    exact = able.exact or (backend == "sgl-kernel" and not problem.tied)
    return Promise.SCORES if exact else Promise.WINDOW


def _hardware(runtime: TopKRuntime) -> str:
    where, groups = runtime.describe().split("; ")[:2]
    warning = "; ranks take turns on a GPU, so latencies say nothing about NVLink"
    return f"{groups}; {where}; torch {torch.__version__}{warning if 'shared' in where else ''}"
