"""The indexer's open sequences, and the cache pages that each holds. Kept on rank 0's event loop.

The ranks hold only the cache's bytes. A step that fails is therefore undone by setting the length
back here, whatever the step wrote past that length.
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
from dsa_runtime.service.indexer.bounded_dict import BoundedDict
from dsa_runtime.service.indexer.step import SequenceStep
from dsa_runtime.service.metrics import Metrics

ENDED = "has ended"
# How many closed sequences are remembered, to tell a late step why its sequence is gone.
_REMEMBERED = 1 << 15


@dataclass(eq=False, slots=True)
class Incarnation:
    """Tells a sequence from former ones of its name, by identity. Holds its first step's id."""

    request_id: str | int | None


class LayerLength(NamedTuple):
    """The length of one layer of a sequence."""

    tokens: int = 0
    tokens_per_key: int = 1

    @property
    def keys(self) -> int:
        return self.tokens // self.tokens_per_key

    def __str__(self) -> str:
        return f"{self.tokens} {'keys' if self.tokens_per_key == 1 else 'tokens'}"


_NOTHING = LayerLength()


@dataclass
class OpenSequence:
    name: str
    owner: str | None
    """The `sequence_owner` of the first step. Every later step must have the same, or also none."""
    incarnation: Incarnation
    group: int
    allocator: PageAllocator
    """Shared by the group's sequences. It knows each layer that has tokens as `(name, layer)`."""
    held: dict[int, LayerLength] = field(default_factory=dict)
    last_steps: dict[int, Hashable] = field(default_factory=dict)
    """For each layer that has had keys, its last step's position and digest, to allow a retry."""
    first_step: bytes | None = None
    """The fingerprint of the step that started the sequence, once that step has succeeded."""
    busy: bool = False
    last_used: float = field(default_factory=time.monotonic)

    def holds(self, layer: int) -> LayerLength:
        return self.held.get(layer, _NOTHING)

    def cut(self, layer: int, length: int) -> None:
        self.resize(layer, self.holds(layer)._replace(tokens=length))

    def resize(self, layer: int, held: LayerLength) -> None:
        """Set a layer's length and give it the pages for that, or refuse and change nothing."""
        allocator, pages = self.allocator, pages_for(held.keys)
        more = pages - pages_for(self.holds(layer).keys)
        if held.tokens > MAX_COLUMNS:
            raise too_large(f"the sequence would hold {held}; the limit is {MAX_COLUMNS}")
        if pages > allocator.total:
            raise too_large(
                f"the sequence would hold {held.keys} keys, and the cache holds "
                f"{allocator.total * PAGE_TOKENS} (--cache-tokens)"
            )
        if more > allocator.free_pages:
            raise unavailable(
                f"the key cache is full: the step needs {more} pages and {allocator.free_pages} of "
                f"{allocator.total} are free (--cache-tokens); end a sequence, or try again"
            )
        if held.tokens:
            allocator.resize((self.name, layer), held.keys)
            self.held[layer] = held
        elif self.held.pop(layer, None):
            allocator.drop((self.name, layer))

    def layers_past(self, length: int, only: int | None) -> list[int]:
        """The layers that are longer than `length`. If `only` is given, just that one is tried."""
        layers = list(self.last_steps) if only is None else [only]
        if length > (longest := max(map(self.holds, layers), default=_NOTHING)).tokens:
            which = "the longest layer" if only is None else f"layer {only}"
            raise ServiceError(
                f"truncate is {length}, but {which} of sequence {quoted(self.name)} holds {longest}"
            )
        return [layer for layer in layers if self.holds(layer).tokens > length]


class Sequences:
    """Opens, finds, expires and closes sequences."""

    def __init__(self, groups: int, config: ServiceConfig, metrics: Metrics) -> None:
        self._config = config
        self._allocators = [PageAllocator(config.cache_pages) for _ in range(groups)]
        self._counts = [0] * groups
        self._open: OrderedDict[str, OpenSequence] = OrderedDict()  # the longest idle first
        self._close_reasons = BoundedDict[str](_REMEMBERED)
        self._since = time.monotonic()
        for group in range(groups):
            metrics.sequences.labels(group).set_function(partial(self._gauge, group, "open"))
            for state in ("used", "free"):
                gauge = metrics.cache_pages.labels(group, state)
                gauge.set_function(partial(self._gauge, group, state))

    def load(self, group: int) -> tuple[bool, int, int]:
        """A sort key: whether the cache is nearly full, the open sequences, then the pages."""
        allocator = self._allocators[group]
        return (
            allocator.free_pages < allocator.total // 8,
            self._counts[group],
            -allocator.free_pages,
        )

    @contextlib.contextmanager
    def hold(self, step: SequenceStep, place: Callable[[], int]) -> Iterator[OpenSequence | None]:
        """Yield the step's sequence, or None if it has none. It cannot expire inside the block.

        A step with `sequence_start` opens a sequence on the group that `place` picks. If that step
        fails, the sequence is closed again.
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
            if sequence.first_step is None:
                self.close(sequence, None)
            elif sequence.name in self._open:
                self._open.move_to_end(sequence.name)

    def close(self, sequence: OpenSequence, reason: str | None) -> None:
        """Free a sequence. `reason` completes "sequence X ..." for a step that comes too late."""
        for layer in sequence.last_steps:
            sequence.cut(layer, 0)
        self._counts[sequence.group] -= 1
        del self._open[sequence.name]
        if reason is not None:
            self._close_reasons[sequence.name, sequence.owner] = reason

    def has_ended(self, step: SequenceStep) -> bool:
        """Whether the last sequence of this name and owner was closed by `sequence_end`."""
        return self._close_reasons.get((step.sequence, step.owner)) == ENDED

    def missing(self, step: SequenceStep) -> ServiceError:
        """The error for a step whose sequence is not open."""
        reason = self._close_reasons.get((step.sequence, step.owner))
        if step.end and step.owner is not None:  # its first step may still be on the way
            self._close_reasons[step.sequence, step.owner] = ENDED
        if step.sequence in self._open and (reason is None or step.owner is None):
            return self._taken(step, 404)
        reason = reason or (
            f"is lost, or was never started: this server came up "
            f"{time.monotonic() - self._since:.0f} s ago, and a restart loses every sequence"
        )
        return ServiceError(
            f"sequence {quoted(step.sequence)} {reason}; "
            "send its keys again from position 0, with sequence_start",
            404,
        )

    def _taken(self, step: SequenceStep, status: int) -> ServiceError:
        return ServiceError(
            f"sequence {quoted(step.sequence)} belongs to another client (its sequence_owner "
            "differs); use another sequence_id, or wait until that client ends it or leaves it "
            f"idle for {self._config.sequence_timeout} s",
            status,
        )

    def _find(self, step: SequenceStep, place: Callable[[], int]) -> OpenSequence | None:
        sequence = self._open.get(step.sequence)
        if sequence is not None and sequence.owner == step.owner:
            return sequence
        if not step.start or (step.owner is not None and self.has_ended(step)):
            return None
        if sequence is not None:
            raise self._taken(step, 400)
        if len(self._open) >= self._config.max_sequences:
            raise unavailable(
                f"{len(self._open)} sequences are open, which is the limit (--max-sequences); "
                "end one, or try again"
            )
        group = place()
        self._counts[group] += 1
        sequence = self._open[step.sequence] = OpenSequence(
            step.sequence, step.owner, Incarnation(step.request_id), group, self._allocators[group]
        )
        return sequence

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
        free, total = self._allocators[group].free_pages, self._allocators[group].total
        return {"open": self._counts[group], "free": free, "used": total - free}[quantity]
