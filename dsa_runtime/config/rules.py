"""What a config must satisfy before a group forms, as one table of rules."""

import dataclasses
import logging
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from dsa_comm import SetupError, Topology
from dsa_comm.topology import name_ranks, ranks_by_value
from dsa_comm.transports.registry import AUTO, needs_cuda, transport_names
from dsa_runtime.config.capabilities import Capabilities, Declaring
from dsa_runtime.config.limits import MAX_K, TIE_BREAKS
from dsa_runtime.config.settings import (
    DEVICES,
    PHASES,
    SYNC_MODES,
    KernelConfig,
    RuntimeConfig,
    as_config,
    refusal,
)
from dsa_runtime.config.spelling import not_among
from dsa_runtime.errors import UnavailableError
from dsa_runtime.version import __version__

_BACKEND_SETTINGS = ("backend", *(f"{phase}_backend" for phase in PHASES))
_RANGES = {"tp": (1, None), "dp": (1, None), "audit_every": (0, None), "topk": (1, MAX_K)}
_PER_RANK_SETTINGS = ("device", "kernels")

Registered = Mapping[str, Declaring]
"""The backends that there are, by name."""

_log = logging.getLogger(__name__)


class _Start(NamedTuple):
    """What the rules judge. `backends` holds each known backend that is chosen, by its label."""

    config: RuntimeConfig
    registered: Registered
    world_size: int | None
    on_cpu: bool
    backends: dict[str, tuple[str, Capabilities]]


def _names_are_known(start: _Start) -> Iterator[str]:
    choices = {
        **dict.fromkeys(_BACKEND_SETTINGS, tuple(start.registered)),
        "sync": SYNC_MODES,
        "transport": (AUTO, *transport_names()),
        "tie_break": TIE_BREAKS,
        "flashinfer_tie_break": TIE_BREAKS,
    }
    for setting, names in choices.items():
        value = getattr(start.config, setting)
        if value not in names and not _left_unset(setting, value):
            yield not_among(setting, value, names)
    device = start.config.device
    if not (isinstance(device, str) and re.fullmatch("auto|cpu|cuda(:[0-9]+)?", device)):
        yield not_among("device", device, DEVICES)


def _values_are_in_range(start: _Start) -> Iterator[str]:
    config = start.config
    for setting, (least, most) in _RANGES.items():
        value = getattr(config, setting)
        if not (_in_range(setting, value) or _left_unset(setting, value)):
            limits = f"from {least} to {most}" if most else f"of at least {least}"
            yield f"{setting} must be an int {limits}, got {value!r}"
    if type(config.timeout) not in (int, float) or not 0 < config.timeout < math.inf:
        yield f"timeout must be a positive number of seconds, got {config.timeout!r}"
    for each in dataclasses.fields(config):
        value = getattr(config, each.name)
        if isinstance(each.default, bool) and not isinstance(value, bool):
            yield f"{each.name} must be True or False, got {value!r}"
    if not isinstance(config.kernels, KernelConfig):
        yield f"kernels must be a KernelConfig, got {config.kernels!r}"


def _split_fits_the_job(start: _Start) -> Iterator[str]:
    tp, dp = start.config.tp, start.config.dp
    if start.world_size is not None and _in_range("tp", tp) and _in_range("dp", dp):
        try:
            Topology(start.world_size, tp, dp)
        except SetupError as error:
            yield str(error)


def _backends_run_on_the_device(start: _Start) -> Iterator[str]:
    kind = "cpu" if start.on_cpu else "cuda"
    for label, (name, able) in start.backends.items():
        if kind not in able.devices:
            problem = f"{label} {able.lacks_device(kind)}: change device, or use 'native'"
            try:
                start.registered[name].load()
            except UnavailableError as error:
                problem += f". Also, {error}"
            yield problem


def _transport_runs_on_the_device(start: _Start) -> Iterator[str]:
    name = start.config.transport
    if start.on_cpu and name in transport_names() and needs_cuda(name):
        yield f"transport {name!r} needs CUDA, but the device is cpu; use 'auto'"


def _backends_have_k(start: _Start) -> Iterator[str]:
    k = start.config.topk
    for label, (_, able) in start.backends.items():
        if k is not None and _in_range("topk", k) and k not in able.k:
            yield f"{label} {able.lacks_k(k)}: change topk, or use 'native'"


