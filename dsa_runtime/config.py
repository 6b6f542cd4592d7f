"""Settings, as frozen objects. This is the only module that reads them from the environment."""

import os
from dataclasses import dataclass, field
from pathlib import Path


def _default_cache_dir() -> Path:
    if chosen := os.environ.get("DSA_RUNTIME_CACHE_DIR"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "dsa-runtime")


@dataclass(frozen=True)
class KernelConfig:
    """How our CUDA kernels are built and launched. No field changes a result."""

    cache_dir: Path = field(default_factory=_default_cache_dir)
    """Where compiled kernels are kept."""
    portable: bool = False
    """Launch as on a GPU with no thread-block clusters and little shared memory."""


@dataclass(frozen=True)
class RuntimeConfig:
    """Everything that a `TopKRuntime` needs to know."""

    tp: int = 1
    dp: int = 1
    backend: str = "native"
    sync: str = "broadcast"
    device: str = "auto"
    shared_page_table: bool = False
    """Every rank of a group passes the same page table, so mapped indices may travel."""
    kernels: KernelConfig = field(default_factory=KernelConfig)
