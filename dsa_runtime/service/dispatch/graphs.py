"""CUDA graphs of one model's selection, captured for a few numbers of rows."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

_CACHED_VIEWS = 1024


class Graphs:
    """Captures `select(rows)`, which reads `inputs` and writes `out[:rows]`, for each size.

    Creating it is a collective.
    """

    def __init__(
        self,
        select: Callable[[int], object],
        inputs: dict[str, Tensor],
        out: Tensor,
        sizes: tuple[int, ...],
    ) -> None:
        self._inputs = inputs
        self._outs = [out[:rows] for rows in range(len(out) + 1)]
        self._corner = functools.lru_cache(_CACHED_VIEWS)(self._slice)
        self._graphs: dict[int, torch.cuda.CUDAGraph] = {}
        pool = torch.cuda.graph_pool_handle()
        for rows in sorted(sizes, reverse=True):  # the smaller ones reuse the largest's scratch
            select(rows)  # compiles and loads the kernels, which a capture may not
            torch.cuda.synchronize()
            graph = self._graphs[rows] = torch.cuda.CUDAGraph()
            # NCCL's watchdog thread polls events meanwhile, which the default mode forbids.
            with torch.cuda.graph(graph, pool=pool, capture_error_mode="thread_local"):
                select(rows)
            graph.replay()
        torch.cuda.synchronize()

    def prepare(self, rows: int, given: dict[str, Tensor]) -> Callable[[], Tensor]:
        """Copy each tensor to the start of its input. Returns the smallest graph's replay.

        The inputs must say that the rows past `rows` are empty.
        """
        for name, tensor in given.items():
            self._corner(name, tensor.shape).copy_(tensor)
        return functools.partial(self._replay, rows)

    def close(self) -> None:
        """Graphs must go before the communicators that they hold."""
        while self._graphs:
            self._graphs.popitem()[1].reset()

    def _replay(self, rows: int) -> Tensor:
        self._graphs[min(size for size in self._graphs if size >= rows)].replay()
        return self._outs[rows]

    def _slice(self, name: str, shape: tuple[int, ...]) -> Tensor:
        return self._inputs[name][tuple(map(slice, shape))]
