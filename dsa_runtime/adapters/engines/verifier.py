"""Compares our selections with the engine's own, for `DSA_RUNTIME_VERIFY` and start-up trials.

Both selections are compared as sets, in whatever form the engine's attention takes them. Every
comparison waits for the GPU.
"""

import logging
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from dsa_runtime.adapters.engines.metrics import metric

ROUNDING = 1e-5
"""Two scorers may order keys differently within this share of a row's largest score."""

_log = logging.getLogger(__name__)


class ComparedRows(NamedTuple):
    """Rows that we selected for, and their scores, which tell rounding from a real difference."""

    rows: range
    """Their places in the result that is compared."""
    k: int
    scores: Callable[[int], Tensor]
    """The scores in one row's window. The row counts from `rows.start`."""
    keep_first: int = 0
    keep_last: int = 0

    def near_ties(self, row: int) -> int:
        """How many keys other than the k-th best could take its place through rounding."""
        scores = self.scores(row - self.rows.start).float()
        scores = scores[self.keep_first : max(len(scores) - self.keep_last, 0)]
        free = self.k - self.keep_first - self.keep_last
        if not 0 < free < len(scores):
            return 0
        kth, largest = scores.topk(free).values[-1], scores.nan_to_num(0, 0, 0).abs().max()
        return int((((scores - kth).abs() <= ROUNDING * largest) | (scores == kth)).sum()) - 1


class Verifier:
    """Compares in every `every`-th eager step, or never if that is 0."""

    def __init__(self, every: int) -> None:
        self.every = every
        self.labels: dict[str, str] = {}
        self.noted: list[ComparedRows] | None = None
        """While our side of a comparison runs, each of its selections is appended here."""
        self.bypassing = False
        """While the engine's side runs, our patches call the engine's own functions."""
        self._trial: list[str | None] | None = None  # the first difference of each comparison
        self._in_step = self._comparing = False
        self._eager_steps, self._step_is_counted = 0, False
        self._logged: set[str] = set()

    def step(self, run: Callable[[], Any]) -> Any:
        """Run one forward pass of the target model. No hook compares outside of one."""
        self._in_step, self._step_is_counted = True, False
        try:
            return run()
        finally:
            self._in_step = False

    def is_due(self) -> bool:
        """Whether a hook that runs now should compare. All ranks of a TP group agree."""
        if self._comparing or not (self._in_step or self._trial is not None):
            return False
        if self._trial is not None:
            return True
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            return False
        if not self._step_is_counted:  # a step that only replays a graph never gets here
            self._eager_steps, self._step_is_counted = self._eager_steps + 1, True
        return self._eager_steps % self.every == 0

    def against_engine(
        self,
        where: str,
        ours: Callable[[], Tensor],
        theirs: Callable[[], Tensor],
        *,
        is_topk: bool = False,
    ) -> Tensor:
        """Run both, which may write into one buffer, and return our result."""
        noted: list[ComparedRows] = []
        self._comparing, self.noted = True, noted
        try:
            result = ours()
            mine, self.noted = result.clone(), None
            # A scorer's trial keeps our top-k, which has passed a trial of its own.
            self.bypassing = is_topk or self._trial is None
            differences = _differences(mine, theirs(), noted)
            result.copy_(mine)
        finally:
            self._comparing, self.noted, self.bypassing = False, None, False
        if rows := sum(len(each.rows) for each in noted):
            self._count("engine", where, rows, differences)
        return result

    def across_ranks(self, layer: int, result: Tensor, group: Any) -> None:
        """A collective on the engine's TP `group`, whose ranks should all hold `result`."""
        if self._trial is not None or group.world_size == 1:
            return
        weights = torch.arange(1, result.shape[1] + 1, device=result.device) ** 3 % 1_000_003
        digests = gathered((result * weights).sum(1), group)
        differences = [
            f"row {row} on rank {int((digests[:, row] != digests[0, row]).int().argmax())} "
            "of the TP group is not rank 0's"
            for row in (digests != digests[0]).any(0).nonzero()[:, 0].tolist()
        ]
        self._count("ranks", f"layer {layer}", len(result), differences)

    def trial(self, steps: Callable[[], Iterable[str]]) -> str | None:
        """Why a start-up trial failed, or None. `steps` runs each step, then yields its name."""
        found: list[str | None] = []
        self._trial, name = found, None
        try:
            with torch.no_grad():
                for name in steps():
                    if not found:
                        return f"in the trial's {name} step, the engine did not call our hook"
                    if first := next(filter(None, found), None):
                        return f"in the trial's {name} step, {first}"
                    found.clear()
        except Exception as error:  # an engine that we do not know can raise anything
            _log.debug("dsa-runtime: a start-up trial raised", exc_info=True)
            after = f" after its {name} step" if name else ""
            return f"the trial could not be run{after} ({type(error).__name__}: {error})"
        finally:
            self._trial = None
        return None

    def _count(self, against: str, where: str, rows: int, differences: list[str]) -> None:
        if self._trial is not None:
            self._trial.append(next(iter(differences), None))
            return
        metric("verified_rows", against=against, **self.labels).add(rows)
        metric("differing_rows", against=against, **self.labels).add(len(differences))
        if differences and against not in self._logged:
            self._logged.add(against)
            _log.warning(
                "dsa-runtime: DSA_RUNTIME_VERIFY found a difference in eager step %d, %s: %s. "
                "%d of %d rows differ there; dsa_runtime_differing_rows_total counts later ones",
                *(self._eager_steps, where, differences[0], len(differences), rows),
            )


def gathered(values: Tensor, group: Any) -> Tensor:
    """Each rank's `values`, stacked, exchanged on the host over one of the engine's groups."""
    parts = [values.cpu().clone() for _ in range(group.world_size)]
    if group.world_size > 1:
        dist.all_gather(parts, values.cpu(), group.cpu_group)
    return torch.stack(parts)


def _differences(mine: Tensor, theirs: Tensor, noted: list[ComparedRows]) -> list[str]:
    """A description of each noted row in which the sets differ by more than rounding."""
    if mine.shape != theirs.shape:
        return [f"our result has shape {list(mine.shape)}, and the engine's {list(theirs.shape)}"]
    found = []
    for part in noted:
        rows = slice(part.rows.start, part.rows.stop)
        unequal = (mine[rows].sort().values != theirs[rows].sort().values).any(1)
        for row in (unequal.nonzero()[:, 0] + rows.start).tolist():
            ours, engines = ([x for x in each[row].tolist() if x != -1] for each in (mine, theirs))
            only_ours, only_engines = set(ours) - set(engines), set(engines) - set(ours)
            # A pooled key is expanded to several entries.
            allowed = part.near_ties(row) * (mine.shape[1] // part.k)
            if len(ours) != len(engines) or max(len(only_ours), len(only_engines)) > allowed:
                found.append(
                    f"row {row} has {len(ours)} entries from us and {len(engines)} from the "
                    f"engine; {len(only_ours)} are only ours {sorted(only_ours)[:4]}, and "
                    f"{len(only_engines)} only the engine's {sorted(only_engines)[:4]}"
                )
    return found
