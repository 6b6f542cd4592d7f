"""Our indexer inside an engine's process: on the engine's group, or on this rank alone."""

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
from dsa_runtime.adapters.engines.attaching import check_unchanged, doing_without
from dsa_runtime.cache.fp8 import FP8_KEYS
from dsa_runtime.config.plugin import PluginConfig
from dsa_runtime.config.settings import RuntimeConfig
from dsa_runtime.indexer.indexer import Indexer
from dsa_runtime.runtime import TopKRuntime

SCRATCH_BYTES = 512_000_000
"""The indexer's memory budget."""

UNKNOWN_CODE = "its indexer is not the code that we know"

Observer = Callable[[int, Tensor, Any], None]
"""Takes a layer's number, its int32 `[rows, k]` token positions, and the engine's description of
the step. It is called inside captures too. The positions are overwritten after it returns."""

_log = logging.getLogger(__name__)


class EngineGroups(dict[Any, Broadcaster]):
    """Our collectives on each of an engine's groups, by its process group."""

    def open(self, group: Any, device: torch.device) -> Broadcaster:
        """The first call for a group is a collective, and must come before any capture."""
        if (known := self.get(group.device_group)) is None:
            # A rank may compile DeepGEMM for many minutes, so allow what the engine's group allows.
            timeout = timeout_of(group.device_group, device)
            known = self[group.device_group] = Broadcaster(group, device, timeout=timeout)
            atexit.register(known.close)
            _log.info("dsa-runtime communicates over %s", known.describe())
        return known


class GroupIndexer:
    """Makes each `Indexer` that an engine's layers need, once."""

    def __init__(self, config: PluginConfig, sync: str, groups: EngineGroups) -> None:
        self.config, self.sync, self._groups = config, sync, groups
        self.fell_back = False
        self._indexers: dict[tuple[Any, ...], Indexer] = {}
        self._owners: dict[tuple[Any, ...], Tensor] = {}

    @contextmanager
    def falling_back(self, distribution: str) -> Iterator[None]:
        """Around the checks of an engine's indexer. If one fails, the engine keeps scoring."""
        self.fell_back = True
        with doing_without(self.config, distribution, "we replace only the top-k"):
            yield
            self.fell_back = False

    def try_wrapping(
        self, distribution: str, digests: Mapping[str, str], wrap: Callable[[], None]
    ) -> str | None:
        """As `falling_back`, for one model's indexer. Returns the obstacle if a check fails."""
        with doing_without(self.config, distribution, "we replace only the top-k"):
            if self.config.scorer is None:
                check_unchanged(digests)
            wrap()
            return None
        return UNKNOWN_CODE

    def obstacle(self, device: torch.device, heads: int, head_size: int) -> str | None:
        """Why the engine scores a layer of this shape with FP8 keys. None: we do."""
        if self.config.scorer == "engine":
            return "DSA_RUNTIME_SCORER is 'engine'"
        if self.fell_back:
            return UNKNOWN_CODE
        if heads not in FP8_KEYS.head_counts or head_size != FP8_KEYS.head_size:
            return f"our scorer does not take {heads} heads of size {head_size}"
        if self.config.scorer is None and not _is_hopper(device):
            return "our scorer is the faster only on Hopper"
        return None

    def on(self, group: Any, device: torch.device, tie_break: str | None = None) -> Indexer:
        """The indexer for an engine's `group`, in the sync mode. None: for this rank alone."""
        alone = group is None or group.world_size == 1 or self.sync == "replicated"
        key = None if alone else group.device_group, device, tie_break
        if (indexer := self._indexers.get(key)) is None:
            config = RuntimeConfig(sync=self.sync, kernels=self.config.kernels)
            ranks = (
                Broadcaster(Members((0,), 0), device) if alone else self._groups.open(group, device)
            )
            runtime = TopKRuntime(config, ranks)
            indexer = Indexer(runtime, memory_budget=SCRATCH_BYTES, tie_break=tie_break)
            self._indexers[key] = indexer
        return indexer

    def owners(self, rows: int, rows_each: int, device: torch.device) -> Tensor | None:
        """The `table_rows` of sequences that all have `rows_each` rows."""
        if rows_each == 1:
            return None
        if (owners := self._owners.get(key := (rows, rows_each, device))) is None:
            owners = torch.arange(rows, dtype=torch.int32, device=device) // rows_each
            # What a capture makes holds nothing until that graph is replayed.
            if not (owners.is_cuda and torch.cuda.is_current_stream_capturing()):
                self._owners[key] = owners
        return owners

    def reserve(self, rows: int, k: int, heads: int, device: torch.device) -> Tensor:
        """As much memory as a step of `rows` rows can take, for an engine to take into account."""
        # A rank of two or more copies its share of the queries, and holds its part and all parts.
        row_bytes = heads * FP8_KEYS.token_bytes // 2 + 2 * k * torch.int32.itemsize
        travelling = rows * row_bytes if self.sync == "sharded" else 0
        return torch.empty(SCRATCH_BYTES + travelling, dtype=torch.uint8, device=device)


@functools.cache
def _is_hopper(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) == (9, 0)
