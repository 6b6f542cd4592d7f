"""Backends by name."""

from dsa_runtime.config import RuntimeConfig
from dsa_runtime.errors import ArgumentError
from dsa_runtime.topk.base import Backend
from dsa_runtime.topk.native import NativeBackend

_BACKENDS: dict[str, type[Backend]] = {NativeBackend.name: NativeBackend}
_DEFAULTS: dict[str, Backend] = {}


def create_backend(name: str, config: RuntimeConfig) -> Backend:
    """Build the backend called `name` with the settings in `config`."""
    if name not in _BACKENDS:
        raise ArgumentError(f"backend must be one of {', '.join(_BACKENDS)}, got {name!r}")
    return _BACKENDS[name](config)


def default_backend(name: str) -> Backend:
    """The process's one instance of `name` with default settings, as `select_topk` uses it."""
    if name not in _DEFAULTS:
        _DEFAULTS[name] = create_backend(name, RuntimeConfig())
    return _DEFAULTS[name]
