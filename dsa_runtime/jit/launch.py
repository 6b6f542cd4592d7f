"""Launching on torch's current stream, in little host time.

An engine makes the same call in every layer, on other tensors. So a launch is worked out once for
each layout (shapes, strides, dtypes and settings), and a call fills in just the addresses.
"""

from array import array
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Generic, TypeVar

from torch import Tensor

from dsa_comm.torch_private import raw_stream
from dsa_runtime.jit.libraries import import_cupy, import_driver
from dsa_runtime.jit.loader import Grid, Kernel
from dsa_runtime.jit.structs import Struct, bytes_of

Tensors = Sequence[Tensor | None]

# Decode repeats a few layouts for ever. Prefill never repeats one after its step.
_REMEMBERED_LAYOUTS = 1024
_WORD_BYTES = 8
_Value = TypeVar("_Value")
_Settings = TypeVar("_Settings", bound=Hashable)


class Launch:
    """A kernel, its grid and all its arguments but for the fields that `per_call` names.

    Those are pointers, or structs of 64-bit words. A call gives all their words, in that order.
    """

    def __init__(
        self,
        kernel: Kernel,
        grid: Grid,
        arguments: Struct,
        per_call: Sequence[str],
        then: "Launch | None" = None,
    ) -> None:
        """`then` follows this launch, and takes the same words."""
        kind, packed = kernel.source.arguments, bytes(arguments)
        self._kernel, self._grid, self._then = kernel, grid, then
        self._places = [
            1 + byte // _WORD_BYTES
            for name in per_call
            for byte in bytes_of(kind, name)[::_WORD_BYTES]
        ]
        # The driver takes a list of pointers to arguments. Ours has one, kept in the first word.
        self._words = array("Q", bytes(_WORD_BYTES) + packed + bytes(-len(packed) % _WORD_BYTES))
        self._last_config: tuple[int | None, Any] = None, None
        self._device, self._launch = kernel.gpu.index, import_driver().cuLaunchKernelEx
        self._current_context = import_cupy().cuda.driver.ctxGetCurrent

    def __call__(self, addresses: Sequence[int]) -> None:
        """Queue the kernel. Any thread may call this."""
        kernel = self._kernel
        if self._current_context() != kernel.gpu.context:
            with kernel.gpu.made_current():
                return self(addresses)
        stream, config = self._last_config
        if (current := raw_stream(self._device)) != stream:
            config = self._grid.describe(overlap=kernel.gpu.hopper)
            config.hStream = current
            self._last_config = current, config
        words = self._words[:]
        for place, address in zip(self._places, addresses):  # noqa: B905  # `strict` is slow
            words[place] = address
        start = words.buffer_info()[0]
        words[0] = start + _WORD_BYTES
        (status,) = self._launch(config, kernel.function, start, 0)
        if status:
            raise kernel.failure(status)
        if self._then is not None:
            self._then(addresses)


class ByLayout(dict[Hashable, _Value]):
    """What has been worked out for each layout. It starts again when it is full."""

    def remember(self, layout: Hashable, value: _Value) -> _Value:
        if len(self) >= _REMEMBERED_LAYOUTS:
            self.clear()
        self[layout] = value
        return value


def layout_of(tensors: Tensors, layout: list[Any]) -> tuple[Hashable, list[int]]:
    """All that checks and launches may depend on, and the tensors' addresses (0 for None).

    `layout` starts as the other arguments. Of the addresses, it gains the first one's alignment.
    """
    addresses = []
    for each in tensors:
        if each is None:
            layout.append(None)
            addresses.append(0)
        else:
            layout += each.shape, each.stride(), each.dtype, each.get_device()
            addresses.append(each.data_ptr())
    layout.append(addresses[0] & 15)
    return tuple(layout), addresses


class Launcher(Generic[_Settings]):
    """Decorates `prepare(tensors, settings)`, whose `Launch` takes those tensors' addresses,
    and then `more` words."""

    def __init__(self, prepare: Callable[[Any, _Settings], Launch]) -> None:
        self.prepare = prepare
        self._launches = ByLayout[Launch]()

    def __call__(self, tensors: Tensors, settings: _Settings, more: Sequence[int] = ()) -> None:
        (key, addresses), known = layout_of(tensors, [settings]), self._launches
        addresses += more
        (known.get(key) or known.remember(key, self.prepare(tensors, settings)))(addresses)