def _backends_honour_the_tie_break(start: _Start) -> Iterator[str]:
    wanted, theirs = start.config.tie_break, start.config.flashinfer_tie_break
    if wanted not in TIE_BREAKS:
        return
    for label, (name, able) in start.backends.items():
        if wanted not in able.tie_breaks:
            yield f"{label} cannot honour tie_break={wanted!r}: leave it unset, or use 'native'"
        elif name == "flashinfer" and theirs in TIE_BREAKS and theirs != wanted:
            yield f"tie_break={wanted!r} contradicts flashinfer_tie_break={theirs!r}: set only one"


def _replicas_agree(start: _Start) -> Iterator[str]:
    if not start.config.allow_drift:
        yield from _drift(start)


_RULES: tuple[Callable[[_Start], Iterator[str]], ...] = (
    _names_are_known,
    _values_are_in_range,
    _split_fits_the_job,
    _backends_run_on_the_device,
    _transport_runs_on_the_device,
    _backends_have_k,
    _backends_honour_the_tie_break,
    _replicas_agree,
)


def violations(
    config: RuntimeConfig,
    registered: Registered,
    world_size: int | None = None,
    device_type: str | None = None,
) -> list[str]:
    """Everything that is wrong with `config`, each with its remedy.

    Args:
        world_size: the job that `tp` and `dp` split. None: a group is given, so they are unused.
        device_type: "cpu" or "cuda", if a given group decides it. None: as `config.device` says.
    """
    start = _describe(config, registered, world_size, device_type)
    return [problem for rule in _RULES for problem in rule(start)]


def check_config(
    config: RuntimeConfig,
    registered: Registered,
    world_size: int | None = None,
    device_type: str | None = None,
) -> None:
    """Raise one `ConfigError` for all `violations`, and log what is allowed but doubtful."""
    if problems := violations(config, registered, world_size, device_type):
        raise refusal(problems)
    start = _describe(config, registered, world_size, device_type)
    for warning in _drift(start):
        _log.warning("%s", warning)
    if all(name != "flashinfer" for name, _ in start.backends.values()):
        for setting in ("flashinfer_deterministic", "flashinfer_tie_break"):
            if getattr(config, setting):
                _log.warning("%s has no effect, since no backend is 'flashinfer'", setting)


def check_values(config: object, registered: Registered) -> None:
    """Refuse misspelt and mistyped settings, where no runtime starts that would."""
    start = _Start(as_config(config), registered, None, False, {})
    if problems := [*_names_are_known(start), *_values_are_in_range(start)]:
        raise refusal(problems)


def shared_settings(config: RuntimeConfig) -> dict[str, Any]:
    """What all ranks must have in common, as JSON can carry it."""
    names = (each.name for each in dataclasses.fields(config))
    settings = {name: getattr(config, name) for name in names if name not in _PER_RANK_SETTINGS}
    return {"dsa-runtime version": __version__, **settings}


def check_same_settings(ranks: Sequence[int], settings: Sequence[dict[str, Any]]) -> None:
    """Refuse ranks whose `shared_settings` differ, naming the ranks and the setting."""
    problems = []
    for name in dict.fromkeys(name for each in settings for name in each):
        holders = ranks_by_value(ranks, [each.get(name) for each in settings])
        if len(holders) > 1:
            listed = "; ".join(f"{value!r} on {name_ranks(who)}" for value, who in holders.items())
            problems.append(f"every rank must have the same {name}, but it is {listed}")
    if problems:
        raise refusal(problems)


def _describe(
    config: RuntimeConfig, registered: Registered, world_size: int | None, device_type: str | None
) -> _Start:
    if device_type is None:
        no_gpu = config.device == "auto" and not torch.cuda.is_available()
        device_type = "cpu" if config.device == "cpu" or no_gpu else "cuda"
    backends: dict[str, tuple[str, Capabilities]] = {}
    for setting in _BACKEND_SETTINGS:
        name = getattr(config, setting)
        if name in tuple(registered) and all(name != seen for seen, _ in backends.values()):
            backends[f"{setting} {name!r}"] = name, registered[name].capabilities_with(config)
    return _Start(config, registered, world_size, device_type == "cpu", backends)


def _drift(start: _Start) -> Iterator[str]:
    for label, (name, able) in start.backends.items():
        if start.config.sync == "replicated" and not able.repeats:
            fix = "set flashinfer_deterministic" if name == "flashinfer" else "backend 'native'"
            yield (
                f"sync is 'replicated', but {label} does not repeat its bytes, so ranks may "
                f"attend to different tokens: use sync 'broadcast' or 'sharded', or {fix}"
            )


def _left_unset(setting: str, value: object) -> bool:
    return value is None and getattr(RuntimeConfig, setting) is None


def _in_range(setting: str, value: object) -> bool:
    least, most = _RANGES[setting]
    return type(value) is int and least <= value <= (most or value)
