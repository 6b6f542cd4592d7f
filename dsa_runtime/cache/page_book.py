"""`PageBook`: which pages of a key cache are free, and which each sequence holds, on the host."""

from array import array
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import numpy.typing as npt

from dsa_runtime.cache.key_format import PAGE_TOKENS, pages_for
from dsa_runtime.errors import ArgumentError, DSAError

Indices = npt.NDArray[np.int32]


class CacheFullError(DSAError, RuntimeError):
    """The key cache has too few free pages. Nothing was changed."""


class PageBook:
    """The page that was freed last is the first to be used again, so few are ever touched."""

    def __init__(self, pages: int) -> None:
        self.total = pages
        self._free = array("i", range(pages - 1, -1, -1))  # taken from the end
        self._tables: dict[Hashable, array[int]] = {}
        self.lengths: dict[Hashable, int] = {}

    @property
    def free_pages(self) -> int:
        return len(self._free)

    def length(self, sequence: Hashable) -> int:
        if sequence not in self.lengths:
            raise ArgumentError(f"the cache holds no sequence {sequence!r}")
        return self.lengths[sequence]

    def grow(self, counts: Mapping[Hashable, int]) -> None:
        """Lengthen every sequence, opening new ones, or none of them."""
        ends = {name: self.lengths.get(name, 0) + count for name, count in counts.items()}
        needed = sum(pages_for(end) - len(self._tables.get(name, ())) for name, end in ends.items())
        if needed > self.free_pages:
            raise CacheFullError(
                f"the key cache is full: {sum(counts.values())} more tokens need {needed} pages, "
                f"and {self.free_pages} of {self.total} are free; free a sequence"
            )
        for name, end in ends.items():
            self.resize(name, end)

    def resize(self, sequence: Hashable, length: int) -> None:
        table = self._tables.setdefault(sequence, array("i"))
        more = pages_for(length) - len(table)
        giver, taker = (self._free, table) if more > 0 else (table, self._free)
        if more:
            taker.extend(giver[-abs(more) :][::-1])
            del giver[-abs(more) :]
        self.lengths[sequence] = length

    def drop(self, sequence: Hashable) -> None:
        self.resize(sequence, 0)
        del self._tables[sequence], self.lengths[sequence]

    def last_tokens(self, counts: Mapping[Hashable, int]) -> tuple[Indices, Indices, Indices]:
        """`locate` for the last `count` tokens of each sequence."""
        spans = {}
        for name, count in counts.items():
            if count > (end := self.length(name)):
                raise ArgumentError(
                    f"sequence {name!r} holds {end} tokens, so not {count} new ones"
                )
            spans[name] = range(end - count, end)
        return self.locate(spans)

    def locate(self, spans: Mapping[Any, range]) -> tuple[Indices, Indices, Indices]:
        """The sequences' page table, and the table row and position of each token of `spans`."""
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


def slots_of(table: Indices, owners: Indices, positions: Indices) -> Indices:
    return table[owners, positions // PAGE_TOKENS] * PAGE_TOKENS + positions % PAGE_TOKENS
