"""Times whole `Indexer.select` calls, with their collective, on the batch that the user names."""

import os
import statistics
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch

from dsa_launch.check.plan import IndexerLoad, Plan
from dsa_launch.check.problem import digest
from dsa_launch.check.together import Mismatch, agree_on, capture, on_every_rank
from dsa_launch.check.workload import Workload
from dsa_runtime import Indexer, PagedKeyCache, TopKRuntime
from dsa_runtime.cache.fp8 import FP8_KEYS
from dsa_runtime.cache.key_format import pages_for

_DISTINCT_PAGES = 2048
_CALLS_A_GRAPH = 8
# A graph's calls read different copies of the keys, up to this many bytes, so that L2 keeps no
# more of a rank's share than it would from one layer of a model to the next.
_BYTES_OF_COPIES = 2 << 30


class IndexerTiming:
    """Creating it and `microseconds` are collectives, and raise `Mismatch` on every rank."""

    def __init__(self, base: TopKRuntime, load: IndexerLoad, plan: Plan) -> None:
        self._base, self._load, self._plan = base, load, plan
        self._on_gpu = base.device.type == "cuda"
        self._first: tuple[str, str] | None = None  # a mode, and the digest of its result
        on_every_rank(base, "making the indexer's keys", self._make_inputs)

    def microseconds(self, sync: str) -> float:
        """The slowest rank's median for one call. Every mode must give the same positions."""
        config = replace(self._base.config, backend="native", sync=sync)
        with TopKRuntime(config, self._base.group) as runtime:
            step: Callable[[], None] = partial(self._select, Indexer(runtime, self._plan.k))
            if self._on_gpu:
                step = capture(runtime, step)
            agree_on(runtime, "the timed batch", partial(self._solve, runtime, step))
            seconds = max(on_every_rank(runtime, "timing", partial(self._time, runtime, step)))
        return float(seconds) * 1e6 / len(self._caches)

    def _make_inputs(self) -> None:
        base, load = self._base, self._load
        size = load.batch * pages_for(load.context) * FP8_KEYS.page_bytes
        if not self._on_gpu and size * base.group.size > _host_memory() // 2:
            raise Mismatch(f"{size:,} bytes for each rank do not fit; lower --batch or --context")
        self._work = Workload(base, load, _DISTINCT_PAGES)
        self._caches = caches = [self._work.cache]
        while self._on_gpu and len(caches) < _CALLS_A_GRAPH:
            fits = (len(caches) + 1) * size <= _BYTES_OF_COPIES
            data = caches[0].data.clone() if fits else caches[0].data
            caches.append(PagedKeyCache.wrap(data, kernels=base.config.kernels))
        self._out = torch.empty(load.rows, self._plan.k, dtype=torch.int32, device=base.device)

    def _select(self, indexer: Indexer) -> None:
        queries, weights, _, windows = self._work.arguments
        for cache in self._caches:
            indexer.select(queries, weights, cache, windows, slots=True, out=self._out)

    def _solve(self, runtime: TopKRuntime, step: Callable[[], None]) -> str:
        self._out.fill_(-2)
        step()
        runtime.synchronize()
        found = digest(self._work.positions_of(self._out))
        self._first = self._first or (runtime.config.sync, found)
        if found != self._first[1]:
            raise Mismatch(f"the positions are not those that sync {self._first[0]!r} gave")
        return found

    def _time(self, runtime: TopKRuntime, step: Callable[[], None]) -> float:
        seconds = []
        for _ in range(self._plan.repeats):
            runtime.group.exchange(None)
            if not self._on_gpu:
                started = time.perf_counter()
                step()
                seconds.append(time.perf_counter() - started)
                continue
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            step()  # its collectives bring the GPUs together, and it hides the next launch
            start.record()
            step()
            end.record()
            runtime.synchronize()
            seconds.append(start.elapsed_time(end) / 1e3)
        return statistics.median(seconds)


def _host_memory() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
