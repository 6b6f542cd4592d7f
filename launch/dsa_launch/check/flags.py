"""The flags of `python -m dsa_launch check`. The launcher and each of its ranks parse them."""

import argparse
import re
from dataclasses import fields
from typing import Any

from dsa_comm import SetupError, Topology
from dsa_comm.numbers import positive_seconds
from dsa_comm.transports.registry import transport_class
from dsa_launch import torchrun
from dsa_launch.check.plan import SYNCS, IndexerLoad, Plan, transports_to_check
from dsa_launch.text import token_count


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m dsa_launch check",
        description="Run each usable backend, sync mode and transport, eagerly and in a CUDA "
        "graph, and compare every rank's result with the reference. Exits 1 on any mismatch.",
        allow_abbrev=False,
    )
    torchrun.add_arguments(parser)
    add, default = parser.add_argument, Plan()
    sweep = "check these splits; with none listed, every dp that divides --tp"
    add("--sweep", nargs="*", type=_split, metavar="TP,DP", help=sweep)
    report = "also write the report as JSON; with no FILE, to stdout, and the table to stderr"
    add("--json", nargs="?", const="-", metavar="FILE", help=report)
    add("--outcomes", help=argparse.SUPPRESS)  # the file in which the ranks report to the launcher

    add = parser.add_argument_group("what to check").add_argument
    several: dict[str, Any] = {"nargs": "+", "action": "extend", "default": []}
    add("--backend", "--dsa-topk-backend", help="top-k backends (every usable one)", **several)
    add("--sync", type=_spelling, choices=SYNCS, help="sync modes (all)", **several)
    ours = [name for name in transports_to_check() if not transport_class(name).needs_engine]
    add("--transport", type=_spelling, choices=ours, help="transports (all)", **several)
    add("--device", type=_spelling, choices=("auto", "cpu", "cuda"), default="auto")
    add("--rows", type=int, default=default.rows, help="rows of scores (%(default)s)")
    add("--cols", type=int, default=default.cols, help="length of the longest row (%(default)s)")
    add("--topk", type=int, default=default.k, help="k (%(default)s)")
    add("--repeats", type=int, default=default.repeats, help="timed calls per case (%(default)s)")
    add("--timeout", type=float, default=300.0, help="seconds a rank may stall (%(default)s)")
    modules = "import this on every rank first, to register a backend of your own"
    add("--import", dest="modules", action="append", default=[], metavar="MODULE", help=modules)

    add = parser.add_argument_group("time the indexer, to choose a sync mode").add_argument
    add("--batch", type=int, help="sequences in a step")
    add("--context", type=token_count, help="tokens per sequence, such as 131072, 128K or 1M")
    add("--query-rows", type=int, help="query tokens per sequence (1); more for drafts or prefill")
    add("--heads", type=int, help="the model's index heads (64)")
    return parser


def plan_of(flags: argparse.Namespace) -> Plan:
    positive_seconds("--timeout", flags.timeout)
    load = {each.name: getattr(flags, each.name) for each in fields(IndexerLoad)}
    load = {name: value for name, value in load.items() if value is not None}
    if load and not load.keys() >= {"batch", "context"}:
        raise SetupError("to time the indexer, pass both --batch and --context")
    named = flags.backend, flags.sync, flags.transport
    backends, syncs, transports = (tuple(dict.fromkeys(values)) for values in named)
    sizes = flags.rows, flags.cols, flags.topk, flags.repeats
    return Plan(backends, syncs, transports, *sizes, IndexerLoad(**load) if load else None)


def splits_of(flags: argparse.Namespace) -> dict[int, dict[str, Topology]]:
    """For each number of ranks, the splits to check, by their labels. One job runs them all."""
    if flags.sweep is not None and (
        flags.dp is not None or bool(flags.sweep) == (flags.tp is not None)
    ):
        raise SetupError("use either --sweep TP,DP ... or --tp N --sweep, and no --dp")
    sizes = flags.sweep or [(flags.tp, flags.dp)]
    if flags.sweep == []:
        tp = torchrun.topology_for(flags.tp, 1, flags.replicas).tp
        sizes = [(tp, dp) for dp in range(1, tp + 1) if tp % dp == 0]
    jobs: dict[int, dict[str, Topology]] = {}
    for split in (torchrun.topology_for(tp, dp, flags.replicas) for tp, dp in sizes):
        label = f"tp={split.tp} dp={split.dp}{'' if split.world_size == split.tp else ' replicas'}"
        jobs.setdefault(split.world_size, {})[label] = split
    return jobs


def _split(text: str) -> tuple[int, int]:
    if not (found := re.fullmatch(r"\s*(\d+)\s*[,xX]\s*(\d+)\s*", text)):
        raise argparse.ArgumentTypeError(f"a split is TP,DP, such as 4,2; got {text!r}")
    return int(found[1]), int(found[2])


def _spelling(text: str) -> str:
    return text.strip().lower().replace("_", "-")
