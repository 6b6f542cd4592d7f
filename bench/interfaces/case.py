"""What the sections of the benchmark have in common: sizes, cases, and how a call is timed."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import NamedTuple

import torch
from torch import Tensor

from bench.batches import Sequences
from dsa_runtime import TopKRuntime

TOP_K, HEADS = 2048, 64
SMALL, LARGE = Sequences(3, 5000), Sequences(2, 45_000, 1500)
"""A decode step and a chunk of prefill. No kernel was tuned to these sizes."""
_BURST_SECONDS, _BURSTS = 0.003, 7

Call = Callable[[], object]


class Case(NamedTuple):
    name: str
    call: Call
    beside: str
    """The name of `reference`, which is the call's floor or its peer."""
    reference: Call


class Setting(NamedTuple):
    runtime: TopKRuntime
    batch: Sequences
    stack: ExitStack
    """Keeps servers and folders until the cases have been timed."""

    @property
    def counts(self) -> dict[int, int]:
        return dict.fromkeys(range(self.batch.count), self.batch.rows_each)

    def normal(self, *shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
        return torch.randn(shape, dtype=dtype, device=self.runtime.device)


def burst_seconds(call: Call, count: int = 1) -> float:
    """The time of one of `count` calls in a row, until the GPU has finished them all."""
    start = time.perf_counter()
    for _ in range(count):
        call()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return (time.perf_counter() - start) / count


def microseconds(case: Case) -> list[float]:
    """The times of the call and of its reference, in the fastest of bursts that alternate."""
    calls = case.call, case.reference
    once = [burst_seconds(call) for call in calls]
    if min(once) > 1:  # a command, for which one run must do
        return [each * 1e6 for each in once]
    counts = [1 + int(_BURST_SECONDS / each) for each in once]
    bursts = _BURSTS if max(once) < 10 * _BURST_SECONDS else 3
    rounds = [list(map(burst_seconds, calls, counts)) for _ in range(bursts)]
    return [min(times) * 1e6 for times in zip(*rounds, strict=True)]
