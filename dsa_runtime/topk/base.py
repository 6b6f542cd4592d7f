"""The interface that every backend implements."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dsa_runtime.config.capabilities import Capabilities
from dsa_runtime.config.settings import RuntimeConfig
from dsa_runtime.jit.launch import Launch
from dsa_runtime.topk.memo import CallMemo
from dsa_runtime.topk.request import Selection


class PreparedSelection(NamedTuple):
    """The launch for one layout of a `Selection`, and the shape and device of its result."""

    launch: Launch
    shape: tuple[int, ...]
    device: torch.device


class Backend(ABC):
    """One way to select. An instance holds its settings and may serve any number of calls."""

    name: str
    capabilities = Capabilities()
    """The class has the capabilities under default settings, and an instance has its own."""
    takes_short_windows_unread = False
    """True if it selects a window of at most k positions without reading the scores."""
    memo: CallMemo[PreparedSelection] | None = None
    """Set by a backend that implements `prepare_launch`. Others run GPU calls through `select`."""

    def __init__(self, config: RuntimeConfig) -> None:
        self.config = config
        self.capabilities = self.capabilities_with(config)

    @classmethod
    def capabilities_with(cls, config: RuntimeConfig) -> Capabilities:
        """Override this if settings change what the backend promises."""
        return cls.capabilities

    @classmethod  # noqa: B027
    def load(cls) -> Any:
        """Import and return the backend's library, if it has one, or raise `UnavailableError`."""

    def prepare(self, device: torch.device) -> None:  # noqa: B027
        """At start-up, raise `UnavailableError` if a selection on `device` could not work."""

    @abstractmethod
    def select(self, request: Selection, out: Tensor) -> None:
        """Write every entry of `out` (int32 `[rows, k]`, any strides), mapped as asked.

        The request has passed `check_selection` and has at least one row.
        """

    def prepare_launch(self, request: Selection, out: Tensor) -> Launch:
        """Return a launch that does `select`, given the addresses of `request.tensors(out)`."""
        raise NotImplementedError(f"backend {self.name!r} has a memo but cannot prepare a launch")
