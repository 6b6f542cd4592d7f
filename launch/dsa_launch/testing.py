"""The split checker as pytest helpers, for engine authors. pytest itself is not needed."""

import json
import os
import subprocess
import sys
from typing import Any

from dsa_comm.bootstrap.members import members_of
from dsa_comm.topology import describe_group
from dsa_launch.check.cases import CaseRunner
from dsa_launch.check.plan import IndexerLoad, Plan
from dsa_launch.check.report import Outcome, Report
from dsa_runtime import RuntimeConfig

__all__ = ["IndexerLoad", "Outcome", "Plan", "Report", "assert_group", "assert_split"]

_OUTPUT_TAIL = 6000


def assert_split(tp: int, dp: int = 1, *flags: str) -> Report:
    """Run `python -m dsa_launch check --tp TP --dp DP FLAGS`, from a single-process test.

    Returns the report, or raises `AssertionError` with the table. The ranks can import what the
    calling test can, so `"--import", "tests.my_backend"` works.
    """
    __tracebackhide__ = True
    command = [sys.executable, "-m", "dsa_launch", "check", "--tp", str(tp), "--dp", str(dp)]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    done = subprocess.run(
        [*command, *flags, "--json"], env=environment, capture_output=True, text=True, check=False
    )
    if done.returncode:
        raise AssertionError(f"check exited with {done.returncode}:\n{done.stderr[-_OUTPUT_TAIL:]}")
    return Report.from_json(json.loads(done.stdout))


def assert_group(
    group: Any, config: RuntimeConfig | None = None, plan: Plan | None = None
) -> Report:
    """Check a group that exists, a `ProcessGroup` or a coordinator, and the transports it brings.

    Call it on every rank of the group. `config` gives the device, timeout and backend settings.
    Returns the report, or raises `AssertionError` with the table, on every rank.
    """
    __tracebackhide__ = True
    label = describe_group(members_of(group).ranks)
    runner = CaseRunner(label, config or RuntimeConfig.from_environment(), plan or Plan(), group)
    report = Report(list(runner.outcomes()), [runner.hardware])
    if not report.passed:
        raise AssertionError(f"the check failed:\n{report.table()}")
    return report
