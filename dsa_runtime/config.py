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
    """Tensor-parallel size. The job has `tp` or `tp * dp` ranks. Unused when a group is passed."""
    dp: int = 1
    """Number of data-parallel groups. Unused when a group is passed."""
    backend: str = "native"
    sync: str = "broadcast"
    """How a group's ranks come to hold one result: "broadcast", "sharded" or "replicated"."""
    device: str = "auto"
    """One of "cpu", "cuda", "cuda:N", or "auto" for a GPU when there is one."""
    shared_page_table: bool = False
    """Every rank of a group passes the same page table, so mapped indices may travel."""
    transport: str = "auto"
    """What carries CUDA tensors: "auto", or always "pynccl", "cupy" or "process-group"."""
    timeout: float = 300.0
    """Seconds that a rank may keep its group waiting before every rank gives the group up."""
    check_calls: bool = False
    """Before each eager collective, compare the ranks' shapes and errors over gloo."""
    audit: bool = False
    """Keep a digest of the results on the device, for `TopKRuntime.audit` to compare."""
    audit_every: int = 0
    """Also audit after every this many eager selections; 0 is never. Above 0 implies `audit`."""
    kernels: KernelConfig = field(default_factory=KernelConfig)
