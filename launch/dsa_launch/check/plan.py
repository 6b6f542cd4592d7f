"""`Plan`: the backends, sync modes, transports and batch that a check covers, and its flags."""

import argparse
import re
from dataclasses import dataclass
from typing import Any

from dsa_comm import SetupError, Topology
from dsa_comm.numbers import positive_int, positive_seconds
from dsa_comm.transports.registry import transport_class, transport_names

CONTEXT_PARALLEL = "context-parallel"
SYNCS = ("broadcast", "sharded", "replicated", CONTEXT_PARALLEL)
_HEADS = (4, 8, 16, 32, 64)
_MOST_CONTEXT, _MOST_TOKENS, _MOST_ROWS = 1 << 24, 1 << 28, 1 << 16
_INDEXER_FLAGS = "batch", "context", "query_rows", "heads"


def transports_to_check() -> tuple[str, ...]:
    """Every transport, from the plainest to the most preferred."""
    return transport_names()[::-1]


@dataclass(frozen=True)
class IndexerLoad:
    """`batch` sequences of `context` tokens, of which the last `query_rows` each select."""

    batch: int
    context: int
    query_rows: int = 1
    heads: int = 64

    def __post_init__(self) -> None:
        for name in _INDEXER_FLAGS:
            object.__setattr__(self, name, positive_int(name, getattr(self, name)))
        if self.heads not in _HEADS:
            raise SetupError(f"heads must be one of {_HEADS}, got {self.heads}")
        if self.query_rows > self.context:
            raise SetupError(f"query_rows={self.query_rows} is more than context={self.context}")
        for name, value, most in (
            ("context", self.context, _MOST_CONTEXT),
            ("batch x context", self.batch * self.context, _MOST_TOKENS),
            ("batch x query_rows", self.rows, _MOST_ROWS),
        ):
            if value > most:
                raise SetupError(f"{name} must be at most {most}, got {value}")

    @property
    def rows(self) -> int:
        return self.batch * self.query_rows

    def describe(self) -> str:
        rows = f", {self.query_rows:,} rows each" if self.query_rows > 1 else ""
        return f"{self.batch:,} x {self.context:,} tokens{rows}, {self.heads} heads"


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
    indexer: IndexerLoad | None = None
    """If given, the indexer is also timed on this, in each sync mode."""

    def __post_init__(self) -> None:
        for name, known in (("syncs", SYNCS), ("transports", transports_to_check())):
            if unknown := [value for value in getattr(self, name) if value not in known]:
                raise SetupError(f"{name} must be among {', '.join(known)}, got {unknown[0]!r}")
        for name in ("rows", "cols", "k", "repeats"):
            object.__setattr__(self, name, positive_int(name, getattr(self, name)))
        if not isinstance(self.indexer, IndexerLoad | None):
            raise SetupError(f"indexer must be an IndexerLoad or None, got {self.indexer!r}")
        if self.cols <= self.k:
            raise SetupError(
                f"cols={self.cols} must be above k={self.k}, or every position is selected "
                "whatever the scores and the check proves nothing"
            )
        if self.indexer is not None and self.indexer.context <= self.k:
            raise SetupError(
                f"context={self.indexer.context} must be above k={self.k}, or every token is "
                "selected without scoring and there is nothing to time"
            )
        if self.indexer is not None and self.syncs == (CONTEXT_PARALLEL,):
            raise SetupError(
                f"{CONTEXT_PARALLEL} is not a sync mode in which the indexer is timed; "
                "name another as well, or none"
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
    add = parser.add_argument_group(
        "time the indexer, and say which sync mode to pick"
    ).add_argument
    add("--batch", type=int, help="sequences in a step")
    add("--context", type=_tokens, help="tokens in each, such as 131072, 128K or 1M")
    add(
        "--query-rows",
        type=int,
        help="rows of each: 1 for decode (default), more for drafts or prefill",
    )
    add("--heads", type=int, help="the model's index heads (64)")


def plan_of(arguments: argparse.Namespace) -> Plan:
    positive_seconds("--timeout", arguments.timeout)
    named = (arguments.backend, arguments.sync, arguments.transport)
    backends, syncs, transports = (tuple(dict.fromkeys(values)) for values in named)
    sizes = arguments.rows, arguments.cols, arguments.topk, arguments.repeats
    return Plan(backends, syncs, transports, *sizes, _indexer_load(arguments))


def _indexer_load(arguments: argparse.Namespace) -> IndexerLoad | None:
    given = {name: n for name in _INDEXER_FLAGS if (n := getattr(arguments, name)) is not None}
    if given and not given.keys() >= {"batch", "context"}:
        raise SetupError("to time the indexer, pass both --batch and --context")
    return IndexerLoad(**given) if given else None


def as_flags(arguments: argparse.Namespace) -> list[str]:
    """The inverse of `add_arguments`."""
    flags = []
    for name in ("backend", "sync", "transport"):
        if values := getattr(arguments, name):
            flags += [f"--{name}", *values]
    for name in ("device", "rows", "cols", "topk", "repeats", "timeout", *_INDEXER_FLAGS):
        if (value := getattr(arguments, name)) is not None:
            flags += [f"--{name.replace('_', '-')}", str(value)]
    for module in arguments.modules:
        flags += ["--import", module]
    return flags


def split_label(split: Topology) -> str:
    replicas = " replicas" if split.world_size != split.tp else ""
    return f"tp={split.tp} dp={split.dp}{replicas}"


def _tokens(text: str) -> int:
    if not (found := re.fullmatch(r"(\d{1,3}(?:[,_]\d{3})+|\d+) ?([km]?)", text.strip().lower())):
        raise argparse.ArgumentTypeError(f"expected a number such as 131072 or 128K, got {text!r}")
    return int(found[1].replace(",", "")) << {"": 0, "k": 10, "m": 20}[found[2]]


def _spelling(text: str) -> str:
    return text.strip().lower().replace("_", "-")
