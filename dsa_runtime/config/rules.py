"""The checks on a config that run before any process group is formed."""

import dataclasses
import logging
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from dsa_comm import SetupError, Topology
from dsa_comm.topology import name_ranks, ranks_by_value
from dsa_comm.transports.registry import AUTO, needs_cuda, transport_names
from dsa_runtime.config.capabilities import BackendType, Capabilities
from dsa_runtime.config.limits import MAX_COLUMNS, MAX_K, TIE_BREAKS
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
_RANGES = {
    "tp": (1, None),
    "dp": (1, None),
    "audit_every": (0, None),
    "topk": (1, MAX_K),
    "max_length": (1, MAX_COLUMNS),
}
_MAX_SECONDS = 10**9  # torch adds a timeout to a 64-bit clock of nanoseconds
_PER_RANK_SETTINGS = ("device", "kernels")

Registered = Mapping[str, BackendType]
"""The registered backends, by name."""

_log = logging.getLogger(__name__)


class _Context(NamedTuple):
    """What each rule looks at. `backends` has each chosen backend, by its label for messages."""

    config: RuntimeConfig
    registered: Registered
    world_size: int | None
    on_cpu: bool
    backends: dict[str, tuple[str, Capabilities]]


def _names_are_known(context: _Context) -> Iterator[str]:
    choices = {
        **dict.fromkeys(_BACKEND_SETTINGS, tuple(context.registered)),
        "sync": SYNC_MODES,
        "transport": (AUTO, *transport_names()),
        "tie_break": TIE_BREAKS,
        "flashinfer_tie_break": TIE_BREAKS,
    }
    for setting, names in choices.items():
        value = getattr(context.config, setting)
        if value not in names and not _left_unset(setting, value):
            yield not_among(setting, value, names)
    device = context.config.device
    if not (isinstance(device, str) and re.fullmatch("auto|cpu|cuda(:[0-9]+)?", device)):
        yield not_among("device", device, DEVICES)


def _values_are_in_range(context: _Context) -> Iterator[str]:
    config = context.config
    for setting, (least, most) in _RANGES.items():
        value = getattr(config, setting)
        if not (_in_range(setting, value) or _left_unset(setting, value)):
            limits = f"from {least} to {most}" if most else f"of at least {least}"
            yield f"{setting} must be an int {limits}, got {value!r}"
    if type(config.timeout) not in (int, float) or not 0 < config.timeout <= _MAX_SECONDS:
        limit = f"up to {_MAX_SECONDS:,}"
        yield f"timeout must be a positive number of seconds, {limit}, got {config.timeout!r}"
    for each in dataclasses.fields(config):
        value = getattr(config, each.name)
        if isinstance(each.default, bool) and not isinstance(value, bool):
            yield f"{each.name} must be True or False, got {value!r}"
    if not isinstance(config.kernels, KernelConfig):
        yield f"kernels must be a KernelConfig, got {config.kernels!r}"


def _split_fits_the_job(context: _Context) -> Iterator[str]:
    tp, dp = context.config.tp, context.config.dp
    if context.world_size is not None and _in_range("tp", tp) and _in_range("dp", dp):
        try:
            Topology(context.world_size, tp, dp)
        except SetupError as error:
            yield str(error)


def _backends_run_on_the_device(context: _Context) -> Iterator[str]:
    kind = "cpu" if context.on_cpu else "cuda"
    for label, (name, capabilities) in context.backends.items():
        if kind not in capabilities.devices:
            problem = f"{label} {capabilities.lacks_device(kind)}: change device, or use 'native'"
            try:
                context.registered[name].load()
            except UnavailableError as error:
                problem += f". Also, {error}"
            yield problem


def _transport_runs_on_the_device(context: _Context) -> Iterator[str]:
    name = context.config.transport
    if context.on_cpu and name in transport_names() and needs_cuda(name):
        yield f"transport {name!r} needs CUDA, but the device is cpu; use 'auto'"


def _backends_have_k(context: _Context) -> Iterator[str]:
    k = context.config.topk
    for label, (_, capabilities) in context.backends.items():
        if k is not None and _in_range("topk", k) and k not in capabilities.k:
            yield f"{label} {capabilities.lacks_k(k)}: change topk, or use 'native'"


