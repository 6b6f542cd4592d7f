"""`python -m bench.engines.invariance ENGINE`: a stock server beside one in the mode.

Runs `python -m dsa_launch repeat` against each, and then times their steps.
"""

import argparse
import contextlib
import tempfile
from pathlib import Path

from bench.collectives.table import Row, print_table
from bench.engines.invariance.models import write_model
from bench.engines.invariance.serving import LAYERS, serving
from dsa_launch.repeat.command import main as repeat

_REPEATS = 3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engine", choices=("sglang", "vllm"))
    parser.add_argument("--cache", choices=("bf16", "fp8"), default="fp8")
    flags = parser.parse_args()
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        model = write_model("v3.2", folder, num_hidden_layers=LAYERS, first_k_dense_replace=LAYERS)
        servers = {
            name: stack.enter_context(serving(flags.engine, model, flags.cache, stock))
            for name, stock in (("stock", True), ("deterministic", False))
        }
        for name, server in servers.items():
            server.wait_until_ready()
            server.milliseconds(1)
            print(f"\n{name}:", flush=True)
            repeat([server.url])
        rows: list[Row] = [
            {"": name} | each.milliseconds(_REPEATS) for name, each in servers.items()
        ]
    print_table(f"ms in {flags.engine}, {LAYERS} layers, a {flags.cache} cache", rows)


if __name__ == "__main__":
    main()
