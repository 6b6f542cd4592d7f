"""Broadcasts through each transport, a step in each sync mode, and our layer's own cost.

    torchrun --standalone --nproc-per-node 2 -m bench.collectives [--device cpu] [--json FILE]

All the ranks form one group. Ranks that share a GPU take turns on it, so only their host times and
graph nodes mean anything; the output says when that is so.
"""

import argparse
import json
from contextlib import ExitStack
from pathlib import Path

from bench.collectives import overhead, traffic
from bench.collectives.groups import open_transports, without_engine
from bench.collectives.table import Row, print_table

_PARTS = ("broadcast", "step", "code", "overhead")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--device", choices=("auto", "cpu", "cuda"), default="auto")
    parser.add_argument("--parts", nargs="+", choices=_PARTS, default=_PARTS)
    parser.add_argument("--repeats", type=int, default=7, help="timed batches of each figure")
    parser.add_argument("--json", type=Path)
    arguments = parser.parse_args()
    tables: dict[str, list[Row]] = {}
    with ExitStack() as cleanup:
        runtimes = open_transports(arguments.device, cleanup)
        ours = without_engine(runtimes)
        first, best = next(iter(ours.values())), next(reversed(ours.values()))
        if first.is_leader:
            print(first.describe().splitlines()[0])
        measures = {
            "broadcast": lambda: traffic.broadcasts(runtimes, arguments.repeats),
            "step": lambda: traffic.steps(best, arguments.repeats),
            "code": lambda: traffic.coded_rows(best, arguments.repeats),
            "overhead": lambda: overhead.measure(ours, 20 * arguments.repeats),
        }
        for part in arguments.parts:
            tables[part] = measures[part]()
            if first.is_leader:
                print_table(f"{part} (microseconds)", tables[part])
    if first.is_leader and arguments.json:
        document = {"version": 1, "setup": first.describe(), **tables}
        arguments.json.write_text(json.dumps(document, indent=1) + "\n")


if __name__ == "__main__":
    main()
