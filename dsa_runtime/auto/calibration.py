"""A group's start-up under `sync="auto"`: it tries divided calls, and measures its `Costs`."""

import statistics
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from dsa_comm import Broadcaster, CommError
from dsa_runtime.auto.costs import TIMED_HEADS, Costs, Load
from dsa_runtime.auto.timing import GraphTimer, host_microseconds
from dsa_runtime.cache.fp8 import FP8_KEYS
from dsa_runtime.cache.grouping import Grouping
from dsa_runtime.cache.key_format import PAGE_TOKENS
from dsa_runtime.cache.paged import PagedKeyCache
from dsa_runtime.cache.windows import Windows
from dsa_runtime.config.settings import KernelConfig, RuntimeConfig
from dsa_runtime.indexer.division.modes import ShardedByRows
from dsa_runtime.indexer.planner import Planner
from dsa_runtime.indexer.request import Output, Request
from dsa_runtime.indexer.scorers.registry import create_scorer
from dsa_runtime.indexer.step import IndexerStep, Selected
from dsa_runtime.sync.errors import describe_error
from dsa_runtime.sync.gathered_rows import Sharded
from dsa_runtime.sync.modes import Replicated, SyncMode
from dsa_runtime.sync.scores_step import ScoresStep
from dsa_runtime.sync.step import Step, StepContext
from dsa_runtime.topk.registry import Backends
from dsa_runtime.topk.request import Rules, numbers_of

_T = TypeVar("_T")
_SCRATCH_BYTES = 1 << 28
_DISTINCT_ROWS = 32  # of queries and of scores, which are drawn on the CPU and then repeated
_SMALL_MESSAGE_BYTES = 4096


class TrialError(Exception):
    """Raised on every rank, if a divided call failed or gave other bytes on any of them."""


class _Sizes(NamedTuple):
    """The calls that are timed. Each is just large enough for one cost to dominate it."""

    few_rows: Load
    """Its candidates are gathered."""
    small: Load
    """Its candidates are summed."""
    decode: Load
    prefill: Load
    scores: Load
    """Its result is large enough to be sent compressed."""
    message_bytes: int
    distinct_pages: int


_SIZES = {
    "cuda": _Sizes(
        Load(2, 2048, 16384, 2),
        Load(32, 2048, 4096, 32),
        Load(16, 2048, 65536, 16),  # more keys than the L2 cache holds
        Load(1024, 2048, 16384, 1),
        Load(2048, 2048, 16384, heads=0),
        8 << 20,
        256,
    ),
    "cpu": _Sizes(
        Load(2, 64, 1024, 2),
        Load(32, 64, 128, 32),
        Load(2, 64, 8192, 2),
        Load(32, 64, 1024, 1),
        Load(256, 2048, 4096, heads=0),
        1 << 20,
        16,
    ),
}


