"""`Plan`: the backends, sync modes, transports and batch that a check covers."""

from dataclasses import dataclass

from dsa_comm import SetupError
from dsa_comm.numbers import positive_int
from dsa_comm.transports.registry import transport_names

CONTEXT_PARALLEL = "context-parallel"
SYNCS = ("broadcast", "sharded", "replicated", "auto", CONTEXT_PARALLEL)
_HEADS = (4, 8, 16, 32, 64)
_MOST_CONTEXT, _MOST_TOKENS, _MOST_ROWS = 1 << 24, 1 << 28, 1 << 16


def transports_to_check() -> tuple[str, ...]:
    """Every transport, from the plainest to the most preferred."""
    return transport_names()[::-1]


@dataclass(frozen=True)
class IndexerLoad:
    """A step on which to time the indexer: `batch` sequences of `context` tokens each.

    The last `query_rows` tokens of each sequence select, with `heads` index heads.
    """

    batch: int
    context: int
    query_rows: int = 1
    heads: int = 64

    def __post_init__(self) -> None:
        for name in ("batch", "context", "query_rows", "heads"):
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
        """The number of query tokens in the step."""
        return self.batch * self.query_rows

    def describe(self) -> str:
        """The step in words, as the report shows it."""
        rows = f", {self.query_rows:,} rows each" if self.query_rows > 1 else ""
        return f"{self.batch:,} x {self.context:,} tokens{rows}, {self.heads} heads"


@dataclass(frozen=True)
class Plan:
    """What to check: the `backends`, `syncs` and `transports`, on `[rows, cols]` scores.

    An empty tuple means all that are usable here, and one that you name must be usable. The default
    number of rows is prime, so that under `sharded` the ranks get unequal shares.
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
    """If given, the indexer is also timed on this step, in each sync mode."""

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
