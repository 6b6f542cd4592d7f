"""`ModelDescription`: the few ways in which sparse-attention models differ in what they select.

`families/` reads one from a model's `config.json`. Code that takes it needs no model's name.
"""

from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from torch import Tensor

from dsa_runtime.cache.grouping import Expansion, Grouping
from dsa_runtime.errors import ArgumentError, ConfigError
from dsa_runtime.reuse import LayerReuse

_Count = TypeVar("_Count", int, Tensor)


class BlockRule(NamedTuple):
    """`layer` publishes `KeyBlocks`, and the later layers that select stay within them."""

    layer: int
    blocks: int
    """How many a row keeps."""
    size: int


@dataclass(frozen=True)
class ModelDescription:
    heads: int
    head_size: int
    k: int
    """How many keys a row selects, before any expansion."""
    reuse: LayerReuse
    tokens_per_key: int = 1
    """If layers differ, the most."""
    tokens_per_key_by_layer: tuple[int, ...] = ()
    """Empty if they do not differ."""
    sees_own_group: bool = True
    """Whether a row that finishes a group can select it."""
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
    key_layers: frozenset[int] | None = None
    """The layers that have keys, which later ones score too. None: each that selects."""
    block_rule: BlockRule | None = None

    def keys_seen(self, tokens: _Count) -> _Count:
        """The length of a row's window, if its sequence has `tokens` tokens up to its own."""
        if self.sees_unfinished:
            return (tokens + self.tokens_per_key - 1) // self.tokens_per_key
        return self.grouping().keys_seen(tokens)

    def grouping(self, layer: int | None = None) -> Grouping:
        """For an `Indexer`. `layer` is needed only if layers differ."""
        if self.by_head or self.sees_unfinished:
            raise ConfigError("an Indexer selects neither for each head nor unfinished groups")
        size, sizes = self.tokens_per_key, self.tokens_per_key_by_layer
        if sizes:
            if layer not in range(len(sizes)) or layer is None or layer in self.unindexed:
                raise ArgumentError(
                    f"this model's layers have {list(sizes)} tokens for each key; "
                    f"pass a layer that has keys, not {layer!r}"
                )
            size = sizes[layer]
        return Grouping(size, self.expansion, self.sees_own_group)

    def key_source(self, layer: int) -> int | None:
        """The layer whose keys the selection for `layer` is made from."""
        if (source := self.source(layer)) is None or self.key_layers is None:
            return source
        return max((each for each in self.key_layers if each <= source), default=None)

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
