"""Runs a step of a check on all ranks of a process group, so that one rank's failure fails all."""

import hashlib
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from dsa_comm.topology import name_ranks, ranks_by_value
from dsa_runtime import TopKRuntime

_UNWRITTEN = -7


class CheckFailed(RuntimeError):
    """A case failed. Every rank of the process group raises this at the same step."""


def on_every_rank(runtime: TopKRuntime, label: str, action: Callable[[], Any]) -> list[Any]:
    """Return each rank's result of `action`. If any rank raises, all raise `CheckFailed`."""
    group, value, failure = runtime.group, None, None
    try:
        value = action()
        runtime.synchronize()
    except Exception as error:  # whatever a backend or transport raises goes into the report
        kind = "" if isinstance(error, CheckFailed) else f"{type(error).__name__}: "
        failure = f"{kind}{error}"
    values, failures = zip(*group.exchange([value, failure]), strict=True)
    holders = ranks_by_value(group.ranks, failures).items()
    if listed := [f"on {name_ranks(ranks)}, {text}" for text, ranks in holders if text]:
        raise CheckFailed(f"{label}: {'; '.join(listed)}")
    return list(values)


@dataclass
class CheckedCall:
    """A selection that reads fixed buffers and writes to `out`, so that a graph can replay it."""

    runtime: TopKRuntime
    run: Callable[[], None]
    out: Tensor
    to_positions: Callable[[Tensor], Tensor] | None = None
    """Undoes the mapping to cache slots, if the selection maps."""

    def capture(self) -> None:
        """Warm the selection up and capture it. From now on, `run` replays the graph."""
        graph = torch.cuda.CUDAGraph()

        def record() -> None:
            with torch.cuda.graph(graph, capture_error_mode="thread_local"):
                self.run()

        on_every_rank(self.runtime, "before the capture", self.run)
        on_every_rank(self.runtime, "capture", record)
        self.run = graph.replay

    def verify(self, label: str, find_error: Callable[[Tensor], str | None]) -> None:
        """Run once. Fail unless all ranks hold the same positions, free of any error."""

        def digest() -> str:
            self.out.fill_(_UNWRITTEN)
            self.run()
            self.runtime.synchronize()
            positions = self.to_positions(self.out.cpu()) if self.to_positions else self.out.cpu()
            if error := find_error(positions):
                raise CheckFailed(error)
            return hashlib.sha256(positions.contiguous().numpy().tobytes()).hexdigest()

        digests, ranks = on_every_rank(self.runtime, label, digest), self.runtime.group.ranks
        if odd := [rank for rank, each in zip(ranks, digests, strict=True) if each != digests[0]]:
            raise CheckFailed(f"{label}: rank {ranks[0]} and {name_ranks(odd)} disagree")

    def host_seconds(self) -> float:
        """Run once, and return how long the host waited for the result."""
        started = time.perf_counter()
        self.run()
        self.runtime.synchronize()
        return time.perf_counter() - started

    def microseconds(self, repeats: int, seconds: Callable[[], float]) -> float:
        """The slowest rank's median of `repeats` measurements."""

        def median() -> float:
            return statistics.median(seconds() for _ in range(repeats))

        return 1e6 * float(max(on_every_rank(self.runtime, "timing", median)))
