"""The clocks with which a group times its calls at start-up. Each gives the best of a few runs."""

import time
from collections.abc import Callable
from itertools import pairwise

import torch

from dsa_comm import Broadcaster

_RUNS = 3
_CALLS_IN_A_GRAPH = 4


def host_microseconds(call: Callable[[], object]) -> float:
    """How long `call` takes to return."""
    times = []
    for _ in range(_RUNS):
        began = time.perf_counter()
        call()
        times.append(time.perf_counter() - began)
    return min(times) * 1e6


class GraphTimer:
    """Captures `call`, so that it can be timed on the GPU without the host's time to launch it.

    Both steps run in inference mode. They update the state of torch's random generator in place,
    and an engine's graphs may have made that state an inference tensor.
    """

    @torch.inference_mode()
    def __init__(self, call: Callable[[], object]) -> None:
        self._graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(torch.cuda.Stream()):
            self._graph.capture_begin(capture_error_mode="thread_local")
            try:
                for _ in range(_CALLS_IN_A_GRAPH):
                    call()
            finally:
                self._graph.capture_end()

    @torch.inference_mode()
    def microseconds(self, group: Broadcaster) -> float:
        """The first replay is not timed: its collectives, if it has any, line the ranks up."""
        ends = [torch.cuda.Event(enable_timing=True) for _ in range(_RUNS + 1)]
        for end in ends:
            self._graph.replay()
            end.record()
        group.synchronize()
        return float(min(a.elapsed_time(b) for a, b in pairwise(ends))) * 1e3 / _CALLS_IN_A_GRAPH
