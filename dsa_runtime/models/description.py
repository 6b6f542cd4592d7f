"""`ModelDescription`: everything in which sparse-attention models differ in what they select.

`families/` reads a description from a model's config. The front ends, the recorders and the
adapters take the description, so none of them needs a table of models.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from torch import Tensor

from dsa_runtime.cache.arithmetic import ARITHMETICS, check_arithmetic
from dsa_runtime.cache.grouping import Expansion, Grouping
from dsa_runtime.config.spelling import name_of, not_among
from dsa_runtime.errors import ArgumentError, ConfigError
from dsa_runtime.recordings.errors import RecordingError
from dsa_runtime.recordings.recording import Recording
from dsa_runtime.reuse import LayerReuse

_Count = TypeVar("_Count", int, Tensor)
_RECORDED = ("heads", "head_size", "tokens_per_key", "keep_first", "keep_last")


class BlockRule(NamedTuple):
    """Two-level selection: `layer` publishes `KeyBlocks`, and later layers select within them."""

    layer: int
    blocks: int
    """How many candidate blocks each row keeps."""
    size: int
    """How many keys are in a block."""


class EngineArithmetics(NamedTuple):
    """The name of each engine's arithmetic for a model, under the engine's default settings."""

    sglang: str
    vllm: str


@dataclass(frozen=True)
class ModelDescription:
    """How a model selects: its indexer's sizes, its pooling, and which layers select."""

    heads: int
    head_size: int
    k: int
    """How many keys a row selects, before pooled keys are expanded to tokens."""
    reuse: LayerReuse
    engines: EngineArithmetics
    tokens_per_key: int = 1
    """How many tokens are pooled into one key. If layers differ, this is the largest number."""
    tokens_per_key_by_layer: tuple[int, ...] = ()
    """Empty unless layers differ."""
    sees_own_group: bool = True
    """Whether the token that completes a pooled key can select that key."""
    sees_unfinished: bool = False
    """Whether a pooled key can be selected before all of its tokens exist."""
    keep_first: int = 0
    keep_last: int = 0
    """How many of a row's oldest and newest keys are always selected. They count within k."""
    expansion: Expansion = Expansion.NONE
    by_head: bool = False
    """Whether each head selects its own keys."""
    unindexed: frozenset[int] = frozenset()
    """The layers whose attention takes no selection: dense, sliding-window or linear ones."""
    key_layers: frozenset[int] | None = None
    """The layers that own keys, which later layers score too. None: every selecting layer."""
    block_rule: BlockRule | None = None
    declares_ue8m0: bool = False
    """Whether the checkpoint's `quantization_config` asks for scales that are powers of two."""
    model_type: str = ""
    """The config's, without a `_text` suffix."""

    @property
    def layers(self) -> int:
        """The number of attention layers, without the layers for multi-token prediction."""
        if self.reuse.layers is None:
            raise ConfigError("the model's config must have num_hidden_layers")
        return self.reuse.layers

    @property
    def sources(self) -> list[int | None]:
        """`source(layer)` for each of the model's `layers`."""
        sources: list[int | None] = []
        latest = None
        for layer in range(self.layers):
            if layer not in self.unindexed and not self.reuse.reuses(layer):
                latest = layer
            sources.append(None if layer in self.unindexed else latest)
        return sources

    @property
    def selects_tokens(self) -> bool:
        """Whether a row's selection is one list of token positions, with no pooling."""
        return self.tokens_per_key == 1 and not self.by_head

    def facts(self) -> dict[str, Any]:
        """What a recording stores about its model, as JSON values. See `Recording.model`."""
        sizes = {name: getattr(self, name) for name in _RECORDED}
        return sizes | {"expansion": self.expansion.value}

    def arithmetic(self, rollout: str | Recording | None = None) -> str:
        """The name of the arithmetic with which `rollout` quantised this model's keys and queries.

        Args:
            rollout: a recording, "sglang", "vllm", or the name of an arithmetic. With None, or a
                recording that names no arithmetic, the checkpoint decides: if it asks for UE8M0
                scales it gets them, and otherwise it gets SGLang's arithmetic.
        """
        if isinstance(rollout, Recording):
            return self._recorded_arithmetic(rollout.model or {})
        if rollout is None:
            usual = ARITHMETICS[self.engines.sglang]
            if self.declares_ue8m0 and usual.key_format == "fp8" and not usual.keys.power_of_two:
                return "rotated-ue8m0" if usual.rotates else "vllm-v3.2"
            return self.engines.sglang
        names = self.engines._asdict() | {name: name for name in ARITHMETICS}
        if (name := names.get(name_of(rollout) or "")) is None:
            raise ArgumentError(not_among("arithmetic, if it is no Recording,", rollout, names))
        return str(name)

    def keys_seen(self, tokens: _Count) -> _Count:
        """The length of a row's window, if its sequence has `tokens` tokens up to the row's own."""
        if self.sees_unfinished:
            return (tokens + self.tokens_per_key - 1) // self.tokens_per_key
        return self.grouping().keys_seen(tokens)

    def grouping(self, layer: int | None = None) -> Grouping:
        """The `Grouping` for an `Indexer`. `layer` is needed only if layers pool differently."""
        if self.by_head or self.sees_unfinished:
            raise ConfigError(
                f"{self.model_type} selects blocks of tokens for each head, "
                "which an Indexer cannot do"
            )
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
        """The layer that owns the keys from which the selection for `layer` is made."""
        if (source := self.source(layer)) is None or self.key_layers is None:
            return source
        return max((each for each in self.key_layers if each <= source), default=None)

    def source(self, layer: int) -> int | None:
        """The layer that selects for `layer`: itself, an earlier layer, or None if it is dense."""
        if layer in self.unindexed:
            return None
        indexed = (each for each in range(layer, -1, -1) if each not in self.unindexed)
        return next((each for each in indexed if not self.reuse.reuses(each)), None)

    def schedule(self) -> LayerReuse:
        """The `reuse` argument for an `Indexer`, which knows nothing of unindexed layers.

        An unindexed layer is marked as reusing if it lies between a layer that selects and a
        layer that reuses that selection.
        """
        if not (self.reuse.shares and self.unindexed):
            return self.reuse
        letters, next_reuses = [], False
        for layer in reversed(range(self.layers)):
            if layer not in self.unindexed:
                next_reuses = self.reuse.reuses(layer)
            letters.append("S" if next_reuses else "F")
        return LayerReuse(pattern="".join(reversed(letters)), layers=self.layers)

    def _recorded_arithmetic(self, recorded: Mapping[str, Any]) -> str:
        for name, own in self.facts().items():
            if recorded.get(name, own) != own:
                raise RecordingError(
                    f"the recording is of a model with {name}={recorded[name]!r}, but this model "
                    f"has {name}={own!r}; pass a recording of this model"
                )
        stored = recorded.get("arithmetic")
        return self.arithmetic() if stored is None else check_arithmetic(stored)
