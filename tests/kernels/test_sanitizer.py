"""compute-sanitizer finds no bad access and no race on any path of the kernel."""

import os
import shutil
import subprocess
import sys

import pytest
import torch

from dsa_runtime import RuntimeConfig
from dsa_runtime.config import KernelConfig
from dsa_runtime.topk.backends.native import NativeBackend
from tests.kernels.test_topk import rows_for_every_path
from tests.selection_checks import assert_matches, ints, noise


@pytest.mark.gpu
@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
def test_clean(tool, pytestconfig):
    if shutil.which("compute-sanitizer") is None:
        pytest.skip("needs compute-sanitizer")
    command = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1"]
    command += ["--kernel-name", "kns=select_topk", sys.executable, "-m", __name__]
    # Without torch's allocator each tensor is its own allocation, so any overrun shows.
    environment = {**os.environ, "PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)
    run = subprocess.run(
        command, env=environment, cwd=pytestconfig.rootpath, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stdout[:6000] + run.stderr[-2000:]
    assert "all paths ran" in run.stdout


def run_all_paths():
    scores, lengths = rows_for_every_path()
    for portable in (False, True):
        backend = NativeBackend(RuntimeConfig(kernels=KernelConfig(portable=portable)))
        assert_matches("cuda", scores, lengths, 512 if portable else 2048, backend)
    table = torch.arange(2 * 313, dtype=torch.int32).view(2, 313)
    assert_matches("cuda", noise(2, 20001), None, 2048, row_starts=ints(1, 2), page_table=table)
    assert_matches("cuda", noise(2, 5001), None, 2048)
    print("all paths ran")


if __name__ == "__main__":
    run_all_paths()
