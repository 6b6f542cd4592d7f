"""Measures the GPU's time for a call, by replaying a CUDA graph."""

import statistics
from collections.abc import Callable, Sequence

import torch


def replay_microseconds(calls: Sequence[Callable[[], object]], replays: int = 15) -> float:
    """Return the median time of one call, in a graph that holds each of `calls` once.

    The time to launch the graph is included, and is divided among the calls.
    """
    for call in calls:
        call()
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream):
        graph.capture_begin()
        try:
            for call in calls:
                call()
        finally:
            graph.capture_end()
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        times = []
        for _ in range(3 + replays):
            start.record()
            graph.replay()
            end.record()
            end.synchronize()
            times.append(start.elapsed_time(end))
    del graph
    torch.cuda.empty_cache()  # torch keeps a deleted graph's memory, even if a capture runs out
    return statistics.median(times[3:]) * 1000 / len(calls)
