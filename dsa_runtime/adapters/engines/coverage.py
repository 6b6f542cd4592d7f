"""What a plug-in does for each indexer of a loaded model, and how start-up says so."""

import functools
import logging
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from enum import Enum
from typing import Any, NamedTuple

from torch import nn

from dsa_runtime.adapters.finding import engine_version
from dsa_runtime.errors import UnavailableError

_INDEXER_NAME = re.compile(r"Index(er|Pool)$")
_log = logging.getLogger(__name__)


class Reach(Enum):
    SCORES = "we score and select"
    SELECTS = "the engine scores and we select"
    NOTHING = "the engine scores and selects"


class Verdict(NamedTuple):
    """For one layer's indexer."""

    reach: Reach
    why: str = ""
    """Why we do no more."""
    notes: tuple[str, ...] = ()
    """The engine's kernels that we switch off, and steps that it keeps all the same."""
    broadcasts: bool = False
    """Rank 0's selection can be sent to the others, though the engine scores."""
    heads: int = 0
    """Of a layer that we score, like the next two."""
    k: int = 0
    forces_tokens: bool = False


Judge = Callable[[Any], Verdict]
Verdicts = Sequence[tuple[str, Verdict]]
"""Each with the name of the layer's class."""


def selecting(why: str, attach: Callable[[], None], *notes: str) -> Judge:
    """For an indexer with top-k kernels of its own, which `attach` replaces if a model has it."""

    @functools.cache
    def verdict() -> Verdict:
        try:
            attach()
        except UnavailableError as error:
            return Verdict(Reach.NOTHING, str(error))
        return Verdict(Reach.SELECTS, why, notes)

    return lambda _: verdict()


def judge_model(model: nn.Module, judges: Mapping[str, Judge]) -> Verdicts:
    """Judge each module whose class, or a base of it, `judges` has by its dotted name.

    Any other module that is named like an indexer stays the engine's.
    """
    return list(_judge(model, judges, set()))


def _judge(
    module: nn.Module, judges: Mapping[str, Judge], seen: set[nn.Module]
) -> Iterator[tuple[str, Verdict]]:
    if module in seen:
        return
    seen.add(module)
    name = type(module).__name__
    for kind in type(module).__mro__:
        if judge := judges.get(f"{kind.__module__}.{kind.__name__}"):
            yield name, judge(module)
            return
    inside = [each for child in module.children() for each in _judge(child, judges, seen)]
    if not inside and _INDEXER_NAME.search(name) and any(module.children()):
        yield name, Verdict(Reach.NOTHING, "we have no hook in this indexer")
    yield from inside


def report(
    distribution: str, model: nn.Module, verdicts: Verdicts, sync: str, *, needed: bool
) -> None:
    """Log the verdicts, as warnings, which are all that every engine shows.

    Args:
        sync: the mode that was asked for; "replicated" in a group of one.
        needed: raise `UnavailableError` if we cover nothing.
    """
    lines = []
    for (name, verdict), layers in Counter(verdicts).items():
        why = f" ({verdict.why})" if verdict.why else ""
        lines.append(f"{name} in {layers} layer{'s' * (layers > 1)}: {verdict.reach.value}{why}")
        lines += (f"  {note}" for note in (*verdict.notes, *_about_sync(verdict, sync)))
    where = f"{type(model).__name__} in {engine_version(distribution)}"
    listed = "".join(f"\n  {line}" for line in lines or ["it has no indexer"])
    if any(verdict.reach is not Reach.NOTHING for _, verdict in verdicts):
        _log.warning("dsa-runtime covers %s:%s", where, listed)
    elif needed:
        raise UnavailableError(
            f"DSA_RUNTIME_PLUGIN is 'strict', but dsa-runtime covers nothing of {where}:{listed}"
        )
    else:
        _log.warning("dsa-runtime covers nothing of %s:%s", where, listed)


def _about_sync(verdict: Verdict, sync: str) -> Iterator[str]:
    if sync == "replicated" or verdict.reach is Reach.NOTHING:
        return
    if verdict.reach is Reach.SCORES:
        yield "the ranks divide the work" if sync == "sharded" else "only rank 0 scores"
    elif sync == "broadcast" and verdict.broadcasts:
        yield "every rank scores, and takes rank 0's selection"
    else:
        yield f"sync is {sync!r}, but here it is replicated: every rank selects for itself"
