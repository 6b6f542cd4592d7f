"""What a plug-in does for each indexer of a loaded model, and the start-up report that says so."""

import logging
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from enum import Enum
from typing import Any, NamedTuple

import torch
from torch import nn

from dsa_runtime.adapters.finding import engine_version
from dsa_runtime.errors import UnavailableError

HOPPER = 9, 0
"""The compute capability of the only GPUs that the tests have run on."""
UNREAD_KEYS = "our scorer does not read its pooled keys"

_INDEXER_NAME = re.compile(r"Index(er|Pool)$")
_log = logging.getLogger(__name__)


class OurRole(Enum):
    """How much of a layer's indexer the plug-in runs."""

    SCORES = "we score and select"
    SELECTS = "the engine scores and we select"
    NOTHING = "the engine scores and selects"


class LayerCoverage(NamedTuple):
    """What the plug-in does for one layer's indexer."""

    role: OurRole
    why: str = ""
    """Why the plug-in does no more than `role`."""
    notes: tuple[str, ...] = ()
    """The engine's kernels that we switch off."""
    broadcasts: bool = False
    """Whether rank 0's selection can be broadcast even if the engine scores."""
    heads: int = 0
    """The indexer's head count; 0 unless we score this layer."""
    k: int = 0
    """How many keys a row selects; 0 unless we score this layer."""
    forces_tokens: bool = False
    """Whether the layer always selects a row's first or last tokens."""
    exceptions: tuple[str, ...] = ()
    """The kinds of step in which the engine selects in spite of `role`."""
    number: int | None = None
    """The layer's number, if our hooks can tell this layer's calls from those of other layers."""


Rule = Callable[[Any], LayerCoverage]
"""Gives the coverage of an indexer module of one class."""
ModelCoverage = Sequence[tuple[str, LayerCoverage]]
"""The class name and the coverage of each of a model's indexer modules."""
Covering = Callable[[nn.Module, Any, torch.device], ModelCoverage]
"""Takes a model, SGLang's attention backend or vLLM's config, and the device."""


def find_coverage(model: nn.Module, rules: Mapping[str, Rule]) -> ModelCoverage:
    """Apply to each module the rule for its class or a base class. `rules` has dotted class names.

    A module that has no rule but is named like an indexer is listed as left to the engine.
    """
    return list(_walk(model, rules, set()))


def _walk(
    module: nn.Module, rules: Mapping[str, Rule], seen: set[nn.Module]
) -> Iterator[tuple[str, LayerCoverage]]:
    if module in seen:
        return
    seen.add(module)
    name = type(module).__name__
    for kind in type(module).__mro__:
        if rule := rules.get(f"{kind.__module__}.{kind.__name__}"):
            yield name, rule(module)
            return
    inside = [each for child in module.children() for each in _walk(child, rules, seen)]
    if not inside and _INDEXER_NAME.search(name) and any(module.children()):
        yield name, LayerCoverage(OurRole.NOTHING, "we have no hook in this indexer")
    yield from inside


def report(
    distribution: str,
    model: nn.Module,
    coverage: ModelCoverage,
    sync: str,
    device: torch.device,
    *,
    strict: bool,
) -> None:
    """Log the coverage as a warning, because both engines hide other packages' lower levels.

    Args:
        sync: the sync mode in effect, which is "replicated" in a TP group of one rank.
        strict: raise `UnavailableError` unless every selection of the model is ours.
    """
    lines, kinds = [], Counter((name, layer._replace(number=None)) for name, layer in coverage)
    for (name, layer), count in kinds.items():
        why = f" ({layer.why})" if layer.why else ""
        lines.append(f"{name} in {count} layer{'s' * (count > 1)}: {layer.role.value}{why}")
        kept = (f"the engine still selects in {each}" for each in layer.exceptions)
        lines += (f"  {note}" for note in (*layer.notes, *kept, *_about_sync(layer, sync)))
    ours = [layer for _, layer in coverage if layer.role is not OurRole.NOTHING]
    if (
        ours
        and device.type == "cuda"
        and (arch := torch.cuda.get_device_capability(device)) != HOPPER
    ):
        lines.append(
            f"dsa-runtime has never run on an sm_{arch[0]}{arch[1]} GPU like this one; "
            "DSA_RUNTIME_VERIFY=100 compares our selections with the engine's"
        )
    whole = len(ours) == len(coverage) and not any(layer.exceptions for layer in ours)
    extent = "nothing of " if not ours else "" if whole else "part of "
    listed = "".join(f"\n  {line}" for line in lines or ["it has no indexer"])
    text = f"covers {extent}{type(model).__name__} in {engine_version(distribution)}:{listed}"
    if strict and extent:
        raise UnavailableError(f"DSA_RUNTIME_PLUGIN is 'strict', but dsa-runtime {text}")
    _log.warning("dsa-runtime %s", text)


def _about_sync(layer: LayerCoverage, sync: str) -> Iterator[str]:
    if sync == "replicated" or layer.role is OurRole.NOTHING:
        return
    if sync == "auto":  # the default, so where the engine scores there is nothing to warn of
        if layer.role is OurRole.SCORES:
            yield "the ranks divide the work in the steps where that pays"
    elif layer.role is OurRole.SCORES:
        yield "the ranks divide the work" if sync == "sharded" else "only rank 0 scores"
    elif sync == "broadcast" and layer.broadcasts:
        yield "every rank scores, and takes rank 0's selection"
    else:
        yield f"sync is {sync!r}, but here it is replicated: every rank selects for itself"
