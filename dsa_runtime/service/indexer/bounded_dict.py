"""`BoundedDict`: a dict that drops the entry written longest ago when it grows past a size."""

from collections import OrderedDict
from collections.abc import Hashable
from typing import TypeVar

_Value = TypeVar("_Value")


class BoundedDict(OrderedDict[Hashable, _Value]):
    def __init__(self, max_size: int) -> None:
        self._max_size = max_size

    def __setitem__(self, key: Hashable, value: _Value) -> None:
        super().__setitem__(key, value)
        self.move_to_end(key)
        if len(self) > self._max_size:
            self.popitem(last=False)
