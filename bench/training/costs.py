"""The time of selecting a layer, and the time and memory of its loss."""

from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace

import torch
from torch import Tensor

from bench.collectives.table import Row
from bench.training.meters import milliseconds, peak_bytes, random_inputs
from bench.training.sizes import K, spread_indices
from dsa_runtime import (
    Indexer,
    PagedKeyCache,
    RuntimeConfig,
    TopKRuntime,
    select_topk,
)
from dsa_runtime.adapters.finding import find
from dsa_runtime.adapters.megatron import patches
from dsa_runtime.adapters.megatron.rows import BatchRows
from dsa_runtime.adapters.transformers import attach
from dsa_runtime.training import indexer_loss, masked_topk, select_packed, selected_scores


def select_rows(tokens: int, heads: int, device: torch.device, runs: int) -> list[Row]:
    queries, keys, weights = random_inputs(tokens, heads, device)
    cache = PagedKeyCache(tokens // 64 + 1, device)
    windows = cache.append(0, keys)
    starts, ends = torch.zeros_like(windows.lengths), windows.lengths
    with TopKRuntime(RuntimeConfig(device=str(device))) as runtime:
        indexer = Indexer(runtime, K)
        calls = {
            "Indexer.select": lambda: indexer.select(queries, weights, cache, windows),
            "select_packed": lambda: select_packed(queries, keys, weights, starts, ends, K),
        }
        times = {f"{name}, ms": milliseconds(call, device, runs) for name, call in calls.items()}
    return [{"heads": heads, **times}]


def loss_rows(tokens: int, heads: int, device: torch.device, runs: int) -> list[Row]:
    """Memory is the peak beyond the inputs and their gradients."""
    inputs = [each.requires_grad_() for each in random_inputs(tokens, heads, device)]
    indices = spread_indices(torch.arange(1, tokens + 1, device=device))
    target = torch.rand(tokens, K, device=device).masked_fill_(indices < 0, 0)
    target /= target.sum(1, keepdim=True)
    times: list[float] = []

    def step() -> None:
        torch.autograd.grad(indexer_loss(*inputs, indices, target), inputs)

    peak = peak_bytes(lambda: times.append(milliseconds(step, device, runs)), device)
    megabytes = (peak - sum(each.nbytes for each in inputs)) / 1e6
    scores = milliseconds(lambda: selected_scores(*inputs, indices), device, runs)
    row: Row = {"heads": heads, "selected_scores, ms": scores, "indexer_loss, ms": times[0]}
    return [row | {"memory, MB": megabytes}]


def masked_rows(tokens: int, device: torch.device, runs: int) -> list[Row]:
    """Square float32 logits with a causal mask. `select_topk` is given the rows' lengths."""
    lengths = torch.arange(1, tokens + 1, device=device)
    logits = torch.randn(tokens, tokens, device=device)
    logits.masked_fill_(lengths > lengths[:, None], -torch.inf)
    if not torch.equal(masked_topk(logits, K), select_topk(logits, lengths, K)):
        raise SystemExit("masked_topk differs from select_topk")
    calls = {
        "masked_topk": lambda: masked_topk(logits, K),
        "select_topk": lambda: select_topk(logits, lengths, K),
        "torch.topk": lambda: logits.topk(min(K, tokens)),
    }
    return [
        {"call": n, "ms": f"{milliseconds(each, device, runs):.3f}"} for n, each in calls.items()
    ]


def megatron_rows(tokens: int, heads: int, device: torch.device, runs: int) -> list[Row]:
    """Megatron's plain sparse loss, and the same call in an attached layer.

    Each selects, makes the target from 16 heads of latent attention, and runs backward.
    """
    patches.replace_functions()
    loss_function = find(f"{patches.DSA}:FusedDSAIndexerLoss")
    inputs = [each[:, None].requires_grad_() for each in random_inputs(tokens, heads, device)]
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
        timed = partial(milliseconds, partial(step, name), device, runs)
        try:
            with way:
                peak = peak_bytes(lambda timed=timed: times.append(timed()), device)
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
        timed = partial(milliseconds, lambda: indexer(*args, **kwargs), device, runs)
        for name, way in [
            ("selecting", nullcontext()),
            ("replay", ours.replay([recordings[0][:-1]])),
        ]:
            with way:
                row |= {f"{name}, ms": timed(), f"{name}, MB": peak_bytes(timed, device) / 1e6}
    return [{"heads": heads, **row}]
