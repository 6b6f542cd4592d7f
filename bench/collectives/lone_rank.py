"""Runs a group's ranks one after another in one process, with the collective taken out."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from dsa_comm import Broadcaster
from dsa_comm.bootstrap.members import Members
from dsa_runtime import RuntimeConfig, TopKRuntime


class _Sent(Exception):
    """Ends a call at its collective."""


class LoneRank(Broadcaster):
    """Stands in for one rank of a group of `size`. A collective only returns `received`."""

    def __init__(self, size: int, rank: int, device: torch.device | str) -> None:
        super().__init__(Members((0,), 0), device)
        self.size, self.rank_in_group, self.ranks = size, rank, tuple(range(size))
        self.received: Tensor | None = None
        self.sent: Tensor | None = None
        self.collective = ""

    def exchange(self, message: Any) -> list[Any]:
        return [message] * self.size

    def check_alive(self) -> None:
        """No other rank can be lost."""

    def raise_reports(self) -> None:
        """No other rank can report an error."""

    def check_last_calls(self) -> None:
        """No other rank can have failed."""

    def report(self, text: str | None, joining: bool) -> None:
        """There is no other rank to tell."""

    def broadcast(self, tensor: Tensor) -> Tensor:
        return tensor.copy_(self._exchange("broadcast", tensor))

    def all_gather(self, part: Tensor) -> Tensor:
        return self._exchange("all-gather", part)

    def all_reduce(self, tensor: Tensor) -> Tensor:
        return self._exchange("all-reduce", tensor)

    def _exchange(self, collective: str, part: Tensor) -> Tensor:
        if self.received is None:
            self.collective, self.sent = collective, part
            raise _Sent
        return self.received


def lone_ranks(size: int, config: RuntimeConfig, sync: str = "sharded") -> list[Any]:
    """Return a runtime for each rank of a group."""
    config = replace(config, sync=sync)
    return [TopKRuntime(config, LoneRank(size, rank, config.device)) for rank in range(size)]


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
    elif groups[0].collective == "broadcast":
        received = received[0]
    for group in groups:
        group.received = received
    return received
