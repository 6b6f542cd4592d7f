"""`PoolingKeyCache`: a cache that pools several tokens into each key.

A pooled key exists only once all its tokens do. Until then the cache keeps those tokens' inputs.
"""

import itertools
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from dsa_runtime.arguments import check_integer, check_tensor
from dsa_runtime.cache.key_format import pages_for
from dsa_runtime.cache.page_allocator import Int32Array, slots_of
from dsa_runtime.cache.paged import (
    Counts,
    PagedKeyCache,
    check_counts,
    check_name,
    counts_for_append,
)
from dsa_runtime.cache.windows import Windows
from dsa_runtime.config.limits import MAX_COLUMNS
from dsa_runtime.errors import ArgumentError
from dsa_runtime.tracing import between_graphs

# Copies in one launch. With views, an idle sequence would keep a whole batch's rows alive.
_split_copies: Callable[[Tensor, list[int]], Any] = torch.split_with_sizes_copy


class Pooling(NamedTuple):
    """How a model makes keys from float32 `[tokens, width]` rows."""

    tokens_per_key: int
    width: int
    pool: Callable[[Tensor], Tensor]
    """From `[keys, earlier_tokens + tokens_per_key, width]` to `[keys, head size]`."""
    earlier_tokens: int = 0
    """How many tokens before its own a key also pools. Before position 0, rows are all -inf."""

    def check_tokens(self, keys: Tensor, device: torch.device) -> Tensor:
        name = "keys (the front end's, before pooling)"
        return check_tensor(name, keys, (torch.float32,), ["tokens", self.width], device)

    def padding(self, device: torch.device) -> Tensor:
        """The rows that stand in for tokens before position 0."""
        shape = self.earlier_tokens, self.width
        return torch.full(shape, -torch.inf, dtype=torch.float32, device=device)

    def first_needed(self, length: int) -> int:
        """The first token that the next key pools, in a sequence of `length` tokens."""
        return length - length % self.tokens_per_key - self.earlier_tokens

    @property
    def span(self) -> int:
        """How many tokens a key pools in all."""
        return self.earlier_tokens + self.tokens_per_key

    def keys_at(self, rows: Tensor, indices: Tensor) -> Tensor:
        """Pool the rows at `indices`, which lists `span` rows for each key."""
        return self.pool(rows[indices.view(-1, self.span)])

    def of_sequence(self, tokens: Tensor) -> Tensor:
        arange = partial(torch.arange, device=tokens.device)
        starts = arange(len(tokens) // self.tokens_per_key) * self.tokens_per_key
        rows = torch.cat([self.padding(tokens.device), tokens])
        return self.keys_at(rows, starts[:, None] + arange(self.span))


class _Tail(NamedTuple):
    """The inputs of a sequence's newest tokens. They are never modified, so forks share them."""

    length: int
    """The sequence's length in tokens."""
    rows: Tensor

    @property
    def first(self) -> int:
        return self.length - len(self.rows)


class PoolingKeyCache(PagedKeyCache):
    """The cache that `IndexerFrontEnd.new_cache` returns for a model that pools tokens.

    `append`, `windows`, `truncate` and `sequences` count tokens. Pages, slots, `store` and `read`
    count pooled keys.

    Args:
        max_rewind: `truncate` can go back this many tokens from a sequence's greatest length.
    """

    def __init__(
        self, pooling: Pooling, pages: int, *, max_rewind: int = 32, **options: Any
    ) -> None:
        self._max_rewind = check_integer("max_rewind", max_rewind, 0, MAX_COLUMNS)
        super().__init__(pages, **options)
        self._pooling, self._empty = pooling, _Tail(0, pooling.padding(self.device))
        self.tokens_per_key = pooling.tokens_per_key
        self._tails: dict[Hashable, _Tail] = {}

    @property
    def sequences(self) -> dict[Hashable, int]:
        return {name: tail.length for name, tail in self._tails.items()}

    @between_graphs
    @torch.no_grad()
    def append(self, sequence: Hashable | Counts, keys: Tensor) -> Windows:
        """Add tokens, store the pooled keys that they complete, and return their windows."""
        keys, group = self._pooling.check_tokens(keys, self.device), self._pooling.tokens_per_key
        counts = counts_for_append(sequence, len(keys))
        before = [self._tails.get(name, self._empty) for name in counts]
        sizes = list(zip(counts, before, counts.values(), strict=True))
        finished = {name: (tail.length % group + count) // group for name, tail, count in sizes}
        lengths = {name: tail.length + count for name, tail, count in sizes}
        with self._growing(finished):
            rows, starts, kept = self._concatenate(before, keys, list(counts.values()))
            pooled = np.add.outer(_listed(starts), np.arange(self._pooling.span, dtype=np.int32))
            arrays = slots_of(*self._allocator.last_tokens(finished)), pooled.ravel(), _listed(kept)
            windows, (slots, pooled_rows, kept_rows) = self._token_windows(lengths, counts, *arrays)
            if len(pooled):
                self._write(self._pooling.keys_at(rows, pooled_rows), slots)
            tails = _split_copies(rows.index_select(0, kept_rows), list(map(len, kept)))
        self._tails.update(zip(counts, map(_Tail, lengths.values(), tails), strict=True))
        return windows

    def reserve(self, counts: Counts) -> Tensor:
        raise ArgumentError(
            "a cache that pools learns on the host which keys a step completes, so it cannot "
            "reserve; call append() outside the graph, and capture select()"
        )

    @between_graphs
    def windows(self, counts: Counts) -> Windows:
        counts = check_counts(counts)
        lengths = {name: self._tail(name).length for name in counts}
        for name, count in counts.items():
            check_integer(f"the count of sequence {name!r}", count, 0, lengths[name])
        return self._token_windows(lengths, counts)[0]

    @between_graphs
    def fork(self, source: Hashable, sequence: Hashable) -> None:
        super().fork(source, sequence)
        self._tails[sequence] = self._tails[source]

    @between_graphs
    def truncate(self, sequence: Hashable, length: int) -> None:
        """Keep only the first `length` tokens. The cache must still hold the next key's tokens."""
        tail, pooling = self._tail(sequence), self._pooling
        length = check_integer("length", length, 0, tail.length)
        if length and pooling.first_needed(length) < min(tail.first, length):
            group = pooling.tokens_per_key
            least = -(-(tail.first + pooling.earlier_tokens) // group) * group
            raise ArgumentError(
                f"sequence {sequence!r} can go back to {least} tokens, but not to {length}: the "
                f"earlier ones are already pooled; raise max_rewind ({self._max_rewind}), "
                "or truncate to 0 and append them again"
            )
        super().truncate(sequence, length // pooling.tokens_per_key)
        rows = tail.rows[: max(length - tail.first, 0)]
        self._tails[sequence] = _Tail(length, rows) if length else self._empty

    @between_graphs
    def free(self, sequence: Hashable) -> None:
        super().free(sequence)
        del self._tails[sequence]

    def _tail(self, sequence: Hashable) -> _Tail:
        self._allocator.length(check_name(sequence))
        return self._tails[sequence]

    def _concatenate(
        self, tails: list[_Tail], keys: Tensor, counts: list[int]
    ) -> tuple[Tensor, list[range], list[range]]:
        """Concatenate each sequence's tail and new rows.

        Also return, for each sequence, the indices at which its new keys start, and the indices of
        the rows that become its next tail.
        """
        first_needed, group = self._pooling.first_needed, self._pooling.tokens_per_key
        parts, starts, kept, taken, end = [keys[:0]], [], [], 0, 0
        for tail, count in zip(tails, counts, strict=True):
            parts += tail.rows, keys[taken : taken + count]
            origin, length = end - tail.first, tail.length + count  # token t is row `origin + t`
            taken, end = taken + count, origin + length
            stop = origin + first_needed(length)
            starts.append(range(origin + first_needed(tail.length), stop, group))
            oldest = max(first_needed(max(length - self._max_rewind, 0)), tail.first)
            kept.append(range(origin + oldest, end))
        return torch.cat(parts), starts, kept

    def _token_windows(
        self, lengths: Counts, counts: Counts, *others: Int32Array
    ) -> tuple[Windows, Sequence[Tensor]]:
        """`_windows` for the last `counts` tokens of sequences of `lengths` tokens."""
        spans = {
            name: range(lengths[name] - count, lengths[name]) for name, count in counts.items()
        }
        table, owners, positions = self._allocator.locate(spans)
        seen = (int(positions.max(initial=-1)) + 1) // self._pooling.tokens_per_key
        return self._windows(table[:, : max(pages_for(seen), 1)], owners, positions, *others)


def _listed(ranges: Sequence[range]) -> Int32Array:
    return np.fromiter(itertools.chain.from_iterable(ranges), np.int32)
