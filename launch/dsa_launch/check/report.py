"""The outcome of a check, as a table and as JSON."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from dsa_launch.text import format_table

PASS, FAIL, SKIP = "pass", "fail", "skip"
INDEXER = "native indexer"
"""In place of a backend's name, for a case that times the indexer."""
_FORMAT_VERSION = 1
_HEADINGS = ("split", "backend", "sync", "transport", "execution", "result", "median us")


@dataclass(frozen=True)
class Outcome:
    """The result of one case: a backend, sync mode and transport, run eagerly or captured.

    `status` is "pass", "fail" or "skip", and `detail` gives the reason for the last two.
    `microseconds` is the median time of a whole call on the slowest rank.
    """

    split: str
    backend: str = "-"
    sync: str = "-"
    transport: str = "-"
    execution: str = "-"
    status: str = PASS
    microseconds: float | None = None
    detail: str = ""

    @property
    def case(self) -> tuple[str, ...]:
        """The split, backend, sync mode, transport and execution. "-" means that none applies."""
        return self.split, self.backend, self.sync, self.transport, self.execution

    @property
    def name(self) -> str:
        """The case in one line."""
        return " ".join(part for part in self.case if part != "-")


def worst(outcomes: Sequence[Outcome]) -> Outcome:
    """Merge the outcomes that several ranks found for one case: a failure, else the slowest."""
    for status in (FAIL, SKIP):
        if details := [each.detail for each in outcomes if each.status == status]:
            detail = "; ".join(dict.fromkeys(details))
            return replace(outcomes[0], status=status, microseconds=None, detail=detail)
    return max(outcomes, key=lambda each: each.microseconds or 0)


@dataclass
class Report:
    """The `outcomes` of a check, one for each case."""

    outcomes: list[Outcome] = field(default_factory=list)
    hardware: list[str] = field(default_factory=list)
    """For each split, what it ran on."""

    @property
    def passed(self) -> bool:
        """True if at least one case passed and none failed."""
        statuses = {outcome.status for outcome in self.outcomes}
        return FAIL not in statuses and PASS in statuses

    @property
    def fastest_syncs(self) -> dict[str, str]:
        """For each split in which the indexer was timed in several modes, the one to pick."""
        return {split: timed[0].sync for split, timed in self._indexer_times().items()}

    def table(self) -> str:
        """The text that `python -m dsa_launch check` prints."""
        rows: list[tuple[str, ...]] = [_HEADINGS]
        for each in self._having(PASS, FAIL):
            time = "-" if each.microseconds is None else f"{each.microseconds:,.1f}"
            rows.append((*each.case, "FAIL" if each.status == FAIL else PASS, time))
        notes = [f"FAIL {each.name}: {each.detail}" for each in self._having(FAIL)]
        notes += dict.fromkeys(f"skipped: {each.detail}" for each in self._having(SKIP))
        notes += map(_advice, self._indexer_times().values())
        passed, failed, skipped = (len(self._having(status)) for status in (PASS, FAIL, SKIP))
        result = "PASSED" if self.passed else "FAILED"
        summary = f"{result}: {passed} passed, {failed} failed, {skipped} skipped"
        return "\n".join(
            [format_table(rows, numbers_last=True), "", *self.hardware, *notes, summary]
        )

    def as_json(self) -> dict[str, Any]:
        """The document that `--json` writes."""
        return {
            "version": _FORMAT_VERSION,
            "passed": self.passed,
            "hardware": self.hardware,
            "cases": [asdict(outcome) for outcome in self.outcomes],
            "fastest_syncs": self.fastest_syncs,
        }

    @classmethod
    def from_json(cls, document: dict[str, Any]) -> "Report":
        """The inverse of `as_json`."""
        return cls([Outcome(**case) for case in document["cases"]], document["hardware"])

    def _indexer_times(self) -> dict[str, list[Outcome]]:
        """For each split with several timed sync modes, their outcomes, fastest first."""
        timed: dict[str, list[Outcome]] = {}
        for each in self._having(PASS):
            if each.backend == INDEXER:
                timed.setdefault(each.split, []).append(each)
        return {
            split: sorted(cases, key=lambda each: each.microseconds or 0)
            for split, cases in timed.items()
            if len(cases) > 1
        }

    def _having(self, *statuses: str) -> list[Outcome]:
        return [outcome for outcome in self.outcomes if outcome.status in statuses]


def _advice(timed: list[Outcome]) -> str:
    best, *others = timed
    against = ", ".join(f"{each.sync} {each.microseconds:,.1f}" for each in others)
    advice = (
        f"{best.split}: for the indexer at {best.detail}, pick --sync {best.sync} "
        f"({best.microseconds:,.1f} us a call; {against})"
    )
    agreeing = [each.sync for each in timed if each.sync in ("broadcast", "sharded")]
    if agreeing and best.sync != agreeing[0]:
        advice += f"; or {agreeing[0]}, if the ranks' queries and keys may differ in a bit"
    return advice
