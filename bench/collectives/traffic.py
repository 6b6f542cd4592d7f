"""Wall time of collectives on the slowest rank, with the ranks started together."""

import statistics
import time
from collections.abc import Callable
from functools import partial

import torch

from bench.collectives.table import Row
from dsa_runtime import RuntimeConfig, TopKRuntime, select_topk

_KIB = 1024
_SIZES = [8 * _KIB * 4**step for step in range(7)]
_GPU_SHAPES = ((1, 131072), (64, 131072), (1024, 32768))
_CPU_SHAPES = ((1, 32768), (64, 32768))
_CODED_SHAPES = ((256, 8192), (4096, 8192))
_K = 2048
_CALLS_A_BATCH = 4


def broadcasts(runtimes: dict[str, TopKRuntime], repeats: int) -> list[Row]:
    rows = []
    for size in _SIZES:
        row: Row = {"size": f"{size // _KIB} KB" if size < _KIB**2 else f"{size // _KIB**2} MB"}
        for name, runtime in runtimes.items():
            data = torch.zeros(size // 4, dtype=torch.int32, device=runtime.device)
            row |= _times(name, runtime, partial(runtime.broadcast, data), repeats)
        rows.append(row)
    return rows


def steps(base: TopKRuntime, repeats: int) -> list[Row]:
    """A whole PAGED selection, each rank mapping with its own table."""
    device, rows = base.device, []
    for count, cols in _GPU_SHAPES if device.type == "cuda" else _CPU_SHAPES:
        torch.manual_seed(0)
        scores = torch.randn(count, cols, device=device)
        lengths = torch.arange(cols - count + 1, cols + 1, dtype=torch.int32, device=device)
        table = torch.arange(cols // 64, dtype=torch.int32, device=device).repeat(count, 1)
        row: Row = {"rows x length": f"{count:,} x {cols // _KIB}K"}
        for sync in ("broadcast", "sharded", "replicated"):
            with TopKRuntime(RuntimeConfig(sync=sync), base.group) as runtime:
                step = partial(runtime.select, scores, lengths, _K, page_table=table)
                row |= _times(sync, runtime, step, repeats)
        mine = scores[:, base.rank_in_group :: base.group.size].contiguous()
        step = partial(
            base.select_context_parallel, mine, lengths, _K, interleave=1, page_table=table
        )
        rows.append(row | _times("context-parallel", base, step, repeats))
    return rows


def coded_rows(base: TopKRuntime, repeats: int) -> list[Row]:
    """`select` under `broadcast`, beside selecting on the leader and broadcasting int32."""
    rows = []
    for count, cols in _CODED_SHAPES:
        scores = torch.randn(count, cols, device=base.device)
        out = scores.new_empty((count, _K), dtype=torch.int32)
        row: Row = {"rows x length": f"{count:,} x {cols // _KIB}K"}
        row |= _times("int32", base, partial(_select_and_broadcast, base, scores, out), repeats)
        for name, longest in (("coded", None), ("coded, max_length 256K", 256 * _KIB)):
            with TopKRuntime(RuntimeConfig(max_length=longest), base.group) as runtime:
                step = partial(runtime.select, scores, None, _K, out=out)
                row |= _times(name, runtime, step, repeats)
        rows.append(row)
    return rows


def _select_and_broadcast(runtime: TopKRuntime, scores: torch.Tensor, out: torch.Tensor) -> None:
    if runtime.is_leader:
        select_topk(scores, None, _K, out=out)
    runtime.broadcast(out)


def _times(name: str, runtime: TopKRuntime, call: Callable[[], object], repeats: int) -> Row:
    def batch() -> None:
        for _ in range(_CALLS_A_BATCH):
            call()

    row: Row = {name: _microseconds(runtime, batch, repeats)}
    if runtime.device.type == "cuda":
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            batch()
        row[f"{name}, captured"] = _microseconds(runtime, graph.replay, repeats)
    return row


def _microseconds(runtime: TopKRuntime, batch: Callable[[], None], repeats: int) -> float:
    """One untimed batch precedes each timed one, to bring the ranks together."""
    on_gpu, seconds = runtime.device.type == "cuda", []
    for _ in range(repeats):
        runtime.group.exchange(None)
        batch()
        if on_gpu:
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            start.record()
            batch()
            end.record()
            end.synchronize()
            seconds.append(start.elapsed_time(end) / 1e3)
        else:
            started = time.perf_counter()
            batch()
            seconds.append(time.perf_counter() - started)
    return float(max(runtime.group.exchange(statistics.median(seconds)))) * 1e6 / _CALLS_A_BATCH
