"""A rank of `python -m dsa_launch check`. Each node's first rank saves the outcomes."""

import argparse
import importlib
import json
import sys
from contextlib import ExitStack, closing
from dataclasses import asdict
from pathlib import Path
from typing import Any

from dsa_comm import Topology
from dsa_comm.bootstrap.control import Control
from dsa_comm.bootstrap.job import Job
from dsa_comm.bootstrap.members import startup_seconds
from dsa_comm.bootstrap.parent import end_with_torchrun
from dsa_launch.check import plan as plans
from dsa_launch.check.harness import Harness
from dsa_launch.check.report import Outcome, progress_line, worst
from dsa_runtime import RuntimeConfig


def main(argv: list[str]) -> None:
    end_with_torchrun(__spec__.name)
    parser = argparse.ArgumentParser(allow_abbrev=False)
    plans.add_arguments(parser)
    parser.add_argument("--split", nargs="+", required=True, metavar="TP,DP")
    parser.add_argument("--writer", type=int, default=0, help="the global rank that reports")
    parser.add_argument("--outcomes", type=Path, help="append JSON lines to this file")
    arguments = parser.parse_args(argv)
    for module in arguments.modules:
        importlib.import_module(module)
    patience = 4 * startup_seconds(arguments.timeout)  # another group may be timing out
    with ExitStack() as cleanup:
        job = cleanup.enter_context(closing(Job(arguments.timeout)))
        world = cleanup.enter_context(closing(Control(job.world, patience)))

        def write(record: dict[str, Any], line: str) -> None:
            if job.world.index == arguments.writer:
                print(line, file=sys.stderr, flush=True)
                if arguments.outcomes is not None:
                    with arguments.outcomes.open("a", encoding="utf-8") as file:
                        print(json.dumps(record), file=file)

        for text in arguments.split:
            tp, dp = map(int, text.split(","))
            label = plans.split_label(Topology(job.world.size, tp, dp))
            config = RuntimeConfig.from_environment(
                tp=tp, dp=dp, device=arguments.device, timeout=arguments.timeout
            )
            harness = Harness(label, config, plans.plan_of(arguments))
            for mine in harness.outcomes():
                outcome = worst(
                    [Outcome(**each) for each in world.exchange(asdict(mine), patience)]
                )
                write({"outcome": asdict(outcome)}, progress_line(outcome))
            write({"hardware": harness.hardware}, harness.hardware)


if __name__ == "__main__":
    main(sys.argv[1:])
