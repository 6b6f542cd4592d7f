"""`python -m dsa_launch check`: start the jobs, and report what their ranks found."""

import json
import shlex
import sys
import tempfile
from pathlib import Path

from dsa_comm import SetupError
from dsa_launch.check.flags import make_parser, plan_of, splits_of
from dsa_launch.check.report import FAIL, Outcome, Report
from dsa_launch.supervisor import supervise
from dsa_launch.torchrun import NodeCommands, node_commands

_GRACE_SECONDS = 5.0


def main(argv: list[str]) -> int:
    parser = make_parser()
    flags, program = parser.parse_args(argv), ["-m", "dsa_launch.check.worker", *argv]
    try:
        plan_of(flags)
        jobs = {
            ", ".join(splits): node_commands(flags, size, program, number)
            for number, (size, splits) in enumerate(splits_of(flags).items())
        }
    except SetupError as error:
        parser.error(str(error))
    if flags.dry_run:
        print("\n".join(shlex.join(job.torchrun) for job in jobs.values()))
        return 0
    to_file = flags.json not in (None, "-")
    if to_file and (Path(flags.json).is_dir() or not Path(flags.json).parent.is_dir()):
        parser.error(f"--json must name a file in a folder that exists, got {flags.json!r}")
    report, stopped_by = Report(), None
    for number, (label, job) in enumerate(jobs.items(), 1):
        print(f"job {number} of {len(jobs)}: starting {label}", file=sys.stderr, flush=True)
        if stopped_by := _run(label, job, report):
            break
    print(report.table(), file=sys.stderr if flags.json == "-" else sys.stdout, flush=True)
    document = json.dumps(report.as_json(), indent=2)
    if to_file:
        try:
            Path(flags.json).write_text(document + "\n", encoding="utf-8")
        except OSError as error:
            parser.exit(2, f"could not write --json: {error}\n")
    elif flags.json:
        print(document)
    return 128 + stopped_by if stopped_by else int(not report.passed)


def _run(label: str, job: NodeCommands, report: Report) -> int | None:
    """Add a job's outcomes to `report`, and return the signal that stopped the job, if any."""
    with tempfile.NamedTemporaryFile("r", encoding="utf-8", prefix="dsa-check-") as file:
        job = job._replace(torchrun=[*job.torchrun, "--outcomes", file.name])
        ending = supervise(job, _GRACE_SECONDS, sys.stderr)
        lines = file.read().split("\n")[:-1]  # a killed rank may have left half a line
    for record in map(json.loads, lines):
        if isinstance(record, str):
            report.hardware.append(record)
        else:
            report.outcomes.append(Outcome(**record))
    if ending.stopped_by or ending.status:
        how = "was interrupted" if ending.stopped_by else f"ended with status {ending.status}"
        detail = f"the job {how}; its output is above the table"
        report.outcomes.append(Outcome(label, status=FAIL, detail=detail))
    return ending.stopped_by
