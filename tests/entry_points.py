"""Each way into a selection, as a function of a float tensor, for tests that cover them all."""

import functools

import torch

from dsa_runtime import (
    DSATopKBackend,
    Indexer,
    LayerReuse,
    RuntimeConfig,
    TopKRuntime,
    select_topk,
)
from dsa_runtime.topk.registry import backend_class
from tests.indexer.cases import filled_cache

ROWS, COLS, K = 4, 2048, 8
WITH_OUT = ("select_topk", "instance", "select", "context parallel", "indexer", "reusing indexer")
ALL = (*WITH_OUT, "sglang")


@functools.cache
def entry_point(name, device):
    """`select(x, out=None)`, where `x` is float32 `[ROWS, COLS]`."""
    runtime = TopKRuntime(RuntimeConfig(device=device))
    native = backend_class("native")(runtime.config)
    lengths = torch.full((ROWS,), COLS, dtype=torch.int32, device=device)
    cache, weights = filled_cache([200], device), torch.ones(ROWS, 16, device=device)
    windows, plain = cache.windows({0: ROWS}), Indexer(runtime, K)
    reusing = Indexer(runtime, K, reuse=LayerReuse(pattern="FS"))

    def two_layers(x, out=None):
        for layer in (0, 1):
            batch = x.view(ROWS, 16, 128), weights, cache, windows
            indices = reusing.select(*batch, layer=layer, slots=True, out=out)
        return indices

    return {
        "select_topk": lambda x, out=None: select_topk(x, lengths, K, out=out),
        "instance": lambda x, out=None: select_topk(x, lengths, K, out=out, backend=native),
        "select": lambda x, out=None: runtime.broadcast(runtime.select(x, lengths, K, out=out)),
        "context parallel": lambda x, out=None: runtime.select_context_parallel(
            x, lengths, K, interleave=1, out=out
        ),
        "indexer": lambda x, out=None: plain.select(
            x.view(ROWS, 16, 128), weights, cache, windows, out=out
        ),
        "reusing indexer": two_layers,
        "sglang": lambda x, out=None: DSATopKBackend.NATIVE.topk_func(x, lengths, K),
    }[name]
