"""The `Indexer` objects and the top-k that a plug-in uses inside one of an engine's processes."""

import atexit
import functools
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from dsa_comm import Broadcaster, CommError
from dsa_comm.bootstrap.members import Members
from dsa_comm.torch_private import timeout_of
from dsa_runtime.adapters.engines.coverage import HOPPER
from dsa_runtime.adapters.engines.metrics import metric
from dsa_runtime.adapters.engines.monitor import StepMonitor
from dsa_runtime.adapters.engines.schedule import Schedule
from dsa_runtime.adapters.engines.verifier import ComparedRows, Verifier
from dsa_runtime.cache.fp8 import FP8_KEYS
from dsa_runtime.cache.paged import PagedKeyCache
from dsa_runtime.cache.windows import Windows
from dsa_runtime.config.limits import MAX_COLUMNS
from dsa_runtime.config.plugin import PluginConfig
from dsa_runtime.config.settings import KernelConfig, RuntimeConfig
from dsa_runtime.errors import DSAError, UnavailableError
from dsa_runtime.indexing import Indexer
from dsa_runtime.jit.gpu import describe_gpu
from dsa_runtime.jit.libraries import import_nvrtc
from dsa_runtime.runtime import TopKRuntime
from dsa_runtime.topk.registry import backends_of
from dsa_runtime.topk.select import select_topk
from dsa_runtime.tracing import is_traced

SCRATCH_BYTES = 512_000_000
"""The indexer's memory budget."""
# Draft tokens and padding take a row a little past the model's context.
_DRAFT_ROOM = 1024

Observer = Callable[[int, Tensor, Any], None]
"""Takes a layer's number, its int32 `[rows, k]` selection, and the engine's metadata for the step.

The selection holds positions within each request: of tokens, or of pooled keys before expansion.
An observer is also called during graph capture, and must copy what it wants to keep.
"""

_log = logging.getLogger(__name__)


