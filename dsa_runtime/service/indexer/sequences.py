"""The indexer's open sequences and their pages. Rank 0 keeps these books, on the event loop.

The ranks hold nothing but cache bytes. A step counts once the length here has grown, so a step
that fails leaves its sequence as it was, whatever it wrote past the end.
"""

import asyncio
import time
from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

import numpy as np
import numpy.typing as npt

from dsa_runtime.cache.key_format import PAGE_TOKENS, pages_for
from dsa_runtime.protocol.refusal import ServiceError, quoted, too_large, unavailable
from dsa_runtime.service.config import ServiceConfig

Pages = npt.NDArray[np.int32]

# How many closed sequences can still be told from lost ones.
_REMEMBERED = 1 << 14


@dataclass
class Layer:
    """One layer's keys in one sequence."""

    pages: Pages = field(default_factory=lambda: np.empty(0, np.int32))
    length: int = 0
    last_step: Hashable = None
    """What identifies the step that was appended last."""


@dataclass
class OpenSequence:
    name: str
    group: int
    layers: dict[int, Layer] = field(default_factory=dict)
    started: bool = False
    """Whether a step has succeeded."""
    turn: asyncio.Lock = field(default_factory=asyncio.Lock)
    open_steps: int = 0
    last_used: float = field(default_factory=time.monotonic)


class PagePool:
    """One group's pages. The last freed is the first reused, so few are ever touched."""

    def __init__(self, pages: int) -> None:
        self.total = self.free = pages
        self.sequences = 0
        self._stack = np.arange(pages, dtype=np.int32)[::-1].copy()

    def resize(self, layer: Layer, tokens: int) -> None:
        """Give `layer` exactly the pages that hold `tokens`."""
        pages = pages_for(tokens)
        if not (more := pages - len(layer.pages)):
            return
        if pages > self.total:
            raise too_large(
                f"the sequence would hold {tokens} keys, and the cache holds "
                f"{self.total * PAGE_TOKENS} (--cache-tokens)"
            )
        if more > self.free:
            raise unavailable(
                f"the key cache is full: the step needs {more} pages and {self.free} of "
                f"{self.total} are free (--cache-tokens); end a sequence, or try again"
            )
        if more > 0:
            taken = self._stack[self.free - more : self.free][::-1]
            layer.pages = np.concatenate([layer.pages, taken])
        else:
            self._stack[self.free : self.free - more] = layer.pages[pages:][::-1]
            layer.pages = layer.pages[:pages]
        self.free -= more


class Sequences:
    """Opens, finds, expires and closes sequences."""

    def __init__(self, groups: int, config: ServiceConfig) -> None:
        self.pools = [PagePool(config.cache_pages) for _ in range(groups)]
        self._config = config
        self._open: OrderedDict[str, OpenSequence] = OrderedDict()  # the longest idle first
        self._fates: OrderedDict[str, str] = OrderedDict()
        self._since = time.monotonic()

    async def hold(self, name: str, place: Callable[[], int] | None) -> OpenSequence | None:
        """Hold a sequence until `release`, after the steps that came before. None if there is none.

        With `place`, which picks its group, a sequence is opened instead. It stays only if the
        holder marks it `started`.
        """
        self.expire()
        while (sequence := self._open.get(name) or self._start(name, place)) is not None:
            sequence.open_steps += 1
            try:
                await sequence.turn.acquire()
            except asyncio.CancelledError:
                sequence.open_steps -= 1
                raise
            if self._open.get(name) is sequence:
                return sequence
            self.release(sequence)  # an earlier step closed it
        return None

    def release(self, sequence: OpenSequence) -> None:
        sequence.open_steps -= 1
        sequence.turn.release()
        if self._open.get(sequence.name) is not sequence:
            return
        if sequence.started:
            sequence.last_used = time.monotonic()
            self._open.move_to_end(sequence.name)
        else:
            self.close(sequence, None)

    def close(self, sequence: OpenSequence, fate: str | None) -> None:
        """Free a sequence. `fate` completes "sequence X ..." for a step that comes too late."""
        pool = self.pools[sequence.group]
        for layer in sequence.layers.values():
            pool.resize(layer, 0)
        pool.sequences -= 1
        del self._open[sequence.name]
        if fate is not None:
            self._fates[sequence.name] = fate
            self._fates.move_to_end(sequence.name)
            if len(self._fates) > _REMEMBERED:
                self._fates.popitem(last=False)

    def expire(self) -> None:
        timeout, idle = self._config.sequence_timeout, []
        for sequence in self._open.values():
            if time.monotonic() - sequence.last_used < timeout:
                break
            if not sequence.open_steps:
                idle.append(sequence)
        for sequence in idle:
            self.close(sequence, f"expired after {timeout} s without a step (--sequence-timeout)")

    def missing(self, name: str) -> ServiceError:
        """Why there is no sequence of this name."""
        lost = (
            f"is lost, or was never started: this server came up "
            f"{time.monotonic() - self._since:.0f} s ago, and a restart loses every sequence"
        )
        return ServiceError(
            f"sequence {quoted(name)} {self._fates.get(name, lost)}; "
            "send its keys again from position 0, with sequence_start",
            404,
        )

    def _start(self, name: str, place: Callable[[], int] | None) -> OpenSequence | None:
        if place is None:
            return None
        if len(self._open) >= self._config.max_sequences:
            raise unavailable(
                f"{len(self._open)} sequences are open, which is the limit (--max-sequences); "
                "end one, or try again"
            )
        sequence = self._open[name] = OpenSequence(name, place())
        self.pools[sequence.group].sequences += 1
        return sequence
