"""`python -m bench.indexer.models` times pooled keys, key formats and candidate blocks."""

import argparse
import statistics
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bench.batches import K, M, Sequences
from bench.collectives.table import Row, print_table
from bench.graph_timing import replay_microseconds
from bench.indexer.cases import Case, Inputs, make_inputs
from bench.indexer.measure import is_exact, our_selection, time_in_both_orders
from bench.indexer.peers import score_and_select
from dsa_runtime import (
    Grouping,
    Indexer,
    KeyBlocks,
    PagedKeyCache,
    RuntimeConfig,
    TopKRuntime,
    Windows,
)
from dsa_runtime.cache.key_format import PAGE_TOKENS, pages_for

_TOP_K, _TOKENS_PER_KEY = 512, 4
_SELECTORS = ["v2", "flashinfer"]  # sgl-kernel's k is always 2,048
_FORMATS: dict[str, dict[str, Any]] = {
    "fp8": {},
    "ue8m0-bytes": {"scale_format": "ue8m0-bytes"},
    "mxfp4": {"key_format": "mxfp4"},
    "bf16": {"key_format": "bf16"},
    "bf16, 256": {"key_format": "bf16", "head_size": 256},
}
_KEYS_AT_ONCE, _LAYERS = M, 4


class _Layer(NamedTuple):
    queries: Tensor
    weights: Tensor
    cache: PagedKeyCache
    windows: Windows


def _expanding(runtime: TopKRuntime, inputs: Inputs) -> Callable[[], object]:
    """Return a call that also expands the pooled keys to tokens, as GLM-5.3-Flash needs."""
    indexer = Indexer(runtime, _TOP_K, grouping=Grouping(_TOKENS_PER_KEY, "groups and tail"))
    tokens = inputs.windows.lengths * _TOKENS_PER_KEY + 1
    windows = inputs.windows._replace(lengths=tokens, max_length=int(tokens.max()))
    return partial(indexer.select, inputs.fp8_queries, inputs.fp8_weights, inputs.cache, windows)


def pooled_keys(indexer: Indexer, selectors: Sequence[str]) -> bool:
    """Time DeepSeek V4's shape, and return whether every answer was right.

    Converting lengths from tokens to pooled keys is not timed, since an engine does it once a step.
    """
    batches = [Sequences(count, length) for length in (128 * K, M) for count in (1, 16, 64)]
    batches += [Sequences(1, length, 4096) for length in (128 * K, M)]
    table: list[Row] = []
    peers = {f"DeepGEMM and {name}": name for name in selectors}
    ratios = []
    for batch in batches:
        case = Case("", 64, batch, k=_TOP_K, tokens_per_key=_TOKENS_PER_KEY)
        contenders = {
            "ours": partial(our_selection, indexer),
            "expanded too": partial(_expanding, indexer.runtime),
            **{title: partial(score_and_select, name, case) for title, name in peers.items()},
        }
        rotation = make_inputs(case)
        times = time_in_both_orders(case, contenders, rotation)
        table.append({"shape": case.name, **times, "right": is_exact(indexer, case, rotation[0])})
        if peers:
            ratios.append(min(times[title] for title in peers) / times["ours"])
    print_table("V4's shape, in tokens", table)
    if ratios:
        print(f"\ngeometric mean {statistics.geometric_mean(ratios):.2f}, lowest {min(ratios):.2f}")
    return all(row["right"] for row in table)


def _layers(batch: Sequences, heads: int, options: dict[str, Any]) -> list[_Layer]:
    """Return several layers' inputs: bfloat16 queries, and a cache with shuffled pages."""
    torch.manual_seed(0)
    pages, layers = batch.count * pages_for(batch.length), []
    table = torch.randperm(pages, dtype=torch.int32, device="cuda").view(batch.count, -1)
    windows = Windows.speculative(table, batch.ends().cuda(), batch.rows_each)
    for _ in range(_LAYERS):
        cache = PagedKeyCache(pages, "cuda", **options)
        size = cache.key_format.head_size
        for slots in torch.arange(pages * PAGE_TOKENS, device="cuda").split(_KEYS_AT_ONCE):
            cache.store(torch.randn(len(slots), size, device="cuda"), slots)
        queries = torch.randn(batch.rows, heads, size, dtype=torch.bfloat16, device="cuda")
        weights = torch.randn(batch.rows, heads, device="cuda")
        layers.append(_Layer(queries, weights, cache, windows))
    return layers


def _time(indexer: Indexer, layers: list[_Layer], replays: int = 15, **options: Any) -> float:
    calls = [partial(indexer.select, *layer, **options) for layer in layers]
    return replay_microseconds(calls, replays)


def key_formats(indexer: Indexer) -> None:
    table: list[Row] = []
    for batch in (Sequences(1, 128 * K), Sequences(64, 128 * K), Sequences(1, 32 * K, 4096)):
        phase, replays = ("prefill", 3) if batch.is_prefill else ("decode", 15)
        for heads in (4, 32):
            row: Row = {"shape": f"{phase} {batch.name}", "heads": heads}
            for name, options in _FORMATS.items():
                row[name] = _time(indexer, _layers(batch, heads, options), replays)
            table.append(row)
    print_table("Key formats, in keys", table)


def candidate_blocks(indexer: Indexer) -> None:
    """Time V4.1's sizes. Each `within` call uses the blocks of the last `publish` call."""
    table: list[Row] = []
    for batch in (Sequences(16, M), Sequences(1, M), Sequences(16, 128 * K)):
        blocks = KeyBlocks.empty(batch.rows, 2048, 8, "cuda")
        for name in ("mxfp4", "fp8"):
            time = partial(_time, indexer, _layers(batch, 32, _FORMATS[name]))
            table.append(
                {
                    "shape": f"decode {batch.name}",
                    "keys": name,
                    "every key": time(),
                    "publishing too": time(publish=blocks),
                    "within blocks": time(within=blocks),
                }
            )
    print_table("2,048 blocks of 8 keys, with 32 heads", table)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument(
        "--top-k",
        nargs="*",
        choices=_SELECTORS,
        default=_SELECTORS,
        help="the peers that select after DeepGEMM; with none, no peer is needed",
    )
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a CUDA device")
    with TopKRuntime(RuntimeConfig(device="cuda")) as runtime:
        indexer = Indexer(runtime, _TOP_K)
        print(f"{torch.cuda.get_device_name()}, k = {_TOP_K}, microseconds")
        key_formats(indexer)
        candidate_blocks(indexer)
        return 0 if pooled_keys(indexer, arguments.top_k) else 1


if __name__ == "__main__":
    sys.exit(main())
