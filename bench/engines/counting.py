"""`python -m bench.engines.counting`: the host time that counting adds to a replayed decode step.

It needs prometheus-client, and no engine or GPU. Counting puts no work on the GPU. An engine runs
about a millisecond of other Python between our hooks, which leaves the CPU's caches cold, and so
does the stand-in here.
"""

import ast
import inspect
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from bench.engines.tiny_model import CONFIG
from dsa_runtime.adapters.engines.coverage import LayerCoverage, OurRole
from dsa_runtime.adapters.engines.metrics import metric
from dsa_runtime.adapters.engines.monitor import StepMonitor
from dsa_runtime.adapters.engines.patches import Feature, Patch, Untested
from dsa_runtime.adapters.engines.plugin import Plugin
from dsa_runtime.adapters.vllm.worker import WorkerHooks
from dsa_runtime.config.plugin import PluginConfig

_LAYERS, _STEPS = 61, 500
_OTHER_WORK = inspect.getsource(WorkerHooks)


def other_work() -> float:
    """Returns its own seconds."""
    began = time.perf_counter()
    ast.dump(ast.parse(_OTHER_WORK))
    return time.perf_counter() - began


class Graph:
    def replay(self) -> None:
        pass


class Worker:
    def __init__(self) -> None:
        self.graph = Graph()

    def execute_model(self, scheduler_output: Any) -> float:
        """Returns the seconds of its own work."""
        seconds = other_work()
        self.graph.replay()
        return seconds + other_work()


def microseconds_outside(step: Callable[[Any], float]) -> float:
    batch, times = SimpleNamespace(total_num_scheduled_tokens=16), []
    for _ in range(_STEPS):
        other_work()
        began = time.perf_counter()
        own = step(batch)
        times.append(time.perf_counter() - began - own)
    return statistics.median(times) * 1e6


def main() -> None:
    plugin, worker = Plugin("torch", PluginConfig(strict=True)), Worker()
    monitor, labels = plugin.monitor, {"rank": "0"}
    coverage = [("Indexer", LayerCoverage(OurRole.SCORES, number=n)) for n in range(_LAYERS)]
    stock = microseconds_outside(worker.execute_model)
    for target, hook, owner in (
        ("Worker.execute_model", WorkerHooks.execute_model, WorkerHooks(plugin, lambda *_: [])),
        ("Graph.replay", StepMonitor.replay, monitor),
    ):
        patch = Patch(f"{__name__}:{target}", hook, "count")
        plugin.apply(Feature(target, (), Untested.USED, "nothing is counted", (patch,)), owner)
    with tempfile.TemporaryDirectory() as os.environ["DSA_RUNTIME_METRICS_DIR"]:
        monitor.expect(coverage, CONFIG | {"num_hidden_layers": _LAYERS}, labels)
        for layer in range(_LAYERS):
            monitor.scored(layer)
        monitor.capture_end(id, worker.graph)
        counting = microseconds_outside(worker.execute_model)
    if metric("steps", outcome="scored", **labels).value != _STEPS:
        raise SystemExit("the steps were not counted")
    print(f"{counting - stock:.1f} us a step, for {_LAYERS} layers")


if __name__ == "__main__":
    main()