class EngineIndexers:
    """Makes one `Indexer` for each process group, device and tie-break, which all layers share."""

    observer: Observer | None = None
    """Sees each layer's selection. Under SGLang's broadcast, only rank 0's observer is called."""

    schedule: Schedule | None = None
    """Set once a group runs under "auto". The engine's hooks then run each step through it."""

    def __init__(self, config: PluginConfig) -> None:
        self.config, self.sync = config, config.sync or "auto"
        self.verifier = Verifier(config.verify)
        self.monitor = StepMonitor(config.strict, self.verifier)
        self._topk = backends_of(RuntimeConfig(kernels=config.kernels)).named("native")
        self._broadcasters: dict[Any, Broadcaster] = {}
        self._runtimes: dict[tuple[Any, ...], TopKRuntime] = {}
        self._max_length: int | None = None
        self._indexers: dict[tuple[Any, ...], Indexer] = {}
        self._owners: dict[tuple[Any, ...], Tensor] = {}

    @contextmanager
    def on_this_rank_alone(self) -> Iterator[None]:
        """Within the block, no selection is a collective or is shown to the observer."""
        earlier = self.sync, self.observer
        self.sync, self.observer = "replicated", None
        try:
            yield
        finally:
            self.sync, self.observer = earlier

    def why_engine_scores(self, device: torch.device, heads: int, head_size: int) -> str | None:
        """Why the engine scores a layer of this shape that has FP8 keys. None if we score."""
        if self.config.scorer == "engine":
            return "DSA_RUNTIME_SCORER is 'engine'"
        if heads not in FP8_KEYS.head_counts or head_size != FP8_KEYS.head_size:
            return f"our scorer does not take {heads} heads of size {head_size}"
        if self.config.scorer is None and not _is_hopper(device):
            return "our scorer is the faster only on Hopper"
        return None

    def topk(
        self,
        scores: Tensor,
        lengths: Tensor | None,
        k: int,
        row_starts: Tensor | None = None,
        tie_break: str | None = None,
        **options: Any,
    ) -> Tensor:
        """`select_topk` with the plug-in's settings, for scores that the engine computed."""
        self.monitor.topk_ran()
        if self.verifier.noted is not None:

            def window(row: int) -> Tensor:
                own = scores[row, 0 if row_starts is None else int(row_starts[row]) :]
                return own if lengths is None else own[: max(int(lengths[row]), 0)]

            self.verifier.noted.append(ComparedRows(range(len(scores)), k, window))
        backend = "native" if is_traced() else self._topk  # only a name can enter a compiled graph
        return select_topk(scores, lengths, k, row_starts, tie_break, backend, **options)

    def select(
        self,
        indexer: Indexer,
        queries: Tensor,
        weights: Tensor,
        cache: PagedKeyCache,
        windows: Windows,
        *,
        first_row: int = 0,
        **options: Any,
    ) -> Tensor:
        """`indexer.select`, for the rows of a layer's result from `first_row` on."""
        if self.verifier.noted is not None:

            def window(row: int) -> Tensor:
                own = slice(row, row + 1)
                scores = indexer.scores(queries[own], weights[own], cache, windows.take(own))
                return scores[0, : max(int(windows.lengths[row]), 0)]

            rows = range(first_row, first_row + len(queries))
            kept = options.get("keep_first", 0), options.get("keep_last", 0)
            self.verifier.noted.append(ComparedRows(rows, options["k"], window, *kept))
        runtime = indexer.runtime
        if (bound := runtime.config.max_length) is not None and windows.width > bound:
            windows = windows._replace(max_length=bound)  # the table is wider than any request
        if (auto := runtime.auto) is None or self.schedule is None:
            return indexer.select(queries, weights, cache, windows, **options)
        auto.scheduled = self.schedule.lengths(first_row, len(queries), self.monitor.tokens_per_key)
        result = indexer.select(queries, weights, cache, windows, **options)
        if auto.scheduled is not None:
            outcome = "divided" if auto.scheduled_mode.communicates else "replicated"
            metric("auto_calls", outcome=outcome, **self.verifier.labels).add()
        return result

    def broadcaster(self, group: Any, device: torch.device) -> Broadcaster:
        """Our collectives on one of the engine's process groups.

        The first call for a group is itself a collective, and must come before any graph capture.
        """
        if (known := self._broadcasters.get(group.device_group)) is None:
            # A rank may compile DeepGEMM for many minutes, so we wait as long as the engine would.
            timeout = timeout_of(group.device_group, device)
            known = Broadcaster(group, device, timeout=timeout)
            self._broadcasters[group.device_group] = known
            atexit.register(known.close)
            _log.info("dsa-runtime communicates over %s", known.describe())
        return known

    def open(self, group: Any, device: torch.device, context_tokens: int) -> None:
        """Start the runtime of the engine's TP `group`. It is a collective, outside any capture.

        Args:
            context_tokens: the model's longest request. It decides the bits of a sent index.
        """
        if self.sync == "replicated" or group.world_size == 1:
            return
        if (group.device_group, device) in self._runtimes:
            return  # a draft model shares it
        self._max_length = min(1 << (context_tokens + _DRAFT_ROOM).bit_length(), MAX_COLUMNS)
        try:
            auto = self._runtime(group, device).auto
        except (CommError, DSAError) as error:
            if self.config.sync is not None or self.sync != "auto":
                raise
            self.sync = "replicated"
            _log.warning("dsa-runtime replicates, because its group did not start: %s", error)
            return
        if auto is not None:
            self.schedule = Schedule()
            if group.rank_in_group == 0 and auto.model is not None:
                _log.warning("dsa-runtime measured its group: %s", auto.describe())

    def for_group(self, group: Any, device: torch.device, tie_break: str | None = None) -> Indexer:
        """The indexer that works across the engine's TP `group`, or on this rank alone if None.

        Under "auto", a group that start-up has not opened and measured replicates.
        """
        alone = group is None or group.world_size == 1 or self.sync == "replicated"
        if alone or (self.sync == "auto" and (group.device_group, device) not in self._runtimes):
            group = None
        key = group and group.device_group, device, tie_break
        if (indexer := self._indexers.get(key)) is None:
            runtime = self._runtime(group, device)
            indexer = Indexer(runtime, memory_budget=SCRATCH_BYTES, tie_break=tie_break)
            self._indexers[key] = indexer
        return indexer

    def _runtime(self, group: Any, device: torch.device) -> TopKRuntime:
        key, kernels = (group and group.device_group, device), self.config.kernels
        if key not in self._runtimes:
            if group is None:
                config = RuntimeConfig(kernels=kernels)
                ranks = Broadcaster(Members((0,), 0), device)
            else:
                config = RuntimeConfig(sync=self.sync, kernels=kernels, max_length=self._max_length)
                ranks = self.broadcaster(group, device)
            self._runtimes[key] = TopKRuntime(config, ranks)
        return self._runtimes[key]

    def owners(self, rows: int, rows_each: int, device: torch.device) -> Tensor | None:
        """`Windows.table_rows` for a batch in which every request has `rows_each` rows."""
        if rows_each == 1:
            return None
        if (owners := self._owners.get(key := (rows, rows_each, device))) is None:
            owners = torch.arange(rows, dtype=torch.int32, device=device) // rows_each
            # A tensor made during capture has no values until that graph is replayed.
            if not (owners.is_cuda and torch.cuda.is_current_stream_capturing()):
                self._owners[key] = owners
        return owners

    def reserve(self, rows: int, k: int, heads: int, device: torch.device) -> Tensor:
        """Allocate the most that a step of `rows` rows needs, so that the engine budgets for it."""
        # To divide a call, a rank copies up to half of the queries and holds two results.
        row_bytes = heads * FP8_KEYS.token_bytes // 2 + 2 * k * torch.int32.itemsize
        exchanged = rows * row_bytes if self.sync == "sharded" or self.schedule else 0
        return torch.empty(SCRATCH_BYTES + exchanged, dtype=torch.uint8, device=device)


class ScoringHooks:
    """The base of the hooks that score in the place of one of an engine's indexers."""

    why_untrusted: str | None = "it has had no start-up trial"
    """Why the hooks are not trusted to score on this release, or None if they are."""

    def __init__(self, indexers: EngineIndexers) -> None:
        self._indexers = indexers
        self._monitor, self._verifier = indexers.monitor, indexers.verifier

    def _run_scorer(
        self, layer: int, ours: Callable[[], Tensor], theirs: Callable[[], Tensor]
    ) -> Tensor:
        """Return `ours()` for a layer that we score, after any comparison that is due."""
        self._monitor.scored(layer)
        if self._verifier.is_due():
            return self._verifier.against_engine(f"layer {layer}", ours, theirs)
        return ours()


def why_gpu_is_unusable(device: torch.device, kernels: KernelConfig) -> str | None:
    """Why none of our kernels can run on the engine's device, or None."""
    if device.type == "cpu":
        return None
    if device.type != "cuda" or torch.version.hip is not None:
        return "our kernels run only on NVIDIA GPUs"
    try:
        describe_gpu(device.index, kernels)
        import_nvrtc()
    except UnavailableError as error:
        return str(error)
    return None


@functools.cache
def _is_hopper(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) == HOPPER
