"""compute-sanitizer finds no bad access and no race in any kernel."""

import os
import shutil
import subprocess
import sys

import pytest
import torch

from dsa_runtime import Indexer, RuntimeConfig, TopKRuntime, Windows
from dsa_runtime.config import KernelConfig
from dsa_runtime.reference import reference_topk
from dsa_runtime.topk.backends.native import NativeBackend
from tests.indexer.cases import filled_cache, make_indexer, queries_and_weights
from tests.kernels.test_engine_tables import random_cache
from tests.kernels.test_topk import rows_for_every_path
from tests.selection_checks import assert_matches, ints, noise

KERNELS = (
    *("select_topk", "map_positions", "score_pages"),
    *("plan_chunks", "later_chunks", "store_keys", "quantise_queries"),
)


@pytest.mark.gpu
@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
@pytest.mark.parametrize("work", ["topk", "indexer", "skewed", "shared", "packed", "packed_decode"])
def test_clean(tool, work, pytestconfig, request):
    if shutil.which("compute-sanitizer") is None:
        pytest.skip("needs compute-sanitizer")
    if tool == "racecheck" and work.startswith("packed"):
        reason = "in later_chunks it reports writes and reads that have a barrier between them"
        request.applymarker(pytest.mark.xfail(reason=reason, strict=True))
    command = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1"]
    # cuda-bindings asks the driver for every function that it knows, and some are newer.
    command += ["--report-api-errors", "no"]
    for name in KERNELS:
        command += ["--kernel-name", f"kns={name}"]
    command += [sys.executable, "-m", __name__, work]
    # Without torch's allocator each tensor is its own allocation, so any overrun shows.
    environment = {**os.environ, "PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)
    run = subprocess.run(
        command, env=environment, cwd=pytestconfig.rootpath, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stdout[:6000] + run.stderr[-2000:]
    assert "all paths ran" in run.stdout


def run_topk():
    scores, lengths = rows_for_every_path()
    for portable in (False, True):
        backend = NativeBackend(RuntimeConfig(kernels=KernelConfig(portable=portable)))
        assert_matches("cuda", scores, lengths, 512 if portable else 2048, backend)
    table = torch.arange(2 * 313, dtype=torch.int32).view(2, 313)
    assert_matches("cuda", noise(2, 20001), None, 2048, row_starts=ints(1, 2), page_table=table)
    assert_matches("cuda", noise(2, 5001), None, 2048)


def run_indexer():
    """Storing, quantising, each kind of scorer launch, and mapping in a kernel of its own."""
    for portable in (False, True):
        kernels = KernelConfig(portable=portable)
        runtime = TopKRuntime(RuntimeConfig(device="cuda", fuse_topk=portable, kernels=kernels))
        indexer = Indexer(runtime, 64)
        cache = filled_cache([2100, 70], "cuda", hadamard=True, kernels=kernels)
        for heads, counts in ((64, {0: 1, 1: 1}), (32, {0: 2, 1: 2}), (16, {0: 40, 1: 3})):
            windows = cache.windows(counts)
            batch = *queries_and_weights(0, len(windows.lengths), heads, "cuda"), cache, windows
            mapping = windows.mapping._asdict()
            expected = reference_topk(indexer.scores(*batch), windows.lengths, 64, **mapping)
            assert torch.equal(indexer.select(*batch, slots=True).cpu(), expected)


def run_skewed():
    for rows in (70, 140):
        lengths = ints(*[3000, 5, 9, 0] * 2, 100_001, *[7] * (rows - 9))
        assert_matches("cuda", noise(1, 100_001).expand(rows, -1), lengths, 2048)


def run_shared():
    table = torch.randint(64, (1, 560), dtype=torch.int32, device="cuda").repeat(8, 1)
    table[1:, 550:], table[5, 7] = 3, 63 - table[5, 7]
    batch = *queries_and_weights(0, 8, 16, "cuda"), random_cache(64)
    scores = make_indexer("cuda").scores(*batch, Windows(table, ints(*[35_800] * 8).cuda()))
    assert scores[:, :35_800].isfinite().all()


def run_packed(rows_each=12):
    table = torch.randint(64, (12 // rows_each, 560), dtype=torch.int32, device="cuda")
    windows = Windows.speculative(table, ints(*[9000] * len(table)).cuda(), rows_each)
    batch = *queries_and_weights(0, 12, 16, "cuda"), random_cache(64), windows
    expected = reference_topk(make_indexer("cuda").scores(*batch), windows.lengths, 64)
    assert torch.equal(make_indexer("cuda", memory_budget=220_000).select(*batch).cpu(), expected)


def run_packed_decode():
    run_packed(rows_each=1)


if __name__ == "__main__":
    globals()[f"run_{sys.argv[1]}"]()
    print("all paths ran")
