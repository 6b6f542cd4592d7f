"""One rank of a whole engine, as `whole_engine` runs it. SGLang's own processes import it too."""

import importlib
import json
import os
import sys
import time
from multiprocessing.connection import Connection

from bench.engines.protocol import Setup
from dsa_runtime.adapters.engines import plugin

_name, _model, _setup, _descriptors, _settings = sys.argv[1:]
_module, _asked = (
    importlib.import_module(f"bench.engines.{_name}_engine"),
    Setup(*json.loads(_setup)),
)
_module.prepare_process(_asked)
if _asked.untested:
    plugin.release_of = lambda distribution: None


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