class Calibration:
    """Every method is a collective. It leaves the caller's random generators and audit alone."""

    def __init__(self, group: Broadcaster, kernels: KernelConfig) -> None:
        self._group, self._sizes = group, _SIZES[group.device.type]
        self._on_gpu = group.device.type == "cuda"
        kinds = Replicated, Sharded, ShardedByRows
        self._whole, self._sharded, self._by_rows = (
            kind(group.size, group.rank_in_group) for kind in kinds
        )
        self._together(partial(self._prepare, RuntimeConfig(sync="sharded", kernels=kernels)))

    def run(self) -> Costs:
        """`measure`, after each kind of divided call has given the undivided call's bytes."""
        sizes = self._sizes
        for load in (sizes.few_rows, sizes.small, sizes.scores):
            self._try(load, self._sharded)
        self._try(sizes.small, self._by_rows)
        return self.measure()

    def measure(self) -> Costs:
        """Return the median of the ranks' costs, which is the same on every rank."""
        own = [max(cost, 0.0) for cost in self._own_costs()]
        return Costs(*map(statistics.median, zip(*self._group.exchange(own), strict=True)))

    def _own_costs(self) -> Costs:
        _, small, decode, prefill, scores, message_bytes, _ = self._sizes
        call, selecting = self._time_call(small, self._whole), self._time_call(scores, self._whole)
        select_score = selecting / (scores.rows * scores.length)

        def scoring_a_pair(load: Load) -> float:
            return (self._time_call(load, self._whole) - call) / (load.rows * load.length)

        read_byte = (scoring_a_pair(decode) - select_score) / decode.key_bytes
        score_pair = scoring_a_pair(prefill) - select_score
        costs = Costs(call, read_byte, score_pair, select_score, *[0.0] * 5)

        def added(load: Load, mode: SyncMode, whole: float) -> float:
            saved = min(costs.work(load), whole) * (1 - 1 / mode.ranks)
            return self._time_call(load, mode) - (whole - saved)

        divide_rows = added(small, self._by_rows, call)
        coding = added(scores, self._sharded, selecting) - divide_rows
        short, long = self._time_link(_SMALL_MESSAGE_BYTES), self._time_link(message_bytes)
        latency = min(short, long / 2)  # noise in the first must not make the bytes seem free
        return costs._replace(
            call=call - costs.work(small),
            divide_keys=added(small, self._sharded, call),
            divide_rows=divide_rows,
            code_index=coding / (scores.rows * scores.k),
            latency=latency,
            send_byte=(long - latency) / message_bytes,
            host=self._time_launch(self._whole),
            divided_host=self._time_launch(self._sharded),
        )

    def _try(self, load: Load, mode: SyncMode) -> None:
        whole, divided = (self._without_collective(load, each) for each in (self._whole, mode))

        def compare() -> None:
            if not torch.equal(whole(), divided()):
                raise TrialError(f"{load.rows} divided rows differ from the undivided ones")

        self._together(compare)

    def _without_collective(self, load: Load, mode: SyncMode) -> Callable[[], Tensor]:
        """Make a call's collective once, and return a function that repeats the rest of it."""
        step = self._together(partial(self._step, load, mode))
        first = self._together(step.compute)
        received = first.mode.exchange(self._group, first.part)
        self._group.synchronize()

        def repeat() -> Tensor:
            pending = step.compute()
            result = pending.finish(pending.assemble(received))
            return result.result if isinstance(result, Selected) else result

        return repeat

    def _time_call(self, load: Load, mode: SyncMode) -> float:
        call = self._without_collective(load, mode)
        if not self._on_gpu:
            return self._together(partial(host_microseconds, call))
        self._together(call)  # loads the kernels that follow the collective
        return self._together(partial(GraphTimer, call)).microseconds(self._group)

    def _time_link(self, received_bytes: int) -> float:
        group = self._group
        words = received_bytes // (group.size - 1) // 16 * 4
        part = torch.zeros(words, dtype=torch.int32, device=group.device)
        gather = partial(group.all_gather, part)
        if group.can_capture():
            return self._together(partial(GraphTimer, gather)).microseconds(group)

        def gather_and_wait() -> None:
            gather()
            group.synchronize()

        return host_microseconds(gather_and_wait)

    def _time_launch(self, mode: SyncMode) -> float:
        if not self._on_gpu:
            return 0.0
        step = self._step(self._sizes.small, mode)

        def launch() -> None:
            pending = step.compute()
            pending.finish(pending.assemble(pending.mode.exchange(self._group, pending.part)))

        return host_microseconds(launch)

    def _together(self, action: Callable[[], _T]) -> _T:
        """Run this rank's own `action`. If that fails on any rank, none goes on to a collective."""
        try:
            result, failure = action(), None
        except CommError:
            raise
        except Exception as error:
            failure = describe_error(error)
        for rank, text in zip(self._group.ranks, self._group.exchange(failure), strict=True):
            if text is not None:
                raise TrialError(f"rank {rank}: {text}")
        return result

    def _prepare(self, config: RuntimeConfig) -> None:
        """Draw the inputs on the CPU, so that they are the same on every rank."""
        device, sizes, generator = self._group.device, self._sizes, torch.Generator().manual_seed(0)
        normal = partial(torch.randn, generator=generator, dtype=torch.float32, device="cpu")
        self._context = StepContext(config, self._group, Backends(config))
        scorer = create_scorer("native", device, config.kernels)
        self._planner = Planner(self._context, config, scorer, _SCRATCH_BYTES)
        distinct, tokens = PagedKeyCache(sizes.distinct_pages), sizes.distinct_pages * PAGE_TOKENS
        distinct.store(normal(tokens, FP8_KEYS.head_size), torch.arange(tokens, device="cpu"))
        copies = sizes.decode.sequences * int(sizes.decode.length) // tokens
        self._cache = PagedKeyCache.wrap(distinct.data.to(device).repeat(copies, 1))
        queries = normal(_DISTINCT_ROWS, TIMED_HEADS, FP8_KEYS.head_size).to(FP8_KEYS.query_dtype)
        self._queries = queries.view(torch.uint8).to(device)
        self._weights = normal(_DISTINCT_ROWS, TIMED_HEADS).to(device)
        self._scores = normal(_DISTINCT_ROWS, int(sizes.scores.length)).to(device)

    def _step(self, load: Load, mode: SyncMode) -> Step[Any]:
        rows, k, length, sequences, heads, _ = load
        count = partial(torch.arange, dtype=torch.int32, device=self._group.device)
        repeated = count(rows) % _DISTINCT_ROWS
        lengths = torch.full_like(repeated, int(length))
        if not heads:
            tensors = self._scores[repeated], lengths, None, None, None, None, None
            return ScoresStep(self._context, mode, tensors, numbers_of(k, None, 0, 0, 1, True))
        table = count(sequences * int(length) // PAGE_TOKENS).view(sequences, -1)
        owners = None if sequences == rows else torch.zeros_like(lengths)
        queries = self._queries[repeated].view(FP8_KEYS.query_dtype)
        batch = queries, self._weights[repeated], self._cache, Windows(table, lengths, owners)
        request = Request(*batch, Rules(k, None, 0, 0), Grouping(), Output())
        return IndexerStep(self._planner, mode, request)
