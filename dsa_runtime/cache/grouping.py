"""`Grouping`: keys that each stand for a group of tokens. What a row sees, and what it returns."""

import enum
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

from dsa_comm.numbers import as_int
from dsa_runtime.arguments import INDEX_DTYPES, as_tensor, check_flag, check_integer
from dsa_runtime.cache.page_book import Int32Array
from dsa_runtime.cache.paged import PagedKeyCache
from dsa_runtime.cache.windows import Windows
from dsa_runtime.config.limits import MAX_COLUMNS
from dsa_runtime.errors import ArgumentError

MAX_TOKENS_PER_KEY = 64
"""So that a token's position is an int32."""

_Count = TypeVar("_Count", int, Tensor, Int32Array)


class Expansion(enum.Enum):
    """What a selection lists."""

    NONE = "none"
    """The selected keys: tokens, or entries of a compressed cache."""
    GROUPS = "groups"
    """The tokens that they stand for."""
    GROUPS_AND_TAIL = "groups and tail"
    """Those, and then the tokens after the last group that the row sees, up to its own."""


@dataclass(frozen=True)
class Grouping:
    """Key `g` stands for tokens `g * r` to `g * r + r - 1`, and exists once all of them do."""

    tokens_per_key: int = 1
    """r."""
    expansion: Expansion | str = Expansion.NONE
    """A member, or its value."""
    sees_own_group: bool = True
    """Whether a row that finishes a group can select it. If not, that group is the row's tail."""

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
        return self.expansion is not Expansion.NONE

    @property
    def longest_tail(self) -> int:
        has_tail = self.expansion is Expansion.GROUPS_AND_TAIL
        return self.tokens_per_key - self.sees_own_group if has_tail else 0

    def result_width(self, k: int) -> int:
        """The columns of a selection of `k` keys."""
        return k * self.tokens_per_key + self.longest_tail if self.expands else k

    def keys_seen(self, tokens: _Count) -> _Count:
        """How many keys a row sees, of a sequence with `tokens` tokens up to the row's own.

        For a padding row, which has none, it may be negative.
        """
        before = tokens if self.sees_own_group else tokens - 1
        return before // self.tokens_per_key

    def key_lengths(self, lengths: Any) -> Any:
        """`keys_seen` for a caller's lengths. Wrong ones stay as they are, for a step to refuse."""
        if self.tokens_per_key == 1 and self.sees_own_group:
            return lengths
        try:
            tokens = as_tensor("lengths", lengths)
        except ArgumentError:
            return lengths
        return self.keys_seen(tokens) if tokens.dtype in INDEX_DTYPES else lengths

    def key_windows(self, windows: Any) -> Any:
        """`Windows` that count tokens, as the same windows in keys. Wrong ones stay wrong."""
        if (self.tokens_per_key == 1 and self.sees_own_group) or not isinstance(windows, Windows):
            return windows
        table, lengths, table_rows, longest = windows
        if (tokens := as_int(longest)) is not None and tokens > 0:
            longest = self.keys_seen(tokens)
        return Windows(table, self.key_lengths(lengths), table_rows, longest)

    def check_cache(self, cache: PagedKeyCache) -> None:
        if cache.tokens_per_key not in (None, self.tokens_per_key):
            raise ArgumentError(
                f"the cache pools {cache.tokens_per_key} tokens into a key, but the indexer's "
                f"grouping has tokens_per_key={self.tokens_per_key}; "
                "use the front end's new_indexer"
            )

    def expand(self, entries: Tensor, tokens: Tensor | None) -> Tensor:
        """int32 `[rows, k]` keys as token positions, in plain torch. kernels/expansion agrees.

        `tokens` has each row's length, if there is a tail. That takes the place of the first -1.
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
