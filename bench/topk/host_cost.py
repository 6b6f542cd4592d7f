"""Measures the CPU's time for an eager call, and for the first call in a new process."""

import os
import subprocess
import sys
import tempfile
import time
from functools import partial

import torch

from bench.host_timing import eager_microseconds
from dsa_runtime import select_topk


def measure_host_cost() -> dict[str, float]:
    scores, lengths = _inputs()
    call = partial(select_topk, scores, lengths, 2048)
    out = call()
    table = torch.zeros(16, 2048, dtype=torch.int32, device="cuda")
    with tempfile.TemporaryDirectory() as cache:
        cold, cached = _first_use_seconds(cache), _first_use_seconds(cache)
    return {
        "eager call, us": eager_microseconds(call),
        "eager call with out, us": eager_microseconds(partial(call, out=out)),
        "eager PAGED call, us": eager_microseconds(partial(call, page_table=table)),
        "first use, s": cold,
        "first use once cached, s": cached,
    }


def _inputs() -> tuple[torch.Tensor, torch.Tensor]:
    lengths = torch.full((16,), 8192, dtype=torch.int32, device="cuda")
    return torch.randn(16, 131072, device="cuda"), lengths


def _first_use_seconds(cache: str) -> float:
    # NVRTC also caches its output in the CUDA driver's cache, so switch that cache off.
    environment = {**os.environ, "DSA_RUNTIME_CACHE_DIR": cache, "CUDA_CACHE_DISABLE": "1"}
    return float(subprocess.check_output([sys.executable, "-m", __name__], env=environment))


def _print_first_use() -> None:
    """Time loading NVRTC, compiling or reading the cache, and running, but not starting CUDA."""
    scores, lengths = _inputs()
    torch.cuda.synchronize()
    start = time.perf_counter()
    select_topk(scores, lengths, 2048)
    torch.cuda.synchronize()
    print(round(time.perf_counter() - start, 2))


if __name__ == "__main__":
    _print_first_use()
