"""`ModelDescription`: the few ways in which sparse-attention models differ in what they select.

`families/` reads one from a model's `config.json`. Code that takes it needs no model's name.
"""

import enum
from dataclasses import dataclass
from typing import TypeVar

from torch import Tensor

from dsa_runtime.errors import ConfigError
from dsa_runtime.indexer.reuse import LayerReuse

_Count = TypeVar("_Count", int, Tensor)


class Expansion(enum.Enum):
    """What attention makes of the selected keys."""

    NONE = "none"
    """It takes them as they are: tokens, or entries of a compressed cache."""
    GROUPS = "groups"
    """Each becomes the tokens that it stands for."""
    GROUPS_AND_TAIL = "groups and tail"
    """The same, and the tokens of the unfinished group follow."""


@dataclass(frozen=True)
class ModelDescription:
    heads: int
    head_size: int
    k: int
    """How many keys a row selects, before any expansion."""
    reuse: LayerReuse
    tokens_per_key: int = 1
    sees_unfinished: bool = False
    """Whether a group of tokens can be selected before it is complete."""
    keep_first: int = 0
    keep_last: int = 0
    """How many of a row's oldest and newest keys are always selected. They count within k."""
    expansion: Expansion = Expansion.NONE
    by_head: bool = False
    """Whether each head selects its own keys."""
    unindexed: frozenset[int] = frozenset()
    """The layers whose attention takes no selection: dense, sliding or linear ones."""

    def keys_seen(self, tokens: _Count) -> _Count:
        """The length of a row's window, if its sequence has `tokens` tokens up to its own."""
        rounding = self.tokens_per_key - 1 if self.sees_unfinished else 0
        return (tokens + rounding) // self.tokens_per_key

    def source(self, layer: int) -> int | None:
        """The layer that selects for `layer`: itself, an earlier one, or none."""
        if layer in self.unindexed:
            return None
        indexed = (each for each in range(layer, -1, -1) if each not in self.unindexed)
        return next((each for each in indexed if not self.reuse.reuses(each)), None)

    def schedule(self) -> LayerReuse:
        """`reuse` for an `Indexer` that the unindexed layers never call.

        Each of those counts as reusing if a selection has to pass through it.
        """
        if not (self.reuse.shares and self.unindexed):
            return self.reuse
        if (layers := self.reuse.layers) is None:
            raise ConfigError("the model's config must have num_hidden_layers, for its schedule")
        letters, passing = [], False
        for layer in reversed(range(layers)):
            if layer not in self.unindexed:
                passing = self.reuse.reuses(layer)
            letters.append("S" if passing else "F")
        if passing:
            raise ConfigError("the first layer with an indexer has no earlier selection to reuse")
        return LayerReuse(pattern="".join(reversed(letters)), layers=layers)
