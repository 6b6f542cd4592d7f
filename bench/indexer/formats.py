"""`python -m bench.indexer.formats`: `Indexer.select` on each key format, beside FP8."""

import argparse
from functools import partial
from typing import Any

import torch

from bench.batches import K, Sequences
from bench.graph_timing import replay_microseconds
from dsa_runtime import Indexer, PagedKeyCache, RuntimeConfig, TopKRuntime, Windows
from dsa_runtime.cache.key_format import PAGE_TOKENS, pages_for

_FORMATS: dict[str, dict[str, Any]] = {
    "fp8": {},
    "ue8m0-bytes": {"scale_format": "ue8m0-bytes"},
    "mxfp4": {"key_format": "mxfp4"},
    "bf16": {"key_format": "bf16"},
    "bf16, 256": {"key_format": "bf16", "head_size": 256},
}
_BATCHES = [Sequences(1, 128 * K), Sequences(64, 128 * K), Sequences(1, 32 * K, 4096)]
_TOP_K, _KEYS_AT_ONCE, _LAYERS = 512, 128 * K, 4


def _time(indexer: Indexer, batch: Sequences, heads: int, options: dict[str, Any]) -> float:
    """From bfloat16 queries, over several layers' caches with shuffled pages."""
    torch.manual_seed(0)
    pages, calls = batch.count * pages_for(batch.length), []
    table = torch.randperm(pages, dtype=torch.int32, device="cuda").view(batch.count, -1)
    windows = Windows.speculative(table, batch.ends().cuda(), batch.rows_each)
    for _ in range(_LAYERS):
        cache = PagedKeyCache(pages, "cuda", **options)
        size = cache.key_format.head_size
        for slots in torch.arange(pages * PAGE_TOKENS, device="cuda").split(_KEYS_AT_ONCE):
            cache.store(torch.randn(len(slots), size, device="cuda"), slots)
        queries = torch.randn(batch.rows, heads, size, dtype=torch.bfloat16, device="cuda")
        weights = torch.randn(batch.rows, heads, device="cuda")
        calls.append(partial(indexer.select, queries, weights, cache, windows))
    return replay_microseconds(calls)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a CUDA device")
    with TopKRuntime(RuntimeConfig(device="cuda")) as runtime:
        indexer = Indexer(runtime, _TOP_K)
        print(f"{torch.cuda.get_device_name()}, k = {_TOP_K}, microseconds\n")
        print(f"| shape | heads | {' | '.join(_FORMATS)} |")
        print("|---" * (2 + len(_FORMATS)) + "|")
        for batch in _BATCHES:
            for heads in (4, 32, 64):
                times = (f"{_time(indexer, batch, heads, each):.1f}" for each in _FORMATS.values())
                phase = "prefill" if batch.is_prefill else "decode"
                print(f"| {phase} {batch.name} | {heads} | {' | '.join(times)} |", flush=True)


if __name__ == "__main__":
    main()
