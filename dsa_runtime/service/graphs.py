"""CUDA graphs of one step, captured for a few batch sizes."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Replay:
    """A launch that replays a graph, and returns the rows of its output that were asked for."""

    graph: torch.cuda.CUDAGraph
    out: Tensor

    def __call__(self) -> Tensor:
        self.graph.replay()
        return self.out


class Graphs:
    """Captures `step(rows)`, which writes `out[:rows]`, for each size. A collective."""

    def __init__(self, step: Callable[[int], object], out: Tensor, sizes: tuple[int, ...]) -> None:
        self._out = out
        self._graphs: dict[int, torch.cuda.CUDAGraph] = {}
        pool = torch.cuda.graph_pool_handle()
        for rows in sorted(sizes, reverse=True):  # the smaller ones reuse the largest's scratch
            step(rows)  # compiles and loads the kernels, which a capture may not
            torch.cuda.synchronize()
            graph = self._graphs[rows] = torch.cuda.CUDAGraph()
            # NCCL's watchdog thread polls events meanwhile, which the default mode forbids.
            with torch.cuda.graph(graph, pool=pool, capture_error_mode="thread_local"):
                step(rows)
            graph.replay()
        torch.cuda.synchronize()

    def launch(self, rows: int) -> Replay:
        """The smallest graph that holds `rows` rows. The caller empties the rows past them."""
        size = min(size for size in self._graphs if size >= rows)
        return Replay(self._graphs[size], self._out[:rows])

    def close(self) -> None:
        """Graphs must go before the communicators that they hold."""
        for graph in self._graphs.values():
            graph.reset()
        self._graphs.clear()
