"""The settings of the SGLang and vLLM plug-ins, which come from environment variables."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path

from dsa_runtime.config.settings import BOOLEANS, SYNC_MODES, KernelConfig, read_folder, refusal
from dsa_runtime.config.spelling import canonical, not_among

ENGINE_SCORERS = ("native", "engine")


@dataclass(frozen=True)
class PluginConfig:
    """What the SGLang and vLLM plug-ins do. An engine has no flags for it, only variables."""

    strict: bool = False
    """Stop an engine unless every selection of its model is ours."""
    scorer: str | None = None
    """One of `ENGINE_SCORERS`. None: ours where it is the faster."""
    sync: str | None = None
    """One of `SYNC_MODES`. None: "auto", unless the engine's own settings say otherwise."""
    record_dir: Path | None = None
    """Where each finished request's recording is saved."""
    kernels: KernelConfig = field(default_factory=KernelConfig)
    record: bool = False
    """Record each request's selections. `record_dir` implies it."""
    verify: int = 0
    """Compare our selections with the engine's in every this many eager steps; 0 is never."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "record", self.record or self.record_dir is not None)

    @classmethod
    def from_environment(cls) -> "PluginConfig | None":
        """The `DSA_RUNTIME_*` variables. None while the plug-ins are switched off."""
        problems: list[str] = []
        switch = _read_name("DSA_RUNTIME_PLUGIN", (*BOOLEANS, "strict"), problems)
        if not problems and (switch is None or BOOLEANS.get(switch) is False):
            return None
        scorer = _read_name("DSA_RUNTIME_SCORER", ENGINE_SCORERS, problems)
        sync = _read_name("DSA_RUNTIME_SYNC", SYNC_MODES, problems)
        record = _read_name("DSA_RUNTIME_RECORD", tuple(BOOLEANS), problems)
        every = os.environ.get("DSA_RUNTIME_VERIFY", "").strip() or "0"
        if not re.fullmatch("[0-9]{1,18}", every):
            problems.append(
                f"DSA_RUNTIME_VERIFY must be a number of steps, such as 100, or 0; got {every!r}"
            )
        if problems:
            raise refusal(problems)
        record_dir, records = read_folder("DSA_RUNTIME_RECORD_DIR"), BOOLEANS[record or "0"]
        return cls(switch == "strict", scorer, sync, record_dir, record=records, verify=int(every))


def _read_name(variable: str, names: tuple[str, ...], problems: list[str]) -> str | None:
    """Which of `names` a variable holds. None if it is empty, or wrong, which adds a problem."""
    text = os.environ.get(variable, "")
    if canonical(text) in names:
        return canonical(text)
    if text.strip():
        problems.append(not_among(variable, text, names))
    return None


def plugin_variables() -> dict[str, str]:
    """Our variables, for the processes that an engine starts with another environment."""
    return {name: value for name, value in os.environ.items() if re.match("DSA_RUNTIME_.", name)}


def metrics_folder() -> Path | None:
    """Where the engine's HTTP server reads other processes' counters, if it does.

    An engine sets its variable after it has loaded its plug-ins, so this is not in `PluginConfig`.
    """
    folder = os.environ.get("PROMETHEUS_MULTIPROC_DIR") or os.environ.get("DSA_RUNTIME_METRICS_DIR")
    return Path(folder) if folder else None


def share_metrics_folder(folder: str) -> str:
    """Have this process and its children count in `folder`, unless it has inherited another."""
    return os.environ.setdefault("DSA_RUNTIME_METRICS_DIR", folder)


def plugin_switched_on() -> bool:
    """Whether the SGLang and vLLM plug-ins should attach."""
    return PluginConfig.from_environment() is not None
