"""CUDA graphs of one model's work, captured at start-up for a few batch sizes."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from dsa_runtime.protocol.tensors import Array
from dsa_runtime.service.dispatch.staging import Staging

_CACHED_VIEWS = 1024


class Graphs:
    """Captures `run(inputs, out)` on the first rows of fixed buffers. Creating it is a collective.

    Inputs are `[rows, ...]`, except `per_row`, which is `[fields, rows]`. Its initial contents must
    describe empty rows, because they are used to pad a batch to the size of a graph.
    """

    def __init__(
        self,
        run: Callable[[dict[str, Tensor], Tensor], object],
        inputs: dict[str, Tensor],
        out: Tensor,
        sizes: tuple[int, ...],
    ) -> None:
        self._inputs = inputs
        self._outs = [out[:rows] for rows in range(len(out) + 1)]
        self._view = functools.lru_cache(_CACHED_VIEWS)(self._slice)
        if inputs:
            self._empty_rows = inputs["per_row"].cpu().numpy().copy()
        self._graphs: dict[int, torch.cuda.CUDAGraph] = {}
        # torch's default capture stream is on the GPU of the process's first capture, not on ours.
        pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream(out.device)
        for rows in sorted(sizes, reverse=True):  # smaller graphs reuse the largest's memory
            first = {
                name: buffer[:, :rows] if name == "per_row" else buffer[:rows]
                for name, buffer in inputs.items()
            }
            run(first, out[:rows])  # compiles and loads the kernels, which a capture cannot do
            torch.cuda.synchronize(out.device)
            graph = self._graphs[rows] = torch.cuda.CUDAGraph()
            # NCCL's watchdog thread polls events meanwhile, which the default mode forbids.
            with torch.cuda.graph(graph, pool, stream=stream, capture_error_mode="thread_local"):
                run(first, out[:rows])
            graph.replay()
        torch.cuda.synchronize(out.device)

    def prepare(self, rows: int, arrays: dict[str, Array], via: Staging) -> Callable[[], Tensor]:
        """Copy the arrays in. Returns a function that replays the smallest graph that fits."""
        if arrays:
            per_row = self._empty_rows.copy()
            per_row[:, :rows] = arrays["per_row"]
            for name, tensor in via.upload({**arrays, "per_row": per_row}).items():
                self._view(name, tensor.shape).copy_(tensor)
        return functools.partial(self._replay, rows)

    def close(self) -> None:
        while self._graphs:
            self._graphs.popitem()[1].reset()

    def _replay(self, rows: int) -> Tensor:
        self._graphs[min(size for size in self._graphs if size >= rows)].replay()
        return self._outs[rows]

    def _slice(self, name: str, shape: tuple[int, ...]) -> Tensor:
        return self._inputs[name][tuple(map(slice, shape))]
