"""Runs a test module's work under compute-sanitizer, which watches every kernel of ours."""

import os
import re
import shutil
import subprocess
import sys

import pytest

from dsa_runtime.kernels.common.sources import SOURCES

each_tool = pytest.mark.parametrize("tool", ["memcheck", "racecheck"])


def kernel_names():
    launchers = "".join(path.read_text(encoding="utf-8") for path in SOURCES.rglob("*.py"))
    return sorted(set(re.findall(r'kernel_source\(\s*"[\w/]+\.cu",\s*"(\w+)"', launchers)))


def assert_clean(tool, module, function):
    if shutil.which("compute-sanitizer") is None:
        pytest.skip("needs compute-sanitizer")
    command = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1"]
    # cuda-bindings asks the driver for every function that it knows, and some are newer.
    command += ["--report-api-errors", "no"]
    # If importing torch outlasts the default of 10 s, the tool gives up and the program hangs.
    command += ["--launch-timeout", "600"]
    for name in kernel_names():  # torch's kernels would only take time
        command += ["--kernel-name", f"kns={name}"]
    program = f"from {module} import {function}; {function}(); print('all paths ran')"
    # Without torch's allocator each tensor is its own allocation, so any overrun shows.
    environment = {**os.environ, "PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)
    run = subprocess.run(
        [*command, sys.executable, "-c", program], env=environment, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stdout[:6000] + run.stderr[-2000:]
    assert "all paths ran" in run.stdout
