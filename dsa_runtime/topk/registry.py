"""Backends by name."""

import re
from collections.abc import Mapping
from typing import Any

import torch

from dsa_runtime.errors import ArgumentError, UnavailableError
from dsa_runtime.settings.capabilities import Capabilities
from dsa_runtime.settings.config import DEVICES, PHASES, RuntimeConfig, process_config
from dsa_runtime.settings.spelling import canonical, name_of, not_among
from dsa_runtime.topk.backends.custom import SelectFunction, backend_around, check_declaration
from dsa_runtime.topk.backends.flashinfer import FlashInferBackend
from dsa_runtime.topk.backends.native import NativeBackend
from dsa_runtime.topk.backends.sgl_kernel import SglKernelBackend
from dsa_runtime.topk.backends.torch_topk import TorchBackend
from dsa_runtime.topk.base import Backend

_BACKENDS: dict[str, type[Backend]] = {
    each.name: each for each in (NativeBackend, TorchBackend, FlashInferBackend, SglKernelBackend)
}
_DEFAULTS: dict[str, Backend] = {}


def register_backend(
    name: str, select: SelectFunction, capabilities: Capabilities | None = None
) -> None:
    """Add a backend of your own. In a group, do so on every rank before the runtime starts.

    Args:
        name: what `backend=` and the config will call it.
        select: `select(scores, lengths, k, row_starts)` returns `[rows, k]` positions, counted
            from each window's start and padded with -1. `lengths` and `row_starts` are int32 and
            inside the row. It also gets the keyword `tie_break` if it declares any. Forced tokens
            and PAGED or RAGGED mapping are done for it.
        capabilities: what it takes and promises. None: anything, and nothing.
    """
    if not isinstance(name, str) or not re.fullmatch(r"(?!none$)[a-z0-9][\w.-]*", canonical(name)):
        raise ArgumentError(f"name must be letters, digits, '.', '_' or '-', got {name!r}")
    if (name := canonical(name)) in _BACKENDS:
        raise ArgumentError(f"a backend called {name!r} is already registered; pick another name")
    if not callable(select) or isinstance(select, type):
        raise ArgumentError(
            f"select must be a function of (scores, lengths, k, row_starts), got {select!r}"
        )
    declared = Capabilities() if capabilities is None else capabilities
    check_declaration(declared)
    _BACKENDS[name] = backend_around(name, select, declared)


def available_backends(device: torch.device | str | None = None) -> dict[str, str | None]:
    """Each backend's name, with None if it can run on `device`, or else the reason why not.

    `device` is by default the current GPU, or the CPU if there is none. This imports the optional
    libraries and, on a GPU, tries each once.
    """
    wanted: Any = name_of(device) or device
    if wanted in (None, "auto"):
        wanted = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        found = torch.device(wanted)
    except (RuntimeError, TypeError) as error:
        raise ArgumentError(not_among("device", device, DEVICES)) from error
    return {name: _obstacle(name, found) for name in _BACKENDS}


def backend_classes() -> Mapping[str, type[Backend]]:
    return _BACKENDS


def backend_names() -> tuple[str, ...]:
    return tuple(_BACKENDS)


def backend_class(name: str) -> type[Backend]:
    if (kind := _BACKENDS.get(name_of(name) or "")) is None:
        raise ArgumentError(not_among("backend", name, _BACKENDS))
    return kind


def create_backend(name: str, config: RuntimeConfig) -> Backend:
    """Build the backend called `name` with the settings in `config`."""
    return backend_class(name)(config)


def create_backends(
    config: RuntimeConfig, device: torch.device, selects: bool = True
) -> dict[str | None, Backend]:
    """A backend for each phase and for None, tried on `device` if this rank ever `selects`."""
    names = {phase: config.backend_for(phase) for phase in (None, *PHASES)}
    backends = {name: create_backend(name, config) for name in dict.fromkeys(names.values())}
    if selects:
        for backend in backends.values():
            backend.prepare(device)
    return {phase: backends[name] for phase, name in names.items()}


def default_backend(name: str) -> Backend:
    """The process's one instance of `name`, with the environment's settings, for `select_topk`."""
    try:
        return _DEFAULTS[name]
    except (KeyError, TypeError):
        pass
    backend = _DEFAULTS[name] = create_backend(name, process_config())
    return backend


def _obstacle(name: str, device: torch.device) -> str | None:
    kind = _BACKENDS[name]
    reasons = []
    if device.type not in kind.capabilities.devices:
        reasons.append(kind.capabilities.lacks_device(device.type))
    elif device.type == "cuda" and not torch.cuda.is_available():
        reasons.append(f"torch {torch.__version__} sees no GPU")
    elif device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        reasons.append(f"there is no {device}: torch sees {torch.cuda.device_count()} GPUs")
    try:
        kind.load()
        if not reasons:
            kind(RuntimeConfig()).prepare(device)
    except UnavailableError as error:
        reasons.append(str(error))
    return "; ".join(reasons) or None
