"""What our layer adds to a bare 64 KB broadcast: host time when eager, and nodes in a graph.

Each call is timed two ways: repeated, and shuffled among the others, which leaves the processor's
caches cold for it. Few enough are queued that the host never waits for the GPU. On the CPU every
call blocks, and gloo's own time hides the difference.
"""

import ctypes
import random
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from bench.collectives.table import Row
from dsa_comm.torch_private import raw_stream
from dsa_comm.transports.cupy_nccl import CupyTransport
from dsa_runtime import TopKRuntime, select_topk

_ROWS, _COLS, _K = 8, 8192, 2048
# After the host has waited for the GPU, its first few calls are slow.
_UNTIMED_CALLS = 4
_RUN = 20


def measure(runtimes: dict[str, TopKRuntime], rounds: int) -> list[Row]:
    return [row for name, runtime in runtimes.items() for row in _compare(name, runtime, rounds)]


def _compare(transport: str, runtime: TopKRuntime, rounds: int) -> list[Row]:
    device = runtime.device
    scores = torch.randn(_ROWS, _COLS, device=device)
    out = torch.zeros(_ROWS, _K, dtype=torch.int32, device=device)
    bare = _bare_collectives(runtime, out)
    lowest = next(iter(bare.values()))

    def by_hand() -> None:
        if runtime.is_leader:
            select_topk(scores, None, _K, out=out)
        lowest()

    calls = {
        **bare,
        "runtime.broadcast": lambda: runtime.broadcast(out),
        "select_topk on the leader, then the bare call": by_hand,
        "runtime.select": lambda: runtime.select(scores, None, _K, out=out),
    }
    repeated = _host_times(calls, [[name] * _RUN for name in calls] * (rounds // 4 + 1))
    dice = random.Random(0)  # the same order on every rank
    shuffled = _host_times(calls, [dice.choices([*calls], k=_RUN) for _ in range(rounds)])
    rows = []
    for name, call in calls.items():
        nodes = _graph_nodes(call) if device.type == "cuda" else None
        leader, follower = runtime.group.exchange([repeated[name], shuffled[name], nodes])[:2]
        row: Row = {"transport": transport, "call": name}
        row |= {"leader": leader[0], "follower": follower[0]}
        row |= {"leader, shuffled": leader[1], "follower, shuffled": follower[1]}
        if nodes is not None:
            row["graph nodes"] = f"{leader[2]}, {follower[2]}"
        rows.append(row)
    return rows


def _host_times(calls: dict[str, Callable[[], object]], runs: list[list[str]]) -> dict[str, float]:
    samples: dict[str, list[int]] = {name: [] for name in calls}
    for run in runs:
        for place, name in enumerate(run):
            call = calls[name]
            started = time.perf_counter_ns()
            call()
            elapsed = time.perf_counter_ns() - started
            if place >= _UNTIMED_CALLS:
                samples[name].append(elapsed)
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
    return {name: statistics.median(times) / 1e3 for name, times in samples.items()}


def _bare_collectives(runtime: TopKRuntime, out: torch.Tensor) -> dict[str, Callable[[], object]]:
    """The library's own call, on the communicator that the runtime uses where that is possible."""
    ours: Any = runtime.group._routes.eager
    if isinstance(ours, CupyTransport):
        arguments = (out.data_ptr(), out.data_ptr(), out.nbytes, ours._byte, 0)
        index = runtime.device.index
        return {"bare": lambda: ours._communicator.broadcast(*arguments, raw_stream(index))}
    group = dist.new_group(backend="nccl" if out.is_cuda else "gloo")
    dist.broadcast(out, 0, group)
    return {
        "bare": lambda: ours.broadcast(out, 0),
        "torch.distributed.broadcast": lambda: dist.broadcast(out, 0, group),
    }


def _graph_nodes(call: Callable[[], object]) -> int:
    graph = torch.cuda.CUDAGraph(keep_graph=True)
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        call()
    count, handle = ctypes.c_size_t(), ctypes.c_void_p(graph.raw_cuda_graph())
    if status := ctypes.CDLL("libcuda.so.1").cuGraphGetNodes(handle, None, ctypes.byref(count)):
        raise RuntimeError(f"cuGraphGetNodes failed with CUDA error {status}")
    graph.replay()
    torch.cuda.synchronize()
    return count.value
