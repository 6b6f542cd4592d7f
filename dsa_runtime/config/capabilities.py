"""`Capabilities`: the devices, dtypes and k that a backend takes, and what it promises."""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from dsa_runtime.config.limits import MAX_K, SCORE_DTYPES
from dsa_runtime.config.settings import RuntimeConfig
from dsa_runtime.errors import ArgumentError


@dataclass(frozen=True)
class Capabilities:
    """What a backend takes and promises. The defaults take anything and promise nothing."""

    devices: tuple[str, ...] = ("cpu", "cuda")
    dtypes: tuple[torch.dtype, ...] = SCORE_DTYPES
    k: range = range(1, MAX_K + 1)
    tie_breaks: tuple[str, ...] = ()
    """The explicit values of `tie_break` that it honours."""
    fused: bool = False
    """On a GPU, one kernel selects and maps."""
    exact: bool = False
    """No score that is left out beats one that is taken."""
    repeats: bool = False
    """It is deterministic: the same call gives the same bytes, on every run and rank."""
    batch_invariant: bool = False
    """A row's bytes depend on its window alone, not on the batch or the buffer's width."""

    def describe_k(self) -> str:
        """The values of k that it takes, such as "2048" or "1 to 8192"."""
        return str(self.k[0]) if len(self.k) == 1 else f"{self.k[0]} to {self.k[-1]}"

    def describe_dtypes(self) -> str:
        """The dtypes of scores that it takes, such as "float32, bfloat16"."""
        return ", ".join(str(dtype).removeprefix("torch.") for dtype in self.dtypes)

    def lacks_device(self, device_type: str) -> str:
        """Why it cannot run on "cpu" or "cuda", as text to follow the backend's name."""
        needed = " or ".join(self.devices).upper()
        return f"runs only on {needed}, but the device is {device_type}"

    def lacks_k(self, k: int) -> str:
        """Why it cannot select `k` positions, as text to follow the backend's name."""
        return f"takes only a k of {self.describe_k()}, got {k}"

    def check(self, name: str, scores: Tensor, k: int, tie_break: str | None) -> None:
        """Refuse a call that the backend called `name` cannot serve."""
        if scores.device.type not in self.devices:
            lack = self.lacks_device(scores.device.type)
        elif scores.dtype not in self.dtypes:
            lack = f"takes only {self.describe_dtypes()} scores, got {scores.dtype}"
        elif k not in self.k:
            lack = self.lacks_k(k)
        elif tie_break is not None and tie_break not in self.tie_breaks:
            lack = f"cannot honour tie_break={tie_break!r}"
        else:
            return
        raise ArgumentError(f"backend {name!r} {lack}; backend 'native' has no such limit")


class BackendType(Protocol):
    """The part of a backend's class that the start-up checks use."""

    def capabilities_with(self, config: RuntimeConfig) -> Capabilities: ...

    def load(self) -> object: ...
