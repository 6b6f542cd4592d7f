"""Launches kernels on torch's current stream, in little host time.

An engine makes the same call in every layer, on other tensors. So a launch is prepared once for
each layout (the tensors' shapes, strides and dtypes, and the settings), and a call only fills in
the addresses.
"""

import functools
from array import array
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from torch import Tensor

from dsa_comm.torch_private import raw_stream
from dsa_runtime.jit.libraries import import_driver
from dsa_runtime.jit.loader import Grid, Kernel
from dsa_runtime.jit.structs import Struct, bytes_of

Tensors = Sequence[Tensor | None]

# Decode repeats a few layouts for ever, but each prefill step brings new ones.
_REMEMBERED_LAYOUTS = 1024
_WORD_BYTES = 8
_Value = TypeVar("_Value")
_Settings = TypeVar("_Settings", bound=Hashable)


class Launch:
    """A kernel with its grid and its arguments, except for the fields that `per_call` names.

    Each of those fields is a pointer, or a struct of 64-bit words. A call passes all their words,
    in the order of `per_call`.
    """

    def __init__(
        self,
        kernel: Kernel,
        grid: Grid,
        arguments: Struct,
        per_call: Sequence[str],
        then: "Launch | None" = None,
    ) -> None:
        """`then` is a second launch, which follows this one and takes the same words."""
        kind, packed = kernel.source.arguments, bytes(arguments)
        self._kernel, self._grid, self._then = kernel, grid, then
        self._places = _places_of(kind, tuple(per_call))
        # The driver takes a list of pointers to arguments. Our kernels have one argument, a struct,
        # so the first word is that list and the other words are the struct.
        self._words = array("Q", bytes(_WORD_BYTES) + packed + bytes(-len(packed) % _WORD_BYTES))
        self._last_config: tuple[int | None, Any] = None, None
        driver, gpu = import_driver(), kernel.gpu
        self._launch, self._current_context = driver.cuLaunchKernelEx, driver.cuCtxGetCurrent
        self._device, self._context, self._function = gpu.index, gpu.context, kernel.function

    def __call__(self, addresses: Sequence[int]) -> None:
        """Queue the kernel. Any thread may call this."""
        if int(self._current_context()[1]) != self._context:
            with self._kernel.gpu.made_current():
                return self(addresses)
        stream, config = self._last_config
        if (current := raw_stream(self._device)) != stream:
            config = self._grid.describe(overlap=self._kernel.gpu.hopper)
            config.hStream = current
            self._last_config = current, config
        words = self._words[:]
        for place, address in zip(self._places, addresses):  # noqa: B905  # `strict` is slow
            words[place] = address
        start = words.buffer_info()[0]
        words[0] = start + _WORD_BYTES
        (status,) = self._launch(config, self._function, start, 0)
        if status:
            raise self._kernel.failure(status)
        if self._then is not None:
            self._then(addresses)


@functools.cache
def _places_of(kind: type[Struct], fields: tuple[str, ...]) -> list[int]:
    """Return the indices of those fields' words among a launch's, whose struct starts at word 1."""
    starts = (byte for name in fields for byte in bytes_of(kind, name)[::_WORD_BYTES])
    return [1 + byte // _WORD_BYTES for byte in starts]


class BoundLaunch(NamedTuple):
    """A launch, and the tensors whose addresses it takes."""

    launch: Launch
    tensors: Tensors
    cache_words: Sequence[int] = ()
    """A scoring kernel takes these words, which locate the key cache, after the addresses."""

    def run(self) -> None:
        addresses = [0 if each is None else each.data_ptr() for each in self.tensors]
        self.launch([*addresses, *self.cache_words])


class ByLayout(dict[Hashable, _Value]):
    """A bounded cache with a value for each layout. It is emptied when it is full."""

    def __deepcopy__(self, copies: object) -> "ByLayout[_Value]":
        """A copy starts empty, because the values hold the driver's handles."""
        return ByLayout()

    def remember(self, layout: Hashable, value: _Value) -> _Value:
        if len(self) >= _REMEMBERED_LAYOUTS:
            self.clear()
        self[layout] = value
        return value


def layout_of(tensors: Tensors, settings: list[Any]) -> tuple[Hashable, list[int]]:
    """Return a call's layout, as a dictionary key, and its tensors' addresses (0 for None).

    The layout is all that a check or a launch may depend on: the settings, each tensor's shape,
    strides, dtype and device, and the first tensor's alignment. To save a copy, the key is built
    by appending to `settings`.
    """
    addresses = []
    for each in tensors:
        if each is None:
            settings.append(None)
            addresses.append(0)
        else:
            settings += each.shape, each.stride(), each.dtype, each.get_device()
            addresses.append(each.data_ptr())
    settings.append(addresses[0] & 15)
    return tuple(settings), addresses


class Launcher(Generic[_Settings]):
    """Decorates `prepare(tensors, settings)`, so that it runs only once for each layout.

    The `Launch` that `prepare` returns must take the addresses of `tensors`, in order.
    """

    def __init__(self, prepare: Callable[[Any, _Settings], Launch]) -> None:
        self._prepare = prepare
        self._launches = ByLayout[Launch]()

    def __call__(self, tensors: Tensors, settings: _Settings, more: Sequence[int] = ()) -> None:
        """Queue the kernel on `tensors`. The words in `more` follow their addresses."""
        (key, addresses), known = layout_of(tensors, [settings]), self._launches
        addresses += more
        (known.get(key) or known.remember(key, self._prepare(tensors, settings)))(addresses)

    def prepared(self, tensors: Tensors, settings: _Settings) -> Launch:
        """Return the launch for this layout, without queueing it."""
        key, known = layout_of(tensors, [settings])[0], self._launches
        return known.get(key) or known.remember(key, self._prepare(tensors, settings))

    def bind(self, tensors: Tensors, settings: _Settings) -> BoundLaunch:
        return BoundLaunch(self.prepared(tensors, settings), tensors)
