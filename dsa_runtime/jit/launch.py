"""Launching on torch's current stream, in little host time.

An engine makes the same call in every layer, on other tensors. So a launch is worked out once for
each layout (shapes, strides, dtypes and settings), and a call fills in just the addresses.
"""

from array import array
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Generic, TypeVar

from torch import Tensor

from dsa_comm.torch_private import raw_stream
from dsa_runtime.jit.libraries import import_driver
from dsa_runtime.jit.loader import Grid, Kernel
from dsa_runtime.jit.structs import Struct, offset_of

Tensors = Sequence[Tensor | None]

# Decode repeats a few layouts for ever. Prefill never repeats one after its step.
_REMEMBERED_LAYOUTS = 1024
_WORD_BYTES = 8
_Value = TypeVar("_Value")
_Settings = TypeVar("_Settings", bound=Hashable)


class Launch:
    """A kernel, its grid and all its arguments but for the pointers that `addresses` names."""

    def __init__(
        self, kernel: Kernel, grid: Grid, arguments: Struct, addresses: Sequence[str]
    ) -> None:
        kind, packed, driver = kernel.source.arguments, bytes(arguments), import_driver()
        self._kernel, self._grid, self._gpu = kernel, grid, kernel.gpu
        self._places = [offset_of(kind, name) // _WORD_BYTES for name in addresses]
        # The driver takes a list of pointers to arguments. Ours has one, kept in the first word.
        self._words = array("Q", bytes(_WORD_BYTES) + packed + bytes(-len(packed) % _WORD_BYTES))
        self._last_config: tuple[int | None, Any] = None, None
        self._current_context, self._launch = driver.cuCtxGetCurrent, driver.cuLaunchKernelEx

    def __call__(self, addresses: Sequence[int]) -> None:
        """Queue the kernel. Any thread may call this."""
        gpu = self._gpu
        if int(self._current_context()[1]) != gpu.context:
            with gpu.made_current():
                return self(addresses)
        stream, config = self._last_config
        if (current := raw_stream(gpu.index)) != stream:
            config = self._grid.describe(overlap=gpu.hopper)
            config.hStream = current
            self._last_config = current, config
        words = self._words[:]
        for place, address in zip(self._places, addresses, strict=True):
            words[place + 1] = address
        start = words.buffer_info()[0]
        words[0] = start + _WORD_BYTES
        (status,) = self._launch(config, self._kernel.function, start, 0)
        if status:
            raise self._kernel.failure(status)


class ByLayout(dict[Hashable, _Value]):
    """What has been worked out for each layout. It starts again when it is full."""

    def remember(self, layout: Hashable, value: _Value) -> _Value:
        if len(self) >= _REMEMBERED_LAYOUTS:
            self.clear()
        self[layout] = value
        return value


def layout_of(tensors: Tensors) -> tuple[Hashable, list[int]]:
    """All that checks and launches may depend on, and the tensors' addresses (0 for None).

    Of the addresses, the layout holds only the first one's alignment.
    """
    layout: list[Hashable] = []
    addresses = []
    for each in tensors:
        if each is None:
            layout.append(None)
            addresses.append(0)
        else:
            layout.append((each.shape, each.stride(), each.dtype, each.get_device()))
            addresses.append(each.data_ptr())
    return (addresses[0] & 15, *layout), addresses


class Launcher(Generic[_Settings]):
    """Decorates `prepare(tensors, settings)`, whose `Launch` takes those tensors' addresses."""

    def __init__(self, prepare: Callable[[Any, _Settings], Launch]) -> None:
        self.prepare = prepare
        self._launches = ByLayout[Launch]()

    def __call__(self, tensors: Tensors, settings: _Settings) -> None:
        layout, addresses = layout_of(tensors)
        key, known = (layout, settings), self._launches
        (known.get(key) or known.remember(key, self.prepare(tensors, settings)))(addresses)
