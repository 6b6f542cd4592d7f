"""The indexer's open sequences, and the cache pages that each holds. Kept on rank 0's event loop.

The ranks hold nothing but cache bytes. So a step that fails is undone by setting the length back
here, whatever it wrote past that length.
"""

import asyncio
import contextlib
import time
from collections import OrderedDict
from collections.abc import AsyncIterator, Callable, Hashable
from dataclasses import dataclass, field
from functools import partial

from dsa_runtime.cache.key_format import PAGE_TOKENS, pages_for
from dsa_runtime.cache.page_book import PageBook
from dsa_runtime.protocol.refusal import ServiceError, quoted, too_large, unavailable
from dsa_runtime.service.config import ServiceConfig
from dsa_runtime.service.metrics import Metrics
from dsa_runtime.settings.limits import MAX_COLUMNS

# How many closed sequences can still be told from lost ones.
_REMEMBERED = 1 << 14


@dataclass
class OpenSequence:
    name: str
    group: int
    book: PageBook
    """The group's. Each layer that has keys stands in it as `(name, layer)`."""
    last_steps: dict[int, Hashable] = field(default_factory=dict)
    """For each layer that has keys, what identifies the step that was appended last."""
    started: bool = False
    """Whether a step has succeeded."""
    turn: asyncio.Lock = field(default_factory=asyncio.Lock)
    last_used: float = field(default_factory=time.monotonic)

    def length(self, layer: int) -> int:
        return self.book.lengths.get((self.name, layer), 0)

    def resize(self, layer: int, length: int) -> None:
        """Give a layer exactly the pages for `length` keys, or refuse and change nothing."""
        book, more = self.book, pages_for(length) - pages_for(self.length(layer))
        if length > MAX_COLUMNS:
            raise too_large(f"the sequence would hold {length} keys; the limit is {MAX_COLUMNS}")
        if pages_for(length) > book.total:
            raise too_large(
                f"the sequence would hold {length} keys, and the cache holds "
                f"{book.total * PAGE_TOKENS} (--cache-tokens)"
            )
        if more > book.free_pages:
            raise unavailable(
                f"the key cache is full: the step needs {more} pages and {book.free_pages} of "
                f"{book.total} are free (--cache-tokens); end a sequence, or try again"
            )
        if length:
            book.resize((self.name, layer), length)
        else:
            book.drop((self.name, layer))


class Sequences:
    """Opens, finds, expires and closes sequences."""

    def __init__(self, groups: int, config: ServiceConfig, metrics: Metrics) -> None:
        self._config = config
        self._books = [PageBook(config.cache_pages) for _ in range(groups)]
        self._counts = [0] * groups
        self._open: OrderedDict[str, OpenSequence] = OrderedDict()  # the longest idle first
        self._fates: OrderedDict[str, str] = OrderedDict()
        self._since = time.monotonic()
        for group in range(groups):
            metrics.sequences.labels(group).set_function(partial(self._gauge, group, "open"))
            for state in ("used", "free"):
                gauge = metrics.cache_pages.labels(group, state)
                gauge.set_function(partial(self._gauge, group, state))

    def load(self, group: int) -> tuple[bool, int, int]:
        """Orders the groups: by whether the cache is nearly full, by sequences, then by pages."""
        book = self._books[group]
        return book.free_pages < book.total // 8, self._counts[group], -book.free_pages

    @contextlib.asynccontextmanager
    async def hold(
        self, name: str, place: Callable[[], int] | None
    ) -> AsyncIterator[OpenSequence | None]:
        """Have a sequence to oneself, after the steps that came before. None if there is none.

        With `place`, which picks its group, a sequence is opened instead. It stays only if the
        holder marks it `started`.
        """
        self._expire()
        while (sequence := self._open.get(name) or self._start(name, place)) is not None:
            async with sequence.turn:
                if self._open.get(name) is not sequence:
                    continue  # an earlier step closed it
                try:
                    yield sequence
                finally:
                    if not sequence.started:
                        self.close(sequence, None)
                    elif self._open.get(name) is sequence:
                        sequence.last_used = time.monotonic()
                        self._open.move_to_end(name)
                return
        yield None

    def close(self, sequence: OpenSequence, fate: str | None) -> None:
        """Free a sequence. `fate` completes "sequence X ..." for a step that comes too late."""
        for layer in sequence.last_steps:
            sequence.resize(layer, 0)
        self._counts[sequence.group] -= 1
        del self._open[sequence.name]
        if fate is not None:
            self._fates[sequence.name] = fate
            self._fates.move_to_end(sequence.name)
            if len(self._fates) > _REMEMBERED:
                self._fates.popitem(last=False)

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
        group = place()
        self._open[name] = OpenSequence(name, group, self._books[group])
        self._counts[group] += 1
        return self._open[name]

    def _expire(self) -> None:
        timeout, idle = self._config.sequence_timeout, []
        for sequence in self._open.values():
            if time.monotonic() - sequence.last_used < timeout:
                break
            if not sequence.turn.locked():
                idle.append(sequence)
        for sequence in idle:
            self.close(sequence, f"expired after {timeout} s without a step (--sequence-timeout)")

    def _gauge(self, group: int, quantity: str) -> int:
        self._expire()
        free, total = self._books[group].free_pages, self._books[group].total
        return {"open": self._counts[group], "free": free, "used": total - free}[quantity]
