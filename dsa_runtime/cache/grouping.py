"""`Grouping`: for pooled keys, which keys a row sees and what its selection lists."""

import enum
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

from dsa_comm.numbers import as_int
from dsa_runtime.arguments import INDEX_DTYPES, as_tensor, check_flag, check_integer
from dsa_runtime.cache.page_allocator import Int32Array
from dsa_runtime.cache.paged import PagedKeyCache
from dsa_runtime.cache.windows import Windows
from dsa_runtime.config.limits import MAX_COLUMNS
from dsa_runtime.errors import ArgumentError

MAX_TOKENS_PER_KEY = 64
"""With more, a token's position might not fit an int32."""

_Count = TypeVar("_Count", int, Tensor, Int32Array)


class Expansion(enum.Enum):
    """What a selection lists."""

    NONE = "none"
    """The selected keys: tokens, or entries of a compressed cache."""
    GROUPS = "groups"
    """The tokens that the selected keys pool."""
    GROUPS_AND_TAIL = "groups and tail"
    """The same tokens, then the tail: the tokens after the last visible key, up to the row's."""


@dataclass(frozen=True)
class Grouping:
    """Key `g` pools tokens `g * r` to `g * r + r - 1`, and exists once all of them do."""

    tokens_per_key: int = 1
    """The r above."""
    expansion: Expansion | str = Expansion.NONE
    """An `Expansion`, or its value, such as `"groups and tail"`."""
    sees_own_group: bool = True
    """Whether the token that completes a key can select it. If not, that key is its tail."""

    def __post_init__(self) -> None:
        size = check_integer("tokens_per_key", self.tokens_per_key, 1, MAX_TOKENS_PER_KEY)
        sees = check_flag("sees_own_group", self.sees_own_group)
        object.__setattr__(self, "tokens_per_key", size)
        object.__setattr__(self, "sees_own_group", sees)
        try:
            object.__setattr__(self, "expansion", Expansion(self.expansion))
        except ValueError:
            listed = " or ".join(repr(each.value) for each in Expansion)
            raise ArgumentError(f"expansion must be {listed}, got {self.expansion!r}") from None

    @property
    def expands(self) -> bool:
        """Whether a selection lists tokens in place of their pooled keys."""
        return self.expansion is not Expansion.NONE

    @property
    def longest_tail(self) -> int:
        """The most tokens that a selection lists after those of its pooled keys."""
        has_tail = self.expansion is Expansion.GROUPS_AND_TAIL
        return self.tokens_per_key - self.sees_own_group if has_tail else 0

    def result_width(self, k: int) -> int:
        """How many columns a selection of `k` keys has."""
        return k * self.tokens_per_key + self.longest_tail if self.expands else k

    def keys_seen(self, tokens: _Count) -> _Count:
        """How many keys a row sees, if its sequence has `tokens` tokens up to the row's own.

        The result may be negative for a padding row, which has no tokens.
        """
        before = tokens if self.sees_own_group else tokens - 1
        return before // self.tokens_per_key

    def key_lengths(self, lengths: Any) -> Any:
        """`keys_seen` for unchecked lengths. Invalid ones are returned as they are."""
        if self.tokens_per_key == 1 and self.sees_own_group:
            return lengths
        try:
            tokens = as_tensor("lengths", lengths)
        except ArgumentError:
            return lengths
        return self.keys_seen(tokens) if tokens.dtype in INDEX_DTYPES else lengths

    def key_windows(self, windows: Any) -> Any:
        """Convert `Windows` from tokens to keys. Invalid windows are returned as they are."""
        if (self.tokens_per_key == 1 and self.sees_own_group) or not isinstance(windows, Windows):
            return windows
        table, lengths, table_rows, longest = windows
        if (tokens := as_int(longest)) is not None and tokens > 0:
            longest = self.keys_seen(tokens)
        return Windows(table, self.key_lengths(lengths), table_rows, longest)

    def check_cache(self, cache: PagedKeyCache) -> None:
        """Refuse a cache that pools another number of tokens into each key."""
        if cache.tokens_per_key not in (None, self.tokens_per_key):
            raise ArgumentError(
                f"the cache pools {cache.tokens_per_key} tokens into a key, but the indexer's "
                f"grouping has tokens_per_key={self.tokens_per_key}; "
                "use the front end's new_indexer"
            )

    def expand(self, entries: Tensor, tokens: Tensor | None) -> Tensor:
        """Expand int32 `[rows, k]` keys to token positions. kernels/expansion does this on a GPU.

        With a tail, `tokens` holds each row's length, and the tail replaces the row's first -1.
        """
        size, (rows, k), device = self.tokens_per_key, entries.shape, entries.device
        groups = torch.cat([entries, entries.new_full((rows, 1), -1)], 1)
        within = torch.arange(size, dtype=torch.int32, device=device)
        result = (groups[:, :, None] * size + within).masked_fill_(groups[:, :, None] < 0, -1)
        if self.longest_tail and tokens is not None:
            tokens = tokens.clamp(0, MAX_COLUMNS * size).int()
            tail = self.keys_seen(tokens).clamp(min=0)[:, None] * size + within
            place = (groups < 0).byte().argmax(1)
            result[torch.arange(rows, device=device), place] = tail.masked_fill_(
                tail >= tokens[:, None], -1
            )
        return result.flatten(1)[:, : self.result_width(k)]
