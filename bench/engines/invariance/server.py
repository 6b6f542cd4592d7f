"""An engine's own HTTP server, as `serving` runs it. The engine's processes import this too."""

import json
import runpy
import sys

from bench.engines import protocol
from dsa_runtime.adapters.finding import find

_COMMANDS = {
    "sglang": "sglang.launch_server",
    "vllm": "vllm.entrypoints.launchers.api_server.entry",
}

if "vllm" in sys.argv[:2]:
    find("bench.engines.vllm_engine:prepare_process")(protocol.Setup())


def main(engine: str, settings: str) -> None:
    """`settings` is a JSON object of flags."""
    sys.argv[:] = [engine]
    for name, value in json.loads(settings).items():
        values = [] if value is True else value if isinstance(value, list) else [value]
        sys.argv += [f"--{name.replace('_', '-')}", *map(str, values)]
    runpy.run_module(_COMMANDS[engine], run_name="__main__")


if __name__ == "__main__":
    main(*sys.argv[1:])
