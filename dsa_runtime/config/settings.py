"""Settings, as frozen objects. Only this module and `plugin` read the environment."""

import functools
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

import numpy as np
import torch

from dsa_comm.numbers import as_int
from dsa_runtime.arguments import check_flag, check_path
from dsa_runtime.config.spelling import canonical, name_of, not_among
from dsa_runtime.errors import ConfigError

PHASES = ("prefill", "decode", "speculative")
SYNC_MODES = ("broadcast", "sharded", "replicated", "auto")
DEVICES = ("auto", "cpu", "cuda", "cuda:N")

_TRUE, _FALSE = ("true", "1", "yes", "y", "on"), ("false", "0", "no", "n", "off")
BOOLEANS = dict.fromkeys(_TRUE, True) | dict.fromkeys(_FALSE, False)
_TIE_BREAKS = {"none": None, "small": "small", "large": "large"}
_BROADCAST = {
    word: {"sync": "broadcast"} if on else {"sync": "replicated", "allow_drift": True}
    for word, on in BOOLEANS.items()
}
# For each variable: the setting that overrides it, and the meaning of each value that it takes.
VARIABLES: dict[str, tuple[str, Mapping[str, Any]]] = {
    "SGLANG_DSA_TOPK_BROADCAST": ("sync", _BROADCAST),
    "SGLANG_DSA_FUSE_TOPK": ("fuse_topk", BOOLEANS),
    "SGLANG_DSA_TOPK_FLASHINFER_DETERMINISTIC": ("flashinfer_deterministic", BOOLEANS),
    "SGLANG_DSA_TOPK_FLASHINFER_TIE_BREAK": ("flashinfer_tie_break", _TIE_BREAKS),
}


def read_folder(variable: str) -> Path | None:
    """The absolute path in a variable, or None if it is empty.

    A file of variables may leave a Windows line end on a value, and Docker's also leaves quotes.
    """
    text = os.environ.get(variable, "").strip()
    if text.startswith(("'", '"')):
        raise ConfigError(f"{variable} must be a path without quotes around it, got {text!r}")
    return check_path(variable, text).absolute() if text else None


def _default_cache_dir() -> Path:
    if chosen := read_folder("DSA_RUNTIME_CACHE_DIR"):
        return chosen
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "dsa-runtime")


@dataclass(frozen=True)
class KernelConfig:
    """How our CUDA kernels are built and launched. No field changes a result."""

    cache_dir: Path = field(default_factory=_default_cache_dir)
    """Where compiled kernels are kept."""
    portable: bool = False
    """Launch as on a GPU with no thread-block clusters and little shared memory."""

    def __post_init__(self) -> None:
        # Absolute, since kernels are compiled later, perhaps from another working directory.
        object.__setattr__(self, "cache_dir", check_path("cache_dir", self.cache_dir).absolute())
        object.__setattr__(self, "portable", check_flag("portable", self.portable))


