"""A rank of `python -m dsa_launch check`. Each node's first rank reports to its launcher."""

import importlib
import json
import os
import sys
from contextlib import closing
from dataclasses import asdict

from dsa_comm.bootstrap.control import Control
from dsa_comm.bootstrap.job import Job, keep_on_loopback, local_rank
from dsa_comm.bootstrap.members import startup_seconds
from dsa_comm.bootstrap.parent import end_with_torchrun
from dsa_launch.check.cases import CaseRunner
from dsa_launch.check.flags import make_parser, plan_of, splits_of
from dsa_launch.check.report import Outcome, worst
from dsa_runtime import RuntimeConfig


def main() -> None:
    end_with_torchrun(__spec__.name)
    keep_on_loopback()
    flags = make_parser().parse_args()
    for module in flags.modules:
        importlib.import_module(module)

    def report(record: object, progress: str) -> None:
        """`record` is an outcome's fields, or the description of a split's hardware."""
        if not local_rank():
            print(progress, file=sys.stderr, flush=True)
            with open(flags.outcomes or os.devnull, "a", encoding="utf-8") as file:
                print(json.dumps(record), file=file)

    seconds = 4 * startup_seconds(flags.timeout)  # another process group may be timing out
    with closing(Job(flags.timeout)) as job, closing(Control(job.world, seconds)) as world:
        for label, split in splits_of(flags)[job.world.size].items():
            config = RuntimeConfig.from_environment(
                tp=split.tp, dp=split.dp, device=flags.device, timeout=flags.timeout
            )
            runner = CaseRunner(label, config, plan_of(flags))
            for mine in runner.outcomes():
                outcome = worst([Outcome(**each) for each in world.exchange(asdict(mine), seconds)])
                report(asdict(outcome), f"{outcome.status}  {outcome.name}")
            report(runner.hardware, runner.hardware)


if __name__ == "__main__":
    main()
