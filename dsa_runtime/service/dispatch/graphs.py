"""CUDA graphs of one step, captured for a few batch sizes."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

_CORNERS = 1024


@dataclass(frozen=True)
class Replay:
    """A launch that replays a graph, and returns the rows of its output that were asked for."""

    graph: torch.cuda.CUDAGraph
    out: Tensor

    def __call__(self) -> Tensor:
        self.graph.replay()
        return self.out


class Graphs:
    """Captures `step(rows)`, which reads `inputs` and writes `out[:rows]`, for each size.

    Creating it is a collective.
    """

    def __init__(
        self,
        step: Callable[[int], object],
        inputs: dict[str, Tensor],
        out: Tensor,
        sizes: tuple[int, ...],
    ) -> None:
        self._inputs = inputs
        self._corner = functools.lru_cache(_CORNERS)(self._slice)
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
        self._replays = [
            Replay(self._graphs[min(size for size in sizes if size >= rows)], out[:rows])
            for rows in range(max(sizes) + 1)
        ]

    def launch(self, rows: int, given: dict[str, Tensor]) -> Replay:
        """Copy each tensor to the start of its input, and pick the smallest graph for `rows`.

        The inputs must say that the rows past them are empty.
        """
        for name, tensor in given.items():
            self._corner(name, tensor.shape).copy_(tensor)
        return self._replays[rows]

    def close(self) -> None:
        """Graphs must go before the communicators that they hold."""
        for graph in self._graphs.values():
            graph.reset()
        self._graphs.clear()

    def _slice(self, name: str, shape: tuple[int, ...]) -> Tensor:
        return self._inputs[name][tuple(map(slice, shape))]
