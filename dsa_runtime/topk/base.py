"""The interface that every backend implements."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable

import torch
from torch import Tensor

from dsa_runtime.settings.capabilities import Capabilities
from dsa_runtime.settings.config import RuntimeConfig
from dsa_runtime.topk.request import Selection


class Backend(ABC):
    """One way to select. An instance holds its settings and may serve any number of calls."""

    name: str
    capabilities = Capabilities()
    """On the class, with default settings; on an instance, with its own."""
    _specialised: dict[Hashable, Callable[[Selection, Tensor], None]] | None = None
    """What `_specialise` gave for each layout. None: this backend gains nothing by that."""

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

    def _specialise(self, request: Selection, out: Tensor) -> Callable[[Selection, Tensor], None]:
        """`select` for GPU calls that differ from this one in their tensors' addresses alone."""
        return self.select
