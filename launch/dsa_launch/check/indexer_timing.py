"""Times whole `Indexer.select` calls, with their collective, on the batch that the user names."""

from dataclasses import replace
from functools import partial

import psutil
import torch
from torch import Tensor

from dsa_launch.check.collective import CheckedCall, CheckFailed, on_every_rank
from dsa_launch.check.indexer_batch import IndexerBatch
from dsa_launch.check.plan import IndexerLoad, Plan
from dsa_launch.check.score_batch import compare_bytes
from dsa_runtime import Indexer, PagedKeyCache, TopKRuntime

_BYTES_PER_KEY = 132
_DISTINCT_PAGES = 2048
_CALLS_PER_GRAPH = 8
# A graph's calls read different copies of the keys, up to this many bytes in all. The GPU's L2
# cache then keeps no more keys between calls than it would between the layers of a model.
_BYTES_OF_COPIES = 2 << 30


class IndexerTiming:
    """The constructor and `microseconds` are collectives, and raise `CheckFailed` on all ranks."""

    def __init__(self, base: TopKRuntime, load: IndexerLoad, plan: Plan) -> None:
        self._base, self._plan, self._on_gpu = base, plan, base.device.type == "cuda"
        self._first: tuple[str, Tensor] | None = None  # the first sync mode, and its positions
        on_every_rank(base, "making the indexer's keys", partial(self._make_inputs, load))

    def microseconds(self, sync: str) -> float:
        """The slowest rank's median for one call. Every sync mode must give the same positions."""
        config = replace(self._base.config, backend="native", sync=sync)
        with TopKRuntime(config, self._base.group) as runtime:
            select = partial(self._select, Indexer(runtime, self._plan.k))
            call = CheckedCall(runtime, select, self._out, self._batch.pages.positions_of)
            if self._on_gpu:
                call.capture()
            call.verify("the timed batch", partial(self._compare_with_first_mode, sync))
            total = call.microseconds(self._plan.repeats, partial(self._seconds, call))
        return total / len(self._caches)

    def _make_inputs(self, load: IndexerLoad) -> None:
        base, size = self._base, load.batch * load.context * _BYTES_PER_KEY
        if not self._on_gpu and size * base.group.size > psutil.virtual_memory().total // 2:
            raise CheckFailed(f"{size:,} bytes per rank do not fit; lower --batch or --context")
        self._batch = IndexerBatch(base, load, _DISTINCT_PAGES)
        self._caches = caches = [self._batch.cache]
        while self._on_gpu and len(caches) < _CALLS_PER_GRAPH:
            fits = (len(caches) + 1) * size <= _BYTES_OF_COPIES
            data = caches[0].data.clone() if fits else caches[0].data
            caches.append(PagedKeyCache.wrap(data, kernels=base.config.kernels))
        self._out = torch.empty(load.rows, self._plan.k, dtype=torch.int32, device=base.device)

    def _select(self, indexer: Indexer) -> None:
        batch, out = self._batch, self._out
        for cache in self._caches:
            indexer.select(batch.queries, batch.weights, cache, batch.windows, slots=True, out=out)

    def _compare_with_first_mode(self, sync: str, positions: Tensor) -> str | None:
        first_sync, expected = self._first = self._first or (sync, positions)
        return compare_bytes(expected, positions, f"those that sync {first_sync!r} gave")

    def _seconds(self, call: CheckedCall) -> float:
        call.runtime.group.exchange(None)  # a barrier
        if not self._on_gpu:
            return call.host_seconds()
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        call.run()  # its collectives line the GPUs up, and it hides the launch of the timed replay
        start.record()
        call.run()
        end.record()
        call.runtime.synchronize()
        return float(start.elapsed_time(end)) / 1e3
