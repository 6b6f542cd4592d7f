"""`Plan`: the backends, sync modes, transports and batch that a check covers, and its flags."""

import argparse
from dataclasses import dataclass
from typing import Any

from dsa_comm import SetupError, Topology
from dsa_comm.numbers import positive_int, positive_seconds
from dsa_comm.transports.registry import transport_class, transport_names

CONTEXT_PARALLEL = "context-parallel"
SYNCS = ("broadcast", "sharded", "replicated", CONTEXT_PARALLEL)


def transports_to_check() -> tuple[str, ...]:
    """Every transport, from the plainest to the most preferred."""
    return transport_names()[::-1]


@dataclass(frozen=True)
class Plan:
    """What to check. An empty tuple means all that are usable here; a named one must be usable.

    The default batch leaves some ranks a row short under `sharded`, for any group size below 13.
    """

    backends: tuple[str, ...] = ()
    syncs: tuple[str, ...] = ()
    transports: tuple[str, ...] = ()
    rows: int = 13
    cols: int = 8192
    k: int = 2048
    repeats: int = 5
    """Timed calls in each case; the median is reported."""

    def __post_init__(self) -> None:
        for name, known in (("syncs", SYNCS), ("transports", transports_to_check())):
            if unknown := [value for value in getattr(self, name) if value not in known]:
                raise SetupError(f"{name} must be among {', '.join(known)}, got {unknown[0]!r}")
        for name in ("rows", "cols", "k", "repeats"):
            object.__setattr__(self, name, positive_int(name, getattr(self, name)))
        if self.cols <= self.k:
            raise SetupError(
                f"cols={self.cols} must be above k={self.k}, or every position is selected "
                "whatever the scores and the check proves nothing"
            )


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """The flags that the launcher takes and hands to each rank."""
    add, default = parser.add_argument_group("what to check").add_argument, Plan()
    several: dict[str, Any] = {"nargs": "+", "action": "extend", "default": []}
    add("--backend", "--dsa-topk-backend", help="default: every usable one", **several)
    add("--sync", type=_spelling, choices=SYNCS, help="default: all", **several)
    ours = [name for name in transports_to_check() if not transport_class(name).needs_engine]
    add("--transport", type=_spelling, choices=ours, help="default: all", **several)
    add("--device", type=_spelling, choices=("auto", "cpu", "cuda"), default="auto")
    add("--rows", type=int, default=default.rows, help="rows of the batch (%(default)s)")
    add("--cols", type=int, default=default.cols, help="length of the longest row (%(default)s)")
    add("--topk", type=int, default=default.k, help="k (%(default)s)")
    add("--repeats", type=int, default=default.repeats, help="timed calls a case (%(default)s)")
    add("--timeout", type=float, default=300.0, help="seconds a rank may stall (%(default)s)")
    add(
        "--import",
        dest="modules",
        action="append",
        default=[],
        metavar="MODULE",
        help="import this on every rank first, to register a backend of your own",
    )


def plan_of(arguments: argparse.Namespace) -> Plan:
    positive_seconds("--timeout", arguments.timeout)
    named = (arguments.backend, arguments.sync, arguments.transport)
    backends, syncs, transports = (tuple(dict.fromkeys(values)) for values in named)
    sizes = arguments.rows, arguments.cols, arguments.topk, arguments.repeats
    return Plan(backends, syncs, transports, *sizes)


def as_flags(arguments: argparse.Namespace) -> list[str]:
    """The inverse of `add_arguments`."""
    flags = []
    for name in ("backend", "sync", "transport"):
        if values := getattr(arguments, name):
            flags += [f"--{name}", *values]
    for name in ("device", "rows", "cols", "topk", "repeats", "timeout"):
        flags += [f"--{name}", str(getattr(arguments, name))]
    for module in arguments.modules:
        flags += ["--import", module]
    return flags


def split_label(split: Topology) -> str:
    replicas = " replicas" if split.world_size != split.tp else ""
    return f"tp={split.tp} dp={split.dp}{replicas}"


def _spelling(text: str) -> str:
    return text.strip().lower().replace("_", "-")
