"""The `Indexer` objects and the top-k that a plug-in uses inside one of an engine's processes."""

import atexit
import functools
import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from dsa_comm import Broadcaster
from dsa_comm.bootstrap.members import Members
from dsa_comm.torch_private import timeout_of
from dsa_runtime.adapters.engines.attaching import check_unchanged, optional_part
from dsa_runtime.cache.fp8 import FP8_KEYS
from dsa_runtime.config.plugin import PluginConfig
from dsa_runtime.config.settings import RuntimeConfig
from dsa_runtime.indexer.indexer import Indexer
from dsa_runtime.runtime import TopKRuntime
from dsa_runtime.topk.registry import backends_of
from dsa_runtime.topk.select import select_topk
from dsa_runtime.tracing import is_traced

SCRATCH_BYTES = 512_000_000
"""The indexer's memory budget."""

UNKNOWN_CODE = "its indexer is not the code that we know"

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

    def __init__(self, config: PluginConfig, sync: str) -> None:
        self.config, self.sync = config, sync
        self.fell_back = False
        self._topk = backends_of(RuntimeConfig(kernels=config.kernels)).named("native")
        self._broadcasters: dict[Any, Broadcaster] = {}
        self._indexers: dict[tuple[Any, ...], Indexer] = {}
        self._owners: dict[tuple[Any, ...], Tensor] = {}

    @contextmanager
    def falling_back(self, distribution: str) -> Iterator[None]:
        """Around the checks of an engine's indexer. If one fails, the engine keeps scoring."""
        self.fell_back = True
        with optional_part(self.config, distribution, "we replace only the top-k"):
            yield
            self.fell_back = False

    def try_wrapping(
        self, distribution: str, digests: Mapping[str, str], wrap: Callable[[], None]
    ) -> str | None:
        """As `falling_back`, for one model's indexer. Returns why the engine scores, or None."""
        with optional_part(self.config, distribution, "we replace only the top-k"):
            if self.config.scorer is None:
                check_unchanged(digests)
            wrap()
            return None
        return UNKNOWN_CODE

    def why_engine_scores(self, device: torch.device, heads: int, head_size: int) -> str | None:
        """Why the engine scores a layer of this shape that has FP8 keys. None if we score."""
        if self.config.scorer == "engine":
            return "DSA_RUNTIME_SCORER is 'engine'"
        if self.fell_back:
            return UNKNOWN_CODE
        if heads not in FP8_KEYS.head_counts or head_size != FP8_KEYS.head_size:
            return f"our scorer does not take {heads} heads of size {head_size}"
        if self.config.scorer is None and not _is_hopper(device):
            return "our scorer is the faster only on Hopper"
        return None

    def topk(self, *args: Any, **options: Any) -> Tensor:
        """`select_topk` with the plug-in's settings, for scores that the engine computed."""
        # Only a backend's name can enter a compiled graph.
        options["backend"] = "native" if is_traced() else self._topk
        return select_topk(*args, **options)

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

    def for_group(self, group: Any, device: torch.device, tie_break: str | None = None) -> Indexer:
        """The indexer that works across the engine's TP `group`, or on this rank alone if None."""
        alone = group is None or group.world_size == 1 or self.sync == "replicated"
        key = None if alone else group.device_group, device, tie_break
        if (indexer := self._indexers.get(key)) is None:
            config = RuntimeConfig(sync=self.sync, kernels=self.config.kernels)
            ranks = (
                Broadcaster(Members((0,), 0), device) if alone else self.broadcaster(group, device)
            )
            runtime = TopKRuntime(config, ranks)
            indexer = Indexer(runtime, memory_budget=SCRATCH_BYTES, tie_break=tie_break)
            self._indexers[key] = indexer
        return indexer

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
        # Under "sharded" a rank copies at most half of the queries, and holds two sets of results.
        row_bytes = heads * FP8_KEYS.token_bytes // 2 + 2 * k * torch.int32.itemsize
        exchanged = rows * row_bytes if self.sync == "sharded" else 0
        return torch.empty(SCRATCH_BYTES + exchanged, dtype=torch.uint8, device=device)


@functools.cache
def _is_hopper(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) == (9, 0)