@dataclass(frozen=True)
class RuntimeConfig:
    """The settings of a `TopKRuntime`, which checks them when it starts.

    A value that is a name, such as "sgl-kernel", may be in any letter case, with `_` or `-`.
    """

    tp: int = 1
    """Tensor-parallel size. The job has `tp` or `tp * dp` ranks. Unused if you pass a group."""
    dp: int = 1
    """Number of data-parallel groups. Unused if you pass a process group."""
    backend: str = "native"
    """Whose top-k runs: "native", "torch", "flashinfer", "sgl-kernel" or a registered name."""
    sync: str = "broadcast"
    """How a group's ranks share the work: "broadcast", "sharded", "replicated" or "auto"."""
    device: str = "auto"
    """One of "cpu", "cuda", "cuda:N", or "auto" for a GPU when there is one."""
    shared_page_table: bool = False
    """Every rank of a group passes the same page table, so cache slots can be broadcast."""
    transport: str = "auto"
    """The library that sends CUDA tensors between ranks, or "auto" to choose for each call."""
    timeout: float = 300.0
    """Seconds that a rank may keep its group waiting before every rank raises an error."""
    check_calls: bool = False
    """Before each eager collective, compare the ranks' shapes and errors over gloo."""
    audit: bool = False
    """Keep a checksum of the results on the device, for `TopKRuntime.audit` to compare."""
    audit_every: int = 0
    """Also audit after every this many eager selections; 0 is never. Above 0 implies `audit`."""
    kernels: KernelConfig = field(default_factory=KernelConfig)
    prefill_backend: str | None = None
    """The backend for `phase="prefill"`, if it differs from `backend`."""
    decode_backend: str | None = None
    """The backend for `phase="decode"`, if it differs from `backend`."""
    speculative_backend: str | None = None
    """The backend for `phase="speculative"`, if it differs from `backend`."""
    topk: int | None = None
    """The model's k, if known, so that start-up can refuse a backend that does not support it."""
    tie_break: str | None = None
    """Which position wins a tie by default: "small" or "large". None leaves it to the backend."""
    fuse_topk: bool = True
    """Select and map in one kernel, where the backend can. The result is the same either way."""
    flashinfer_deterministic: bool = False
    """Run FlashInfer's top-k in its deterministic mode, which is slower."""
    flashinfer_tie_break: str | None = None
    """As `tie_break`, for FlashInfer alone."""
    allow_drift: bool = False
    """Allow "replicated" or "auto" with a backend that is not deterministic, with a warning."""
    max_length: int | None = None
    """The most columns of any call's scores or page table. A lower one means fewer bytes sent."""

    def __post_init__(self) -> None:
        for setting in fields(self):
            value = getattr(self, setting.name)
            name = str(value) if isinstance(value, torch.device) else name_of(value)
            if name is not None:
                unset = setting.default is None and name in ("", "none")
                object.__setattr__(self, setting.name, None if unset else name)
            elif isinstance(value, np.generic):
                object.__setattr__(self, setting.name, value.item())
            elif (number := as_int(value)) is not None:
                object.__setattr__(self, setting.name, number)

    @classmethod
    def from_environment(cls, **settings: Any) -> "RuntimeConfig":
        """A config from `settings`, then SGLang's `SGLANG_DSA_*` variables, then the defaults."""
        config, problems = read_environment(settings)
        if problems:
            raise refusal(problems)
        return config

    def backend_for(self, phase: str | None) -> str:
        """The name of the backend for one of `PHASES`, or for a call that names no phase."""
        return self.backend if phase is None else getattr(self, f"{phase}_backend") or self.backend


def as_config(config: object) -> RuntimeConfig:
    """Return `config`, after checking that it is a `RuntimeConfig`."""
    if not isinstance(config, RuntimeConfig):
        raise ConfigError(f"config must be a RuntimeConfig, got {type(config).__name__}")
    return config


def read_environment(settings: Mapping[str, Any]) -> tuple[RuntimeConfig, list[str]]:
    """The config that `settings` and the environment give, and a message for each bad variable."""
    found: dict[str, Any] = {}
    problems = []
    for variable, (setting, meanings) in VARIABLES.items():
        text = os.environ.get(variable, "")
        if canonical(text) in meanings:
            meaning = meanings[canonical(text)]
            if setting not in settings:
                found |= meaning if isinstance(meaning, dict) else {setting: meaning}
        elif text.strip():
            problems.append(not_among(variable, text, meanings))
    return RuntimeConfig(**{**found, **settings}), problems


@functools.cache
def process_config() -> RuntimeConfig:
    """The environment as it was at the first call, for entry points that are given no config."""
    return RuntimeConfig.from_environment()


def read_api_key(given: str | None = None) -> str | None:
    """The key that the server demands and the client sends: `given`, or else the variable's."""
    if not isinstance(given, str | None):
        raise ConfigError(f"api_key must be a string, got {type(given).__name__}")
    key = (os.environ.get("DSA_RUNTIME_API_KEY", "") if given is None else given).strip()
    if not (key.isascii() and key.isprintable()):
        name = "DSA_RUNTIME_API_KEY" if given is None else "api_key"
        raise ConfigError(f"{name} must be printable ASCII, since an API key is an HTTP header")
    return key or None


def refusal(problems: list[str]) -> ConfigError:
    """One error that lists all of `problems`."""
    if len(problems) == 1:
        return ConfigError(problems[0])
    listed = "".join(f"\n  - {problem}" for problem in problems)
    return ConfigError(f"the settings have {len(problems)} problems:{listed}")
