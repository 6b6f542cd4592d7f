"""The indexer's open sequences, and the cache pages that each holds. Kept on rank 0's event loop.

The ranks hold nothing but cache bytes. So a step that fails is undone by setting the length back
here, whatever it wrote past that length.
"""

import contextlib
import time
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from dsa_runtime.cache.key_format import PAGE_TOKENS, pages_for
from dsa_runtime.cache.page_allocator import PageAllocator
from dsa_runtime.config.limits import MAX_COLUMNS
from dsa_runtime.protocol.refusal import ServiceError, quoted, too_large, unavailable
from dsa_runtime.service.config import ServiceConfig
from dsa_runtime.service.indexer.recent import Recent
from dsa_runtime.service.indexer.step import SequenceStep
from dsa_runtime.service.metrics import Metrics

ENDED = "has ended"
# How many closed sequences, and owners of them, can still be told from lost ones.
_REMEMBERED = 1 << 15


@dataclass(eq=False, slots=True)
class Opening:
    """Stands for one sequence among those that have had the same name."""

    request_id: str | int | None


class Held(NamedTuple):
    """How much a layer holds."""

    tokens: int = 0
    tokens_per_key: int = 1

    @property
    def keys(self) -> int:
        return self.tokens // self.tokens_per_key

    def __str__(self) -> str:
        return f"{self.tokens} {'keys' if self.tokens_per_key == 1 else 'tokens'}"


_NOTHING = Held()


@dataclass
class OpenSequence:
    name: str
    opening: Opening
    group: int
    book: PageAllocator
    """The group's. Each layer that has tokens stands in it as `(name, layer)`, with its keys."""
    held: dict[int, Held] = field(default_factory=dict)
    """For each layer that has tokens."""
    last_steps: dict[int, Hashable] = field(default_factory=dict)
    """For each layer that has had keys, what identifies the step that may be repeated."""
    owners: set[str | None] = field(default_factory=set)
    """The `sequence_owner` of each step that has succeeded."""
    busy: bool = False
    last_used: float = field(default_factory=time.monotonic)

    def holds(self, layer: int) -> Held:
        return self.held.get(layer, _NOTHING)

    def length(self, layer: int) -> int:
        """In tokens."""
        return self.holds(layer).tokens

    def cut(self, layer: int, length: int) -> None:
        self.resize(layer, self.holds(layer)._replace(tokens=length))

    def resize(self, layer: int, held: Held) -> None:
        """Give a layer exactly the pages for so much, or refuse and change nothing."""
        book, pages = self.book, pages_for(held.keys)
        more = pages - pages_for(self.holds(layer).keys)
        if held.tokens > MAX_COLUMNS:
            raise too_large(f"the sequence would hold {held}; the limit is {MAX_COLUMNS}")
        if pages > book.total:
            raise too_large(
                f"the sequence would hold {held.keys} keys, and the cache holds "
                f"{book.total * PAGE_TOKENS} (--cache-tokens)"
            )
        if more > book.free_pages:
            raise unavailable(
                f"the key cache is full: the step needs {more} pages and {book.free_pages} of "
                f"{book.total} are free (--cache-tokens); end a sequence, or try again"
            )
        if held.tokens:
            book.resize((self.name, layer), held.keys)
            self.held[layer] = held
        elif self.held.pop(layer, None):
            book.drop((self.name, layer))

    def layers_past(self, length: int, only: int | None) -> list[int]:
        """The layers, of all or of `only` one, that truncating to `length` would cut."""
        layers = list(self.last_steps) if only is None else [only]
        if length > (longest := max(map(self.holds, layers), default=_NOTHING)).tokens:
            which = "the longest layer" if only is None else f"layer {only}"
            raise ServiceError(
                f"truncate is {length}, but {which} of sequence {quoted(self.name)} holds {longest}"
            )
        return [layer for layer in layers if self.length(layer) > length]


class Sequences:
    """Opens, finds, expires and closes sequences."""

    def __init__(self, groups: int, config: ServiceConfig, metrics: Metrics) -> None:
        self._config = config
        self._books = [PageAllocator(config.cache_pages) for _ in range(groups)]
        self._counts = [0] * groups
        self._open: OrderedDict[str, OpenSequence] = OrderedDict()  # the longest idle first
        self._fates = Recent[str](_REMEMBERED)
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

    @contextlib.contextmanager
    def hold(self, step: SequenceStep, place: Callable[[], int]) -> Iterator[OpenSequence | None]:
        """The step's sequence, which does not expire meanwhile. None if it has none.

        A starting step opens one on the group that `place` picks. It stays only if it has an owner
        by the end.
        """
        self._expire()
        if (sequence := self._find(step, place)) is None:
            yield None
            return
        sequence.busy = True
        try:
            yield sequence
        finally:
            sequence.busy, sequence.last_used = False, time.monotonic()
            if not sequence.owners:
                self.close(sequence, None)
            elif sequence.name in self._open:
                self._open.move_to_end(sequence.name)

    def close(self, sequence: OpenSequence, fate: str | None) -> None:
        """Free a sequence. `fate` completes "sequence X ..." for a step that comes too late."""
        for layer in sequence.last_steps:
            sequence.cut(layer, 0)
        self._counts[sequence.group] -= 1
        del self._open[sequence.name]
        if fate is not None:
            for owner in {None, *sequence.owners}:
                self._fates.put((sequence.name, owner), fate)

    def missing(self, step: SequenceStep) -> ServiceError:
        """Why a step has no sequence."""
        fate = self._fates.get((step.sequence, step.owner)) or (
            f"is lost, or was never started: this server came up "
            f"{time.monotonic() - self._since:.0f} s ago, and a restart loses every sequence"
        )
        if step.end and step.owner is not None:  # its first step may still be on the way
            self._fates.put((step.sequence, step.owner), ENDED)
        return ServiceError(
            f"sequence {quoted(step.sequence)} {fate}; "
            "send its keys again from position 0, with sequence_start",
            404,
        )

    def _find(self, step: SequenceStep, place: Callable[[], int]) -> OpenSequence | None:
        name, owner, sequence = step.sequence, step.owner, self._open.get(step.sequence)
        if not step.start:
            return sequence if sequence and (owner is None or owner in sequence.owners) else None
        if owner is not None and self._fates.get((name, owner)) == ENDED:
            return None
        if sequence is not None:
            return sequence
        if len(self._open) >= self._config.max_sequences:
            raise unavailable(
                f"{len(self._open)} sequences are open, which is the limit (--max-sequences); "
                "end one, or try again"
            )
        group = place()
        self._open[name] = OpenSequence(name, Opening(step.request_id), group, self._books[group])
        self._counts[group] += 1
        return self._open[name]

    def _expire(self) -> None:
        timeout, idle = self._config.sequence_timeout, []
        for sequence in self._open.values():
            if time.monotonic() - sequence.last_used < timeout:
                break
            if not sequence.busy:
                idle.append(sequence)
        for sequence in idle:
            self.close(sequence, f"expired after {timeout} s without a step (--sequence-timeout)")

    def _gauge(self, group: int, quantity: str) -> int:
        self._expire()
        free, total = self._books[group].free_pages, self._books[group].total
        return {"open": self._counts[group], "free": free, "used": total - free}[quantity]
