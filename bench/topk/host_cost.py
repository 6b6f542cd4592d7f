"""What a call costs the host: an eager call, and the first use in a new process."""

import os
import statistics
import subprocess
import sys
import tempfile
import time

import torch

from dsa_runtime import select_topk


def measure_host_cost() -> dict[str, float]:
    scores, lengths = _inputs()
    out = select_topk(scores, lengths, 2048)
    table = torch.zeros(16, 2048, dtype=torch.int32, device="cuda")
    with tempfile.TemporaryDirectory() as cache:
        cold, cached = _first_use_seconds(cache), _first_use_seconds(cache)
    return {
        "eager call, us": _eager_microseconds(scores, lengths),
        "eager call with out, us": _eager_microseconds(scores, lengths, out=out),
        "eager PAGED call, us": _eager_microseconds(scores, lengths, page_table=table),
        "first use, s": cold,
        "first use once cached, s": cached,
    }


def _inputs() -> tuple[torch.Tensor, torch.Tensor]:
    lengths = torch.full((16,), 8192, dtype=torch.int32, device="cuda")
    return torch.randn(16, 131072, device="cuda"), lengths


def _eager_microseconds(
    scores: torch.Tensor,
    lengths: torch.Tensor,
    out: torch.Tensor | None = None,
    page_table: torch.Tensor | None = None,
) -> float:
    """In bursts that the launch queue takes without waiting."""
    burst, times = 200, []
    for _ in range(15):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(burst):
            select_topk(scores, lengths, 2048, out=out, page_table=page_table)
        times.append(time.perf_counter() - start)
    return round(statistics.median(times) / burst * 1e6, 1)


def _first_use_seconds(cache: str) -> float:
    environment = {**os.environ, "DSA_RUNTIME_CACHE_DIR": cache}
    return float(subprocess.check_output([sys.executable, "-m", __name__], env=environment))


def _print_first_use() -> None:
    """Importing CuPy, compiling or reading the cache, loading and running; CUDA is already up."""
    scores, lengths = _inputs()
    torch.cuda.synchronize()
    start = time.perf_counter()
    select_topk(scores, lengths, 2048)
    torch.cuda.synchronize()
    print(round(time.perf_counter() - start, 2))


if __name__ == "__main__":
    _print_first_use()
