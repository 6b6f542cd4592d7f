"""The list of backends, users' additions to it, and one instance of each for a config."""

import functools
import re
from collections.abc import Mapping
from typing import Any

import torch

from dsa_comm.numbers import as_int
from dsa_runtime.arguments import check_device
from dsa_runtime.config.capabilities import Capabilities
from dsa_runtime.config.rules import check_values
from dsa_runtime.config.settings import DEVICES, PHASES, RuntimeConfig, process_config
from dsa_runtime.config.spelling import canonical, name_of, not_among
from dsa_runtime.errors import ArgumentError, UnavailableError
from dsa_runtime.topk.backends.custom import SelectFunction, backend_around, check_declaration
from dsa_runtime.topk.backends.flashinfer import FlashInferBackend
from dsa_runtime.topk.backends.native import NativeBackend
from dsa_runtime.topk.backends.sgl_kernel import SglKernelBackend
from dsa_runtime.topk.backends.torch_topk import TorchBackend
from dsa_runtime.topk.base import Backend

_BACKENDS: dict[str, type[Backend]] = {
    each.name: each for each in (NativeBackend, TorchBackend, FlashInferBackend, SglKernelBackend)
}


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
        capabilities: what it takes and promises. By default it takes any call and promises nothing.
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
    """Map each backend's name to None if it can run on `device`, or else to the reason why not.

    `device` is by default the current GPU, or the CPU if there is none. This imports the optional
    libraries and, on a GPU, tries each once.
    """
    wanted: Any = name_of(device) or device
    if wanted in (None, "auto"):
        wanted = "cuda" if torch.cuda.is_available() else "cpu"
    if not str(wanted).startswith(("cpu", "cuda")) and as_int(wanted) is None:
        raise ArgumentError(not_among("device", device, DEVICES))
    return {name: _why_unusable(name, wanted) for name in _BACKENDS}


def backend_classes() -> Mapping[str, type[Backend]]:
    return _BACKENDS


def backend_class(name: str) -> type[Backend]:
    if (kind := _BACKENDS.get(name_of(name) or "")) is None:
        raise ArgumentError(not_among("backend", name, _BACKENDS))
    return kind


class Backends:
    """The backends with one config's settings. Each is built at its first use."""

    def __init__(self, config: RuntimeConfig) -> None:
        self._config = config
        self._built: dict[object, Backend] = {}
        self._phases = {phase: config.backend_for(phase) for phase in (None, *PHASES)}

    def __getitem__(self, phase: str | None) -> Backend:
        """The config's backend for a phase, or for a call that names none."""
        name = self._phases[phase]
        return self._built.get(name) or self.named(name)

    def named(self, name: str) -> Backend:
        try:
            return self._built[name]
        except (KeyError, TypeError):
            kind = backend_class(name)
        if kind.name not in self._built:
            self._built[kind.name] = kind(self._config)
        return self._built.setdefault(name, self._built[kind.name])


def create_backends(config: RuntimeConfig, device: torch.device, selects: bool = True) -> Backends:
    """Build each phase's backend, and try it on `device` if this rank ever `selects`."""
    backends = Backends(config)
    for backend in dict.fromkeys(backends[phase] for phase in (None, *PHASES)):
        if selects:
            backend.prepare(device)
    return backends


@functools.lru_cache(maxsize=32)
def backends_of(config: RuntimeConfig | None) -> Backends:
    """Return shared backends for calls without a runtime. None means the environment's config."""
    if config is None:
        return Backends(process_config())
    check_values(config, _BACKENDS)
    return Backends(config)


def _why_unusable(name: str, wanted: torch.device | str) -> str | None:
    kind, reasons = _BACKENDS[name], []
    device_type = "cpu" if str(wanted).startswith("cpu") else "cuda"
    if device_type not in kind.capabilities.devices:
        reasons.append(kind.capabilities.lacks_device(device_type))
    try:
        kind.load()
        if not reasons:
            kind(RuntimeConfig()).prepare(check_device(wanted))
    except (UnavailableError, ArgumentError) as error:
        reasons.append(str(error))
    return "; ".join(reasons) or None
