"""The time of replaying a layer beside that of selecting it, and the loss's time and memory."""

import ctypes
import statistics
import threading
import time
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace

import psutil
import torch
from torch import Tensor

from bench.collectives.table import Row
from bench.training.sizes import K, spread_indices
from dsa_runtime import Indexer, PagedKeyCache, Recording, Replay, RuntimeConfig, TopKRuntime
from dsa_runtime.adapters.finding import find
from dsa_runtime.adapters.megatron import patches
from dsa_runtime.adapters.megatron.rows import BatchRows
from dsa_runtime.adapters.transformers import attach
from dsa_runtime.training import indexer_loss, select_packed


def replay_rows(tokens: int, heads: int, device: torch.device, runs: int) -> list[Row]:
    queries, keys, weights = _inputs(tokens, heads, device)
    cache = PagedKeyCache(tokens // 64 + 1, device)
    windows = cache.append(0, keys)
    starts, ends = torch.zeros_like(windows.lengths), windows.lengths
    with TopKRuntime(RuntimeConfig(device=str(device))) as runtime:
        indexer = Indexer(runtime, K)
        selected = indexer.select(queries, weights, cache, windows)
        recording = Recording(selected[:, None])
        replay = Replay(recording.packed(), device)

        def replayed(lengths: Tensor | None) -> Tensor:
            replay.seek()
            return replay.next(0, tokens, K, lengths)

        if not torch.equal(replayed(None), selected):
            raise SystemExit("the replay differs from the selection")
        calls = {
            "Indexer.select": lambda: indexer.select(queries, weights, cache, windows),
            "select_packed": lambda: select_packed(queries, keys, weights, starts, ends, K),
            "replay": lambda: replayed(None),
            "replay, checking windows": lambda: replayed(ends),
            "packing": recording.packed,
        }
        times = {f"{name}, ms": _milliseconds(call, device, runs) for name, call in calls.items()}
    return [{"heads": heads, **times}]


def loss_rows(tokens: int, heads: int, device: torch.device, runs: int) -> list[Row]:
    """Memory is the peak beyond the inputs and their gradients."""
    inputs = [each.requires_grad_() for each in _inputs(tokens, heads, device)]
    indices = spread_indices(torch.arange(1, tokens + 1, device=device))
    target = torch.rand(tokens, K, device=device).masked_fill_(indices < 0, 0)
    target /= target.sum(1, keepdim=True)
    times: list[float] = []

    def step() -> None:
        torch.autograd.grad(indexer_loss(*inputs, indices, target), inputs)

    peak = _peak_bytes(lambda: times.append(_milliseconds(step, device, runs)), device)
    megabytes = (peak - sum(each.nbytes for each in inputs)) / 1e6
    return [{"heads": heads, "indexer_loss, ms": times[0], "memory, MB": megabytes}]


def megatron_rows(tokens: int, heads: int, device: torch.device, runs: int) -> list[Row]:
    """Megatron's plain sparse loss, and the same call in an attached layer.

    Each selects, makes the target from 16 heads of latent attention, and runs backward.
    """
    patches.replace_functions()
    loss_function = find(f"{patches.DSA}:FusedDSAIndexerLoss")
    inputs = [each[:, None].requires_grad_() for each in _inputs(tokens, heads, device)]
    queries, keys, weights = inputs
    attention = [torch.randn(tokens, 1, n, 576, device=device).bfloat16() for n in (16, 1)]
    ends = torch.arange(1, tokens + 1, device=device)
    one_rank = SimpleNamespace(tp=SimpleNamespace(size=lambda: 1))
    given = queries, weights, keys, attention[0], attention[1].expand(-1, -1, 16, -1), 576**-0.5
    losses, times = {}, []

    def select(own: tuple[Tensor, ...], rows: BatchRows) -> Tensor:
        plain = (each.detach()[:, 0] for each in own)
        return select_packed(*plain, rows.starts[0], rows.ends[0], K)[None]

    def step(name: str) -> None:
        _, loss = loss_function.apply(*given, K, 1.0, None, True, one_rank, ends * 0, ends)
        torch.autograd.grad(loss, inputs)
        losses[name] = loss.detach()

    row: Row = {"tokens": tokens, "heads": heads}
    for name, way in [("ours", patches.selecting_with(select)), ("Megatron", nullcontext())]:
        timed = partial(_milliseconds, partial(step, name), device, runs)
        try:
            with way:
                peak = _peak_bytes(lambda timed=timed: times.append(timed()), device)
        except torch.OutOfMemoryError:
            row[f"{name}, ms"] = "out of memory"
        else:
            row |= {f"{name}, ms": times[-1], f"{name}, MB": peak / 1e6}
            row[f"{name}, loss"] = f"{losses[name]:.4f}"
    return [row]


def transformers_rows(tokens: int, heads: int, device: torch.device, runs: int) -> list[Row]:
    """An attached indexer that selects, and one that replays every token but the last."""
    transformers = find("transformers")
    sizes = {"vocab_size": 256, "hidden_size": 256, "intermediate_size": 256, "q_lora_rank": 256}
    layers = {"num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1}
    indexer_sizes = {"index_n_heads": heads, "index_topk": min(K, tokens // 4)}
    config = transformers.AutoConfig.for_model("deepseek_v32", **sizes, **layers, **indexer_sizes)
    model, calls = transformers.AutoModel.from_config(config).to(device), []
    indexer, row = model.layers[0].self_attn.indexer, {}
    with attach(model) as ours, torch.no_grad():
        hook = indexer.register_forward_pre_hook(
            lambda _, *call: calls.append(call), with_kwargs=True
        )
        with hook, ours.record() as recordings:
            model(torch.randint(256, (1, tokens), device=device), use_cache=False)
        ((args, kwargs),) = calls
        timed = partial(_milliseconds, lambda: indexer(*args, **kwargs), device, runs)
        for name, way in [
            ("selecting", nullcontext()),
            ("replay", ours.replay([recordings[0][:-1]])),
        ]:
            with way:
                row |= {f"{name}, ms": timed(), f"{name}, MB": _peak_bytes(timed, device) / 1e6}
    return [{"heads": heads, **row}]


def _inputs(tokens: int, heads: int, device: torch.device) -> list[Tensor]:
    shapes = (tokens, heads, 128), (tokens, 128), (tokens, heads)
    queries, keys, weights = (torch.randn(s, dtype=torch.bfloat16, device=device) for s in shapes)
    return [queries, keys, weights.div_(heads * 128**0.5)]


def _milliseconds(call: Callable[[], object], device: torch.device, runs: int) -> float:
    """By the clock, the host's work included. A GPU first has a run to warm up."""
    on_gpu, times = device.type == "cuda", []
    for _ in range(runs + on_gpu):
        start = time.perf_counter()
        call()
        if on_gpu:
            torch.cuda.synchronize(device)
        times.append(time.perf_counter() - start)
    return statistics.median(times[-runs:]) * 1000


def _peak_bytes(call: Callable[[], object], device: torch.device) -> int:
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
