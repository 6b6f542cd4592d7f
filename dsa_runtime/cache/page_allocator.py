"""`PageAllocator`: tracks, on the host, the free pages and each sequence's pages."""

from array import array
from collections import Counter
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from dsa_runtime.cache.key_format import PAGE_TOKENS, pages_for
from dsa_runtime.errors import ArgumentError, DSAError

Int32Array = npt.NDArray[np.int32]


class CacheFullError(DSAError, RuntimeError):
    """The key cache has too few free pages. Nothing was changed."""


class PageCopy(NamedTuple):
    source: int
    target: int


class PageAllocator:
    """Reuses the most recently freed page first, so that little memory is ever touched."""

    def __init__(self, pages: int) -> None:
        self.total = pages
        self._free = array("i", range(pages - 1, -1, -1))  # taken from the end
        self._tables: dict[Hashable, array[int]] = {}
        self._other_holders = Counter[int]()  # a shared page's reference count, minus one
        self.lengths: dict[Hashable, int] = {}

    @property
    def free_pages(self) -> int:
        return len(self._free)

    def length(self, sequence: Hashable) -> int:
        if sequence not in self.lengths:
            raise ArgumentError(f"the cache holds no sequence {sequence!r}")
        return self.lengths[sequence]

    def grow(self, counts: Mapping[Hashable, int]) -> list[PageCopy]:
        """Lengthen all the sequences, opening new ones, or raise and change nothing.

        A sequence that would write into a shared page gets its own page (copy on write). The
        caller must make the copies that are returned.
        """
        ends = {name: self.lengths.get(name, 0) + count for name, count in counts.items()}
        leaving = self._writers_of_shared_pages(counts) if self._other_holders else []
        needed = sum(pages_for(end) - len(self._tables.get(name, ())) for name, end in ends.items())
        self._check_room(needed + len(leaving), f"{sum(counts.values())} more tokens need")
        copies = [self._own_last_page(name) for name in leaving]
        for name, end in ends.items():
            self.resize(name, end)
        return copies

    def fork(self, source: Hashable, sequence: Hashable, copy_now: bool) -> list[PageCopy]:
        """Open `sequence` on the pages of `source`.

        A partial last page is copied now if `copy_now`, or else when either sequence next grows.
        """
        length = self.length(source)
        if sequence in self.lengths:
            raise ArgumentError(f"the cache already holds a sequence {sequence!r}; free it first")
        copies = copy_now and length % PAGE_TOKENS > 0
        self._check_room(copies, f"the last tokens of {source!r} need")
        self._tables[sequence], self.lengths[sequence] = self._tables[source][:], length
        self._other_holders.update(self._tables[source])
        return [self._own_last_page(sequence)] if copies else []

    def slots_to_copy(self, counts: Mapping[Hashable, int]) -> dict[Hashable, range]:
        """For each sequence that `grow(counts)` would give a copy, the slots that it needs."""
        starts = {
            name: self._tables[name][-1] * PAGE_TOKENS
            for name in self._writers_of_shared_pages(counts)
        }
        return {
            name: range(start, start + self.lengths[name] % PAGE_TOKENS)
            for name, start in starts.items()
        }

    def resize(self, sequence: Hashable, length: int) -> None:
        table = self._tables.setdefault(sequence, array("i"))
        more = pages_for(length) - len(table)
        source, target = (self._free, table) if more > 0 else (table, self._free)
        if more:
            moved = source[-abs(more) :][::-1]
            if more < 0 and self._other_holders:
                moved = array("i", filter(self._release, moved))
            target.extend(moved)
            del source[-abs(more) :]
        self.lengths[sequence] = length

    def drop(self, sequence: Hashable) -> None:
        self.resize(sequence, 0)
        del self._tables[sequence], self.lengths[sequence]

    def last_tokens(
        self, counts: Mapping[Hashable, int]
    ) -> tuple[Int32Array, Int32Array, Int32Array]:
        """`locate` for the last `count` tokens of each sequence."""
        spans = {}
        for name, count in counts.items():
            if count > (end := self.length(name)):
                raise ArgumentError(
                    f"sequence {name!r} holds {end} tokens, so not {count} new ones"
                )
            spans[name] = range(end - count, end)
        return self.locate(spans)

    def locate(self, spans: Mapping[Any, range]) -> tuple[Int32Array, Int32Array, Int32Array]:
        """The sequences' page table, and each token's row in that table and position."""
        ends = [span.stop for span in spans.values()]
        width = pages_for(max(ends, default=0))
        table = np.zeros((len(ends), width), np.int32)
        for row, name in enumerate(spans):
            pages = self._tables[name][:width]
            table[row, : len(pages)] = pages
        sizes = np.array([len(span) for span in spans.values()], np.int64)
        owners = np.arange(len(ends), dtype=np.int32).repeat(sizes)
        positions = np.arange(len(owners)) + (np.array(ends, np.int64) - sizes.cumsum())[owners]
        return table, owners, positions.astype(np.int32)

    def _check_room(self, pages: int, purpose: str) -> None:
        if pages > self.free_pages:
            raise CacheFullError(
                f"the key cache is full: {purpose} {pages:d} pages, "
                f"and {self.free_pages} of {self.total} are free; free a sequence"
            )

    def _writers_of_shared_pages(self, counts: Mapping[Hashable, int]) -> list[Hashable]:
        """The sequences that need a copy. If all holders of a page write, the last keeps it."""
        writers, gone = [], Counter[int]()
        for name, count in counts.items():
            if count and self.lengths.get(name, 0) % PAGE_TOKENS:
                page = self._tables[name][-1]
                if gone[page] < self._other_holders[page]:
                    gone[page] += 1
                    writers.append(name)
        return writers

    def _own_last_page(self, sequence: Hashable) -> PageCopy:
        table = self._tables[sequence]
        shared, table[-1] = table[-1], self._free.pop()
        self._release(shared)
        return PageCopy(shared, table[-1])

    def _release(self, page: int) -> bool:
        """Drop one reference to a page, and return whether the page is now free."""
        others = self._other_holders.pop(page, 0)
        if others > 1:
            self._other_holders[page] = others - 1
        return others == 0


def slots_of(table: Int32Array, owners: Int32Array, positions: Int32Array) -> Int32Array:
    return table[owners, positions // PAGE_TOKENS] * PAGE_TOKENS + positions % PAGE_TOKENS
