"""The interface that every backend implements."""

from abc import ABC, abstractmethod

from torch import Tensor

from dsa_runtime.config import RuntimeConfig
from dsa_runtime.topk.request import Selection


class Backend(ABC):
    """One way to select. An instance holds its settings and may serve any number of calls."""

    name: str

    def __init__(self, config: RuntimeConfig) -> None:
        self.config = config

    @abstractmethod
    def select(self, request: Selection, out: Tensor) -> None:
        """Write every entry of `out` (int32 `[rows, k]`, any strides), mapped as asked.

        The request has passed `check_selection` and has at least one row.
        """
