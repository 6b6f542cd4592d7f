"""Seeded inputs for the indexer's tests, and the float64 scores that they must come close to."""

import torch

from dsa_runtime import Indexer, PagedKeyCache, RuntimeConfig, TopKRuntime
from dsa_runtime.config import KernelConfig

FP8 = torch.float8_e4m3fn


def make_indexer(device, k=64, portable=False, **options):
    config = RuntimeConfig(device=device, kernels=KernelConfig(portable=portable))
    return Indexer(TopKRuntime(config), k, **options)


def normal(seed, *shape, device="cpu", dtype=torch.bfloat16):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(shape, generator=generator).to(device, dtype)


def queries_and_weights(seed, rows, heads, device, dtype=torch.bfloat16):
    queries = normal(seed, rows, heads, 128, device=device).to(dtype)
    return queries, normal(seed + 1, rows, heads, device=device, dtype=torch.float32) / heads


def filled_cache(lengths, device, **options):
    """Sequence i has `lengths[i]` keys. Their pages interleave, and every other byte is NaN."""
    cache = PagedKeyCache(sum(n // 64 + 2 for n in lengths), device, **options)
    cache.data.fill_(0xFF)
    keys = [normal(100 + i, n, 128, device=device) for i, n in enumerate(lengths)]
    for part in range(3):
        for i, own in enumerate(keys):
            cache.append(i, own.tensor_split(3)[part])
    return cache


def exact_scores(queries, weights, cache, windows):
    """The scores of FP8 queries in float64, and the size of the terms that each one adds up."""
    table, lengths, owners, _ = windows
    scores = queries.new_full((len(lengths), windows.width), -torch.inf, dtype=torch.float64)
    sizes = torch.zeros_like(scores)
    for row, length in enumerate(lengths.clamp(min=0).tolist()):
        positions = torch.arange(length, device=table.device)
        pages = table[row if owners is None else owners[row]][positions // 64]
        keys, scales = cache.read(pages * 64 + positions % 64)
        q, keys, w = queries[row].double(), keys.double(), weights[row].double()
        scores[row, :length] = w @ (q @ keys.T).relu() * scales
        sizes[row, :length] = w.abs() @ (q.abs() @ keys.abs().T) * scales
    return scores, sizes


def same_bits(a, b):
    return a.shape == b.shape and torch.equal(a.view(torch.int32), b.view(torch.int32))
