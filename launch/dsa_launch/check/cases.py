"""Runs, on one rank, each combination of backend, sync mode and transport that a `Plan` names."""

import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import torch

from dsa_comm.transports.registry import AUTO, DEFAULT, needs_cuda, transport_class
from dsa_launch.check.indexer_check import IndexerCheck
from dsa_launch.check.indexer_timing import IndexerTiming
from dsa_launch.check.plan import CONTEXT_PARALLEL, SYNCS, IndexerLoad, Plan, transports_to_check
from dsa_launch.check.report import FAIL, INDEXER, SKIP, Outcome
from dsa_launch.check.score_batch import Guarantee, ScoreBatch
from dsa_launch.check.topk_check import check_topk
from dsa_runtime import Capabilities, DSAError, RuntimeConfig, TopKRuntime, available_backends
from dsa_runtime.errors import ConfigError
from dsa_runtime.topk.registry import backend_class


class CaseRunner:
    """Yields the same cases in the same order on every rank of a job, whatever goes wrong."""

    def __init__(self, label: str, config: RuntimeConfig, plan: Plan, group: Any = None) -> None:
        self._label, self._config, self._plan, self._group = label, config, plan, group
        self._syncs = plan.syncs or SYNCS
        self._indexer_check = IndexerCheck()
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
            self._batches = [ScoreBatch(plan, seed, tied) for tied in (False, True)]
            names = plan.backends or first.group.exchange(list(available_backends(first.device)))[0]
            self._backends = dict(_try_backend(first, name) for name in names)
            on_gpu = first.device.type == "cuda"
            self._executions = ("eager", "captured") if on_gpu else ("eager",)
            fitting = [name for name in transports_to_check() if on_gpu or not needs_cuda(name)]
            for transport in (plan.transports or fitting) if first.group.size > 1 else ("none",):
                yield from self._check_transport(first, transport)
        if plan.indexer is not None:
            yield from self._time_indexer(plan.indexer)

    def _open(self, transport: str) -> TopKRuntime:
        """A runtime whose process group the cases share. Its backend needs nothing but torch."""
        if transport != AUTO and transport_class(transport).needs_engine and self._group is None:
            raise ConfigError(
                f"transport {transport!r} belongs to an engine: check it from inside one, with "
                "dsa_launch.testing.assert_group"
            )
        plain = replace(self._config, backend="torch", sync="broadcast", transport=transport)
        return TopKRuntime(plain, self._group)

    def _check_transport(self, base: TopKRuntime, transport: str) -> Iterator[Outcome]:
        combinations = product(self._backends, self._syncs, [transport], self._executions)
        cases = [Outcome(self._label, *each) for each in combinations]
        with ExitStack() as cleanup:
            try:
                if transport not in ("none", DEFAULT):
                    base = cleanup.enter_context(self._open(transport))
            except DSAError as error:
                optional = isinstance(error, ConfigError) and not self._plan.transports
                status = SKIP if optional else FAIL
                yield from [replace(case, status=status, detail=str(error)) for case in cases]
            else:
                yield from (self._check_case(base, case) for case in cases)

    def _check_case(self, base: TopKRuntime, case: Outcome) -> Outcome:
        if unusable := self._backends[case.backend]:
            return replace(case, status=FAIL if self._plan.backends else SKIP, detail=unusable)
        context_parallel, captured = case.sync == CONTEXT_PARALLEL, case.execution == "captured"
        sync = "broadcast" if context_parallel else case.sync
        config = replace(base.config, backend=case.backend, sync=sync)
        able = backend_class(case.backend).capabilities_with(config)
        if unsupported := _why_unsupported(case, able, self._plan.k):
            return replace(case, status=SKIP, detail=f"backend {case.backend!r} {unsupported}")
        batches = {batch: _guarantee(case.backend, able, batch) for batch in self._batches}

        def check() -> float:
            with TopKRuntime(config, base.group) as runtime:
                microseconds = check_topk(runtime, self._plan, batches, context_parallel, captured)
                if case.backend == "native":
                    self._indexer_check.run(runtime, context_parallel, captured)
            return microseconds

        return _outcome(case, check)

    def _time_indexer(self, load: IndexerLoad) -> Iterator[Outcome]:
        """Uses the first transport that the plan names, or else the one that "auto" chooses."""
        transport = next(iter(self._plan.transports), AUTO)
        case = Outcome(self._label, INDEXER, "-", transport, self._executions[-1])
        cases = [replace(case, sync=sync) for sync in self._syncs if sync != CONTEXT_PARALLEL]
        with ExitStack() as cleanup:
            try:
                base = cleanup.enter_context(self._open(transport))
                timing = IndexerTiming(base, load, self._plan)
            except (RuntimeError, DSAError) as error:
                yield from [replace(case, status=FAIL, detail=str(error)) for case in cases]
                return
            for case in cases:
                named = replace(case, transport=base.group.transport(True), detail=load.describe())
                yield _outcome(named, partial(timing.microseconds, case.sync))


def _outcome(case: Outcome, check: Callable[[], float]) -> Outcome:
    """`case` with the microseconds that `check` returns, or failed with the error it raises."""
    try:
        return replace(case, microseconds=round(check(), 1))
    except (RuntimeError, DSAError) as error:
        return replace(case, status=FAIL, detail=str(error))


def _try_backend(base: TopKRuntime, name: str) -> tuple[str, str | None]:
    """The backend's standard spelling, and why some rank cannot start it, or None."""
    config = replace(base.config, backend=name, sync="sharded")  # so that every rank loads it
    try:
        TopKRuntime(config, base.group).close()
    except DSAError as error:
        return config.backend, f"backend {config.backend!r}: {error}"
    return config.backend, None


def _why_unsupported(case: Outcome, able: Capabilities, k: int) -> str | None:
    """Why the runtime would refuse this case, going by what the backend declares."""
    if k not in able.k:
        return able.lacks_k(k)
    if torch.float32 not in able.dtypes:
        return "takes no float32 scores"
    if case.sync in ("replicated", "auto") and not able.repeats:
        return f"is not deterministic, which sync {case.sync!r} needs"
    if case.sync == CONTEXT_PARALLEL and not able.exact:
        return "is not exact, which context parallelism needs"
    return None


def _guarantee(backend: str, able: Capabilities, batch: ScoreBatch) -> Guarantee:
    if backend == "native":
        return Guarantee.BYTES
    # sgl-kernel is inexact only where many scores lie close together.
    exact = able.exact or (backend == "sgl-kernel" and not batch.tied)
    return Guarantee.SCORES if exact else Guarantee.WINDOW


def _hardware(runtime: TopKRuntime) -> str:
    where, groups = runtime.describe().split("; ")[:2]
    warning = "; ranks take turns on a GPU, so latencies say nothing about NVLink"
    return f"{groups}; {where}; torch {torch.__version__}{warning if 'shared' in where else ''}"
