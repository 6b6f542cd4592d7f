"""`python -m bench.engines.invariance.kernels ENGINE`: what fixed splits cost an FP8 cache.

Times the engine's build of FlashMLA under its own schedule, and as the deterministic mode runs it.
"""

import argparse
import functools
from collections.abc import Iterator

import torch
from torch import Tensor

from bench.collectives.table import Row, print_table
from bench.graph_timing import replay_microseconds
from dsa_runtime.adapters.engines.fixed_splits import attend_in_fixed_splits
from dsa_runtime.adapters.finding import find
from dsa_runtime.config import KernelConfig

INTERFACES = {
    "sglang": "sglang.kernels.ops.attention.flash_mla_interface",
    "vllm": "vllm.third_party.flashmla.flash_mla_interface",
}
K, QUERY_SIZE = 2048, 576
_HEADS = 16, 32, 64, 128
_DECODE_ROWS, _PREFILL_ROWS = (1, 16, 64, 72, 128, 160, 256), (2048, 8192)
_CACHE_TOKENS, _PROMPT_TOKENS = 262144, 32768  # the cache is three times the size of L2


class RandomCache:
    """An FP8 cache on the GPU, with the two ways to attend over it."""

    def __init__(self, engine: str, tokens: int = _CACHE_TOKENS) -> None:
        self._interface = find(INTERFACES[engine])
        with torch.device("cuda"):
            values = torch.randn(tokens, 512).to(torch.float8_e4m3fn)
            parts = values, torch.rand(tokens, 4) + 0.5, torch.randn(tokens, 64).bfloat16()
        self.keys = torch.cat([each.view(torch.uint8) for each in parts], 1)

    def own_schedule(self) -> object:
        """FlashMLA fills this in its first call, as it does once for all of a step's layers."""
        return self._interface.FlashMLASchedMeta()

    def attend(self, schedule: object, queries: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
        pages = self.keys.view(-1, 64, 1, self.keys.shape[1])
        results: tuple[Tensor, Tensor] = self._interface.flash_mla_with_kvcache(
            queries, pages, None, None, 512, schedule, is_fp8_kvcache=True, indices=indices
        )
        return results

    def attend_in_fixed_splits(
        self, queries: Tensor, indices: Tensor, heads: int
    ) -> tuple[Tensor, Tensor]:
        def flash_mla(
            q: Tensor, slots: Tensor, parts: Tensor, splits: Tensor
        ) -> tuple[Tensor, Tensor]:
            given = self._interface.FlashMLASchedMeta(
                tile_scheduler_metadata=parts, num_splits=splits
            )
            return self.attend(given, q, slots)

        return attend_in_fixed_splits(flash_mla, queries, indices, heads, KernelConfig())


def microseconds(cache: RandomCache, heads: int, rows: int) -> tuple[float, float]:
    """Under FlashMLA's own schedule, and in fixed splits. A prefill's rows share one prompt."""
    tokens = _PROMPT_TOKENS if rows in _PREFILL_ROWS else _CACHE_TOKENS
    with torch.device("cuda"):
        queries = torch.randn(rows, max(heads, 64), QUERY_SIZE, dtype=torch.bfloat16)
        layers = torch.randint(tokens, (max(64 // rows, 4), rows, K), dtype=torch.int32).sort()[0]
    own = functools.partial(cache.attend, cache.own_schedule(), queries[:, None])
    fixed = functools.partial(cache.attend_in_fixed_splits, queries, heads=heads)
    return (
        replay_microseconds([functools.partial(own, each[:, None]) for each in layers]),
        replay_microseconds([functools.partial(fixed, each) for each in layers]),
    )


def measurements(cache: RandomCache) -> Iterator[Row]:
    for heads in _HEADS:
        for rows in (*_DECODE_ROWS, *_PREFILL_ROWS):
            own, fixed = microseconds(cache, heads, rows)
            times = {"own schedule": own, "fixed splits": fixed, "ratio": f"{fixed / own:.2f}"}
            yield {"heads": heads, "rows": rows, **times}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engine", choices=INTERFACES)
    table = list(measurements(RandomCache(parser.parse_args().engine)))
    print_table(f"us on {torch.cuda.get_device_name()}, k = {K}", table)
