"""Runs a group's ranks one after another in one process, with the collective taken out."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from dsa_runtime import RuntimeConfig, TopKRuntime


class _Sent(Exception):
    """Ends a call at its collective."""


@dataclass
class LoneRank:
    """Stands in for one rank's `Broadcaster`. A collective only returns `received`."""

    size: int
    rank_in_group: int
    device: torch.device
    received: Tensor | None = None
    sent: Tensor | None = None
    collective: str = ""

    def check_alive(self) -> None:
        pass

    def all_gather(self, part: Tensor) -> Tensor:
        return self._exchange("all-gather", part)

    def all_reduce(self, part: Tensor) -> Tensor:
        return self._exchange("all-reduce", part)

    def _exchange(self, collective: str, part: Tensor) -> Tensor:
        if self.received is None:
            self.collective, self.sent = collective, part
            raise _Sent
        return self.received


def lone_ranks(size: int, config: RuntimeConfig) -> list[Any]:
    """A `sharded` runtime for each rank, for an `Indexer` or `select_context_parallel`."""
    # As in a real group, positions travel and are mapped afterwards.
    config = replace(config, sync="sharded", fuse_topk=False)
    runtimes: list[Any] = [TopKRuntime(config) for _ in range(size)]
    for rank, runtime in enumerate(runtimes):
        runtime.group = LoneRank(size, rank, runtime.device)
    return runtimes


def deliver(runtimes: Sequence[Any], calls: Sequence[Callable[[], object]]) -> Tensor:
    """Run each rank's call up to its collective, and make that. A repeat of the call completes."""
    groups = [runtime.group for runtime in runtimes]
    for group, call in zip(groups, calls, strict=True):
        group.received = None
        try:
            call()
        except _Sent:
            continue
        raise AssertionError("the call made no collective")
    received = torch.stack([group.sent for group in groups])
    if groups[0].collective == "all-reduce":
        received = received.sum(0, dtype=torch.int32)
    for group in groups:
        group.received = received
    return received
