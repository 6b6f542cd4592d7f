"""`whole_engine`: SGLang or vLLM in processes of their own, so that several can run at once."""

import contextlib
import json
import multiprocessing
import subprocess
import tempfile
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, BinaryIO

from bench.engines.launching import launch_ranks
from bench.engines.protocol import COSTS_FILE, Answer, Setup
from dsa_runtime.adapters.finding import find
from dsa_runtime.auto.costs import Costs

ENGINES = "sglang", "vllm"
_VARIABLES = {
    "DSA_RUNTIME_PLUGIN": "0",
    "HF_HUB_OFFLINE": "1",
    "SGLANG_HOST_IP": "127.0.0.1",
    "SGLANG_DSA_PREFILL_DENSE_ATTN_KV_LEN_THRESHOLD": "0",
    "SGLANG_JIT_DEEPGEMM_PRECOMPILE": "0",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_DEEP_GEMM_WARMUP": "skip",
}


class WholeEngine:
    """Its first use waits until it has started."""

    def __init__(
        self,
        processes: Sequence[subprocess.Popen[bytes]],
        listeners: Sequence[Connection],
        metrics: Path,
    ) -> None:
        self._processes, self._listeners, self._metrics = processes, listeners, metrics
        self._start_seconds: float | None = None
        self.seconds = 0.0
        """What the last request took, inside the engine's process."""

    def wait_until_ready(self) -> float:
        """Returns the seconds that starting took, without Python's own start."""
        if self._start_seconds is None:
            self._start_seconds = self._receive()[1]
        return self._start_seconds

    def generate(
        self, prompts: Sequence[list[int]], new: int, logprobs: bool = False, record: bool = False
    ) -> list[Answer]:
        """Greedily, `new` tokens for each prompt. `record` asks for the new tokens' recording."""
        answers: list[Answer] = self._ask("generate", prompts, new, logprobs, record)
        return answers

    def forget_prefixes(self) -> None:
        self._ask("forget_prefixes")

    def assume_costs(self, costs: Costs) -> None:
        """Have sync "auto" choose later eager calls by `costs`. Call it between requests."""
        self.wait_until_ready()
        (self._metrics / COSTS_FILE).write_text(json.dumps(costs))

    def counted(self, name: str) -> Counter[str]:
        """One of the plug-in's counters over all ranks, by its outcome or by what was compared."""
        collector = find("prometheus_client.multiprocess:MultiProcessCollector")
        totals: Counter[str] = Counter()
        for family in collector(None, str(self._metrics)).collect():
            for sample in family.samples:
                if sample.name == f"dsa_runtime_{name}_total":
                    totals[sample.labels.get("outcome") or sample.labels["against"]] += sample.value
        return +totals

    def _ask(self, method: str, *arguments: Any) -> Any:
        self.wait_until_ready()
        for listener in self._listeners:
            listener.send((method, arguments))
        result, self.seconds = self._receive()
        return result

    def _receive(self) -> Any:
        while not all(listener.poll(1) for listener in self._listeners):
            if any(process.poll() is not None for process in self._processes):
                raise RuntimeError("the engine has ended; see its output")
        first, *_ = [listener.recv() for listener in self._listeners]
        return first


@contextlib.contextmanager
def whole_engine(
    name: str,
    model: Path,
    setup: Setup,
    variables: Mapping[str, str],
    ranks: int = 1,
    output: BinaryIO | None = None,
) -> Iterator[WholeEngine]:
    """Stock, unless `variables` switch the plug-in on. Its ranks share the GPU."""
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        variables = _VARIABLES | {"DSA_RUNTIME_METRICS_DIR": str(folder)} | dict(variables)
        pipes = [[*map(stack.enter_context, multiprocessing.Pipe())] for _ in range(ranks)]
        theirs = [pipe[1].fileno() for pipe in pipes]
        arguments = "-m", "bench.engines.rank", name, str(model)
        arguments += json.dumps(setup), json.dumps(theirs)
        options = {"pass_fds": theirs, "stdout": output, "stderr": output}
        ranks_running = launch_ranks(name, arguments, {}, variables, folder, ranks, **options)
        listeners = [pipe[0] for pipe in pipes[: 1 if name == "sglang" else ranks]]
        yield WholeEngine(stack.enter_context(ranks_running), listeners, folder)