def _backends_honour_the_tie_break(context: _Context) -> Iterator[str]:
    wanted, theirs = context.config.tie_break, context.config.flashinfer_tie_break
    if wanted not in TIE_BREAKS:
        return
    for label, (name, capabilities) in context.backends.items():
        if wanted not in capabilities.tie_breaks:
            yield f"{label} cannot honour tie_break={wanted!r}: leave it unset, or use 'native'"
        elif name == "flashinfer" and theirs in TIE_BREAKS and theirs != wanted:
            yield f"tie_break={wanted!r} contradicts flashinfer_tie_break={theirs!r}: set only one"


def _replicas_agree(context: _Context) -> Iterator[str]:
    if not context.config.allow_drift:
        yield from _nondeterministic_replicas(context)


_RULES: tuple[Callable[[_Context], Iterator[str]], ...] = (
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
        world_size: the ranks that `tp` and `dp` split, or None if a process group is given.
        device_type: "cpu" or "cuda" if that process group decides it, or None for `config.device`.
    """
    context = _describe(config, registered, world_size, device_type)
    return [problem for rule in _RULES for problem in rule(context)]


def check_config(
    config: RuntimeConfig,
    registered: Registered,
    world_size: int | None = None,
    device_type: str | None = None,
) -> None:
    """Raise one `ConfigError` for all `violations`, and warn of settings that are doubtful."""
    if problems := violations(config, registered, world_size, device_type):
        raise refusal(problems)
    context = _describe(config, registered, world_size, device_type)
    for warning in _nondeterministic_replicas(context):
        _log.warning("%s", warning)
    if all(name != "flashinfer" for name, _ in context.backends.values()):
        for setting in ("flashinfer_deterministic", "flashinfer_tie_break"):
            if getattr(config, setting):
                _log.warning("%s has no effect, since no backend is 'flashinfer'", setting)


def check_values(config: object, registered: Registered) -> None:
    """Refuse misspelt and mistyped settings, for entry points that start no `TopKRuntime`."""
    context = _Context(as_config(config), registered, None, False, {})
    if problems := [*_names_are_known(context), *_values_are_in_range(context)]:
        raise refusal(problems)


def shared_settings(config: RuntimeConfig) -> dict[str, Any]:
    """The settings that must be equal on all ranks, as JSON values."""
    names = (each.name for each in dataclasses.fields(config))
    settings = {name: getattr(config, name) for name in names if name not in _PER_RANK_SETTINGS}
    return {"dsa-runtime version": __version__, **settings}


def check_same_settings(ranks: Sequence[int], settings: Sequence[dict[str, Any]]) -> None:
    """Refuse ranks whose `shared_settings` differ, naming the ranks and the setting."""
    problems = []
    for name in dict.fromkeys(name for each in settings for name in each):
        by_value = ranks_by_value(ranks, [each.get(name) for each in settings])
        if len(by_value) > 1:
            listed = "; ".join(f"{value!r} on {name_ranks(who)}" for value, who in by_value.items())
            problems.append(f"every rank must have the same {name}, but it is {listed}")
    if problems:
        raise refusal(problems)


def _describe(
    config: RuntimeConfig, registered: Registered, world_size: int | None, device_type: str | None
) -> _Context:
    if device_type is None:
        no_gpu = config.device == "auto" and not torch.cuda.is_available()
        device_type = "cpu" if config.device == "cpu" or no_gpu else "cuda"
    backends: dict[str, tuple[str, Capabilities]] = {}
    for setting in _BACKEND_SETTINGS:
        name = getattr(config, setting)
        if name in tuple(registered) and all(name != seen for seen, _ in backends.values()):
            backends[f"{setting} {name!r}"] = name, registered[name].capabilities_with(config)
    return _Context(config, registered, world_size, device_type == "cpu", backends)


def _nondeterministic_replicas(context: _Context) -> Iterator[str]:
    for label, (name, capabilities) in context.backends.items():
        if (sync := context.config.sync) in ("replicated", "auto") and not capabilities.repeats:
            fix = "set flashinfer_deterministic" if name == "flashinfer" else "backend 'native'"
            yield (
                f"sync is {sync!r}, but {label} is not deterministic, so ranks may "
                f"attend to different tokens: use sync 'broadcast' or 'sharded', or {fix}"
            )


def _left_unset(setting: str, value: object) -> bool:
    return value is None and getattr(RuntimeConfig, setting) is None


def _in_range(setting: str, value: object) -> bool:
    least, most = _RANGES[setting]
    return type(value) is int and least <= value <= (most or value)
