"""The interface that every backend implements."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import torch
from torch import Tensor

from dsa_runtime.config.capabilities import Capabilities
from dsa_runtime.config.settings import RuntimeConfig
from dsa_runtime.jit.launch import ByLayout, Launch
from dsa_runtime.topk.request import Selection


class CheckedLaunch(NamedTuple):
    """What is known of a layout that has passed the checks."""

    launch: Launch
    shape: tuple[int, ...]
    """The result's, like `device` and `out_bytes`."""
    device: torch.device
    out_bytes: int
    input_bytes: list[tuple[int, int]]
    """Each input's place in `Selection.tensors`, and the bytes that it spans."""


class Backend(ABC):
    """One way to select. An instance holds its settings and may serve any number of calls."""

    name: str
    capabilities = Capabilities()
    """On the class, with default settings; on an instance, with its own."""
    takes_short_windows_unread = False
    """Its result for a window of at most k positions does not depend on the scores."""
    launches: ByLayout[CheckedLaunch] | None = None
    """What `prepare_launch` gave for each layout. None: GPU calls go through `select`."""

    def __init__(self, config: RuntimeConfig) -> None:
        self.config = config
        self.capabilities = self.capabilities_with(config)

    @classmethod
    def capabilities_with(cls, config: RuntimeConfig) -> Capabilities:
        """Override this if settings change what the backend promises."""
        return cls.capabilities

    @classmethod  # noqa: B027
    def load(cls) -> None:
        """Import what the backend needs on any device, or raise `UnavailableError`."""

    def prepare(self, device: torch.device) -> None:  # noqa: B027
        """At start-up, raise `UnavailableError` if a selection on `device` could not work."""

    @abstractmethod
    def select(self, request: Selection, out: Tensor) -> None:
        """Write every entry of `out` (int32 `[rows, k]`, any strides), mapped as asked.

        The request has passed `check_selection` and has at least one row.
        """

    def prepare_launch(self, request: Selection, out: Tensor) -> Launch:
        """`select` as one launch, which takes the addresses of `request.tensors(out)`."""
        raise NotImplementedError(f"backend {self.name!r} keeps launches but cannot prepare one")
