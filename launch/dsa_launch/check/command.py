"""`python -m dsa_launch check`: start the jobs, and report what their ranks found."""

import argparse
import json
import shlex
import sys
import tempfile
from pathlib import Path

from dsa_comm import SetupError, Topology
from dsa_launch import torchrun
from dsa_launch.check import plan as plans
from dsa_launch.check.report import FAIL, Outcome, Report
from dsa_launch.supervisor import supervise

_GRACE_SECONDS = 5.0


def main(argv: list[str]) -> int:
    parser = _parser()
    arguments = parser.parse_args(argv)
    try:
        plans.plan_of(arguments)
        jobs = _jobs(arguments)
    except SetupError as error:
        parser.error(str(error))
    if arguments.dry_run:
        print("\n".join(shlex.join(launch.torchrun) for _, launch in jobs))
        return 0
    to_file = arguments.json not in (None, "-")
    if to_file and (Path(arguments.json).is_dir() or not Path(arguments.json).parent.is_dir()):
        parser.error(f"--json must name a file in a folder that exists, got {arguments.json!r}")
    report, stopped_by = Report(), None
    for number, (label, launch) in enumerate(jobs, 1):
        print(f"job {number} of {len(jobs)}: starting {label}", file=sys.stderr, flush=True)
        if stopped_by := _run(label, launch, report):
            break
    print(report.table(), file=sys.stderr if arguments.json == "-" else sys.stdout, flush=True)
    document = json.dumps(report.as_json(), indent=2)
    if to_file:
        try:
            Path(arguments.json).write_text(document + "\n", encoding="utf-8")
        except OSError as error:
            parser.exit(2, f"could not write --json: {error}\n")
    elif arguments.json:
        print(document)
    return 128 + stopped_by if stopped_by else int(not report.passed)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m dsa_launch check",
        description="Run each usable backend, sync mode and transport, eager and captured, and "
        "compare every rank's result with the reference. Exits 1 on any mismatch.",
        allow_abbrev=False,
    )
    torchrun.add_arguments(parser)
    parser.add_argument(
        "--sweep",
        nargs="*",
        type=_split,
        metavar="TP,DP",
        help="check these splits; with none listed, every dp that divides --tp",
    )
    parser.add_argument(
        "--json",
        nargs="?",
        const="-",
        metavar="FILE",
        help="also write the report as JSON; with no FILE, to stdout, and the table to stderr",
    )
    plans.add_arguments(parser)
    return parser


def _split(text: str) -> tuple[int, int]:
    sizes = text.lower().replace("x", ",").split(",")
    if len(sizes) != 2 or not all(size.strip().isdecimal() for size in sizes):
        raise argparse.ArgumentTypeError(f"a split is TP,DP, such as 4,2; got {text!r}")
    return int(sizes[0]), int(sizes[1])


def _splits(arguments: argparse.Namespace) -> list[Topology]:
    if arguments.sweep is None:
        return [torchrun.split_of(arguments)]
    if arguments.dp is not None or bool(arguments.sweep) == (arguments.tp is not None):
        raise SetupError("use either --sweep TP,DP ... or --tp N --sweep, and no --dp")
    sizes = arguments.sweep
    if not sizes:
        tp = torchrun.split_of(arguments).tp
        sizes = [(tp, dp) for dp in range(1, tp + 1) if tp % dp == 0]
    return [torchrun.topology_for(tp, dp, arguments.replicas) for tp, dp in dict.fromkeys(sizes)]


def _jobs(arguments: argparse.Namespace) -> list[tuple[str, torchrun.NodeCommands]]:
    """Each job's label and commands. Splits with the same number of ranks share a job."""
    nodes = torchrun.nodes_of(arguments)
    by_size: dict[int, list[Topology]] = {}
    for split in _splits(arguments):
        by_size.setdefault(split.world_size, []).append(split)
    jobs = []
    for number, (size, splits) in enumerate(by_size.items()):
        program = ["-m", "dsa_launch.check.worker", *plans.as_flags(arguments)]
        program += ["--split", *(f"{split.tp},{split.dp}" for split in splits)]
        program += ["--writer", str(nodes.rank * size // nodes.count)]
        label = ", ".join(map(plans.split_label, splits))
        jobs.append((label, nodes.launch(size, program, number)))
    return jobs


def _run(label: str, launch: torchrun.NodeCommands, report: Report) -> int | None:
    """Add a job's outcomes to `report`, and return the signal that stopped it, if one did."""
    with tempfile.TemporaryDirectory(prefix="dsa-check-") as folder:
        outcomes = Path(folder, "outcomes.jsonl")
        outcomes.touch()
        command = [*launch.torchrun, "--outcomes", str(outcomes)]
        ending = supervise(launch._replace(torchrun=command), _GRACE_SECONDS, sys.stderr)
        lines = outcomes.read_text(encoding="utf-8").split("\n")[:-1]  # whole lines only
    for record in map(json.loads, lines):
        if "outcome" in record:
            report.outcomes.append(Outcome(**record["outcome"]))
        else:
            report.hardware.append(record["hardware"])
    if ending.stopped_by or ending.status:
        how = "was interrupted" if ending.stopped_by else f"ended with status {ending.status}"
        detail = f"the job {how}; its output is above the table"
        report.outcomes.append(Outcome(label, status=FAIL, detail=detail))
    return ending.stopped_by
