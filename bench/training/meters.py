"""The time and the memory of a call, and the random inputs of an indexer."""

import ctypes
import statistics
import threading
import time
from collections.abc import Callable

import psutil
import torch
from torch import Tensor


def random_inputs(tokens: int, heads: int, device: torch.device) -> list[Tensor]:
    shapes = (tokens, heads, 128), (tokens, 128), (tokens, heads)
    queries, keys, weights = (torch.randn(s, dtype=torch.bfloat16, device=device) for s in shapes)
    return [queries, keys, weights.div_(heads * 128**0.5)]


def milliseconds(call: Callable[[], object], device: torch.device, runs: int) -> float:
    """By the clock, the host's work included. A GPU first has a run to warm up."""
    on_gpu, times = device.type == "cuda", []
    for _ in range(runs + on_gpu):
        start = time.perf_counter()
        call()
        if on_gpu:
            torch.cuda.synchronize(device)
        times.append(time.perf_counter() - start)
    return statistics.median(times[-runs:]) * 1000


def peak_bytes(call: Callable[[], object], device: torch.device) -> int:
    """The most that `call` adds: in torch's allocator on a GPU, resident on the CPU."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        call()
        return torch.cuda.max_memory_allocated(device) - before
    ctypes.CDLL(None).malloc_trim(0)  # or freed memory would be used again, unseen
    process, done = psutil.Process(), threading.Event()
    samples = [process.memory_info().rss]

    def watch() -> None:
        while not done.wait(0.005):
            samples.append(process.memory_info().rss)

    threading.Thread(target=watch, daemon=True).start()
    try:
        call()
    finally:
        done.set()
    return max(samples) - samples[0]
