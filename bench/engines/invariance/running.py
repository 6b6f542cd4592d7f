"""Running the cases in an engine's own processes, so that several engines can run at once."""

import contextlib
import json
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

from bench.engines.invariance.cases import Finding, Setup
from bench.engines.launching import launch_ranks

VARIABLES = {
    "DSA_RUNTIME_PLUGIN": "1",
    "HF_HUB_OFFLINE": "1",
    "SGLANG_HOST_IP": "127.0.0.1",
    "SGLANG_JIT_DEEPGEMM_PRECOMPILE": "0",
    "VLLM_BATCH_INVARIANT": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_DEEP_GEMM_WARMUP": "skip",
}


@contextlib.contextmanager
def running_cases(
    engine: str, model: Path, setup: Setup, output: BinaryIO | None = None
) -> Iterator[Iterator[Finding]]:
    """Starts the engine, whose ranks share the GPU. Yields its findings, which come as they are."""
    with tempfile.TemporaryDirectory() as name:
        (written := Path(name, "findings-0")).touch()
        arguments = "-m", f"{__package__}.rank", engine, str(model), name, json.dumps(setup)
        variables = VARIABLES | {"DSA_RUNTIME_SYNC": setup.sync}
        options: dict[str, Any] = {"ranks": setup.ranks, "stdout": output, "stderr": output}
        with launch_ranks(engine, arguments, {}, variables, Path(name), **options) as ranks:
            yield _follow(written, ranks)


def _follow(path: Path, ranks: Sequence[subprocess.Popen[bytes]]) -> Iterator[Finding]:
    seen = 0
    while True:
        ended = ranks[0].poll() is not None or any(each.poll() for each in ranks)
        *lines, _ = path.read_text().split("\n")
        for fields in map(json.loads, lines[seen:]):
            if fields is None:
                return
            yield Finding(*fields)
        if ended:
            raise RuntimeError("the engine has ended before its last case; see its output")
        seen = len(lines)
        time.sleep(0.2)
