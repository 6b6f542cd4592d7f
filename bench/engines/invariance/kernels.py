"""`python -m bench.engines.invariance.kernels`: FlashMLA's FP8 kernel under fixed schedules.

It needs SGLang's build of FlashMLA, which is the package `sgl-flash-mla`.
"""

import itertools
from collections.abc import Callable, Iterator

import torch

from bench.collectives.table import Row, print_table
from bench.graph_timing import replay_microseconds
from dsa_runtime.adapters.engines.invariance import uncut_schedule
from dsa_runtime.adapters.finding import find

_ROWS, _K, _CACHE_TOKENS = (1, 16, 64, 128, 160, 256, 1024), 2048, 262144
_PIECES = {"FlashMLA's own": None, "whole rows": 1, "2 pieces": 2, "4 pieces": 4}


def attention(heads: int, rows: int, pieces: int | None) -> Callable[[], object]:
    """Each piece of a row is a row of its own. Merging the pieces' results is left out."""
    flash_mla = find("flash_mla.flash_mla_interface")
    batch, k = rows * (pieces or 1), _K // (pieces or 1)
    cache = torch.zeros(_CACHE_TOKENS // 64, 64, 1, 656, dtype=torch.uint8)
    queries = torch.randn(batch, 1, heads, 576, dtype=torch.bfloat16)
    indices = torch.randint(_CACHE_TOKENS, (batch, 1, k), dtype=torch.int32)
    lengths = torch.full((batch,), k, dtype=torch.int32)
    schedule = flash_mla.get_mla_decoding_metadata(lengths, heads, 1, heads, True, k, True)
    if pieces:
        schedule = uncut_schedule(batch, len(schedule[0]), k, queries.device)
    shared = flash_mla.FlashMLASchedMeta()
    shared.tile_scheduler_metadata, shared.num_splits = schedule
    given = queries, cache, lengths.new_empty(batch, 0), lengths, 512, shared
    options = {"is_fp8_kvcache": True, "indices": indices, "use_legacy": True, "kv_format": "V32"}
    return lambda: flash_mla.flash_mla_with_kvcache(*given, **options)


def measurements() -> Iterator[Row]:
    for heads, (name, pieces) in itertools.product((64, 128), _PIECES.items()):
        times = {f"{n} rows": replay_microseconds([attention(heads, n, pieces)]) for n in _ROWS}
        yield {"heads": heads, "schedule": name, **times}


if __name__ == "__main__":
    with torch.device("cuda"):
        print_table(f"us on {torch.cuda.get_device_name()}, k = {_K}", list(measurements()))
