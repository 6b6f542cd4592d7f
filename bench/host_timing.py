"""Measures the CPU's time for an eager call."""

import statistics
import time
from collections.abc import Callable

import torch


def eager_microseconds(call: Callable[[], object]) -> float:
    """Return the median over bursts that are too short to fill CUDA's launch queue."""
    burst, times = 200, []
    for _ in range(15):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(burst):
            call()
        times.append(time.perf_counter() - start)
    return round(statistics.median(times) / burst * 1e6, 1)
