"""One rank of a whole engine, as `whole_engine` runs it. SGLang's own processes import it too."""

import importlib
import json
import os
import sys
import time
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from bench.engines.protocol import COSTS_FILE, Setup
from dsa_runtime.adapters.engines import plugin
from dsa_runtime.auto.chooser import AutoSync
from dsa_runtime.auto.costs import Costs

_name, _model, _setup, _descriptors, _settings = sys.argv[1:]
_module, _asked = (
    importlib.import_module(f"bench.engines.{_name}_engine"),
    Setup(*json.loads(_setup)),
)
_module.prepare_process(_asked)
if _asked.untested:
    plugin.release_of = lambda distribution: None
_costs, _choose = Path(os.environ["DSA_RUNTIME_METRICS_DIR"], COSTS_FILE), AutoSync.choose


def _choose_with_given_costs(auto: AutoSync, call: Any) -> Any:
    """A file reaches the processes that an engine starts for itself, which a message does not."""
    if _costs.exists() and auto.model is not None:
        auto.model = auto.model._replace(costs=Costs(*json.loads(_costs.read_text())))
    return _choose(auto, call)


AutoSync.choose = _choose_with_given_costs  # type: ignore[assignment]


def main() -> None:
    """Each message names a method of the engine. Its result goes back, with its seconds."""
    connection = Connection(json.loads(_descriptors)[int(os.environ.get("RANK", 0))])
    began = time.perf_counter()
    engine = _module.Engine(_model, _asked, json.loads(_settings))
    connection.send((None, time.perf_counter() - began))
    while True:
        method, arguments = connection.recv()
        began = time.perf_counter()
        result = getattr(engine, method)(*arguments)
        connection.send((result, time.perf_counter() - began))


if __name__ == "__main__":
    main()
