"""`CallMemo`: lets a repeated GPU call skip its checks and its planning."""

from typing import Any, Generic, TypeVar

from dsa_runtime.jit.launch import ByLayout, Tensors, layout_of
from dsa_runtime.topk.overlap import span

_Value = TypeVar("_Value")


class CallMemo(Generic[_Value]):
    """Holds what was prepared for each layout of arguments that has passed the checks.

    On a GPU the checks never read a tensor's values, so their outcome depends on the layout and
    on one more thing: whether the output overlaps an input. The memo holds only calls in which
    it does not, and `find` tests that again from the addresses.
    """

    def __init__(self, out_place: int) -> None:
        """`out_place` is the index of the output among a call's tensors. The output may be None."""
        self._out_place = out_place
        self._entries = ByLayout[tuple[_Value, int, list[tuple[int, int]]]]()

    def find(self, tensors: Tensors, settings: list[Any]) -> tuple[_Value, list[int]] | None:
        """Return the value for a call like this one and the tensors' addresses, or else None.

        The arguments need not have been checked. `settings` is used up, as in `layout_of`.
        """
        try:
            key, addresses = layout_of(tensors, settings)
            value, out_bytes, input_bytes = self._entries[key]
        except (KeyError, AttributeError, TypeError, RuntimeError):  # new, or not plain tensors
            return None
        if out_bytes:
            start = addresses[self._out_place]
            for place, size in input_bytes:
                if -size < addresses[place] - start < out_bytes:
                    return None
        return value, addresses

    def add(self, tensors: Tensors, settings: list[Any], value: _Value) -> None:
        """Remember `value` for a call that has passed the checks."""
        out_bytes, input_bytes = 0, []
        if (out := tensors[self._out_place]) is not None:
            out_bytes = span(out)
            input_bytes = [
                (place, span(each))
                for place, each in enumerate(tensors)
                if each is not None and place != self._out_place
            ]
        self._entries.remember(layout_of(tensors, settings)[0], (value, out_bytes, input_bytes))
