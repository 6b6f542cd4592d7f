"""`python -m bench.engines.counting`: the host time that counting adds to a replayed decode step.

It needs prometheus-client, and no engine or GPU. Counting puts no work on the GPU.
"""

import os
import tempfile
import timeit
from types import SimpleNamespace

from bench.engines.tiny_model import CONFIG
from dsa_runtime.adapters.engines.coverage import LayerCoverage, OurRole
from dsa_runtime.adapters.engines.plugin import Plugin
from dsa_runtime.config.plugin import PluginConfig

_LAYERS, _STEPS = 61, 2000


def main() -> None:
    plugin, graph = Plugin("torch", PluginConfig(strict=True)), SimpleNamespace()
    monitor = plugin.monitor
    coverage = [("Indexer", LayerCoverage(OurRole.SCORES, number=n)) for n in range(_LAYERS)]
    with tempfile.TemporaryDirectory() as os.environ["DSA_RUNTIME_METRICS_DIR"]:
        monitor.expect(coverage, CONFIG | {"num_hidden_layers": _LAYERS}, {"rank": "0"})
        for layer in range(_LAYERS):
            monitor.scored(layer)
        monitor.capture_end(id, graph)

        def step() -> None:
            monitor.step(lambda: monitor.replay(id, graph), 16, int, 100_000)

        best = min(timeit.repeat(step, number=_STEPS, repeat=50)) / _STEPS
    print(f"{best * 1e6:.1f} us a step, for {_LAYERS} layers")


if __name__ == "__main__":
    main()
