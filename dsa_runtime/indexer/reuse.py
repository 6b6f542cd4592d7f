"""`LayerReuse`: which layers take an earlier layer's selection instead of making their own."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from dsa_runtime.arguments import check_integer
from dsa_runtime.errors import ArgumentError, ConfigError

MAX_LAYER = 2**16
_LETTERS = {"full": "F", "shared": "S"}


@dataclass(frozen=True)
class LayerReuse:
    """By default every layer selects. Layers count from 0."""

    frequency: int = 1
    """A layer reuses when `max(layer - offset + 1, 0) % frequency != 0`."""
    offset: int = 2
    pattern: str | None = None
    """Instead, a letter for each layer: F selects and S reuses."""

    def __post_init__(self) -> None:
        for name, least in (("frequency", 1), ("offset", 0)):
            if type(value := getattr(self, name)) is not int or value < least:
                raise ConfigError(f"{name} must be an int of at least {least}, got {value!r}")
        if self.pattern is not None:
            if not isinstance(self.pattern, str) or set(self.pattern) - {"F", "S"}:
                raise ConfigError(f"pattern must be a string of F and S, got {self.pattern!r}")
            if not self.pattern or self.frequency != 1:
                raise ConfigError(
                    f"give a pattern of at least one layer or a frequency, not "
                    f"pattern={self.pattern!r} with frequency={self.frequency}"
                )
        if self.reuses(0):
            raise ConfigError(f"layer 0 has no earlier selection to reuse, but it would in {self}")

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> "LayerReuse":
        """From the contents of a Hugging Face `config.json`."""
        if not isinstance(config, Mapping):
            raise ConfigError(
                f"config must be a dict, such as a transformers config's to_dict(), "
                f"got {type(config).__name__}"
            )
        for key in ("indexer_types", "index_topk_pattern"):
            pattern = config.get(key)
            if isinstance(pattern, list | tuple):
                pattern = "".join(_LETTERS.get(str(kind), str(kind)) for kind in pattern)
            if pattern is not None:
                return cls(pattern=pattern)
        frequency, offset = config.get("index_topk_freq"), config.get("index_skip_topk_offset")
        try:
            return cls(1 if frequency is None else frequency, 2 if offset is None else offset)
        except ConfigError as error:
            raise ConfigError(f"index_topk_freq and index_skip_topk_offset: {error}") from None

    @property
    def shares(self) -> bool:
        """Whether any layer reuses."""
        return self.frequency > 1 or "S" in (self.pattern or "")

    def reuses(self, layer: int) -> bool:
        check_integer("layer", layer, 0, MAX_LAYER)
        if self.pattern is None:
            return max(layer - self.offset + 1, 0) % self.frequency != 0
        if layer >= len(self.pattern):
            raise ArgumentError(f"layer is {layer}, but the pattern has {len(self.pattern)} layers")
        return self.pattern[layer] == "S"

    def source(self, layer: int) -> int:
        """The layer whose selection `layer` uses: itself, or the last one before it to select."""
        while self.reuses(layer):
            layer -= 1
        return layer

    def is_reused(self, layer: int) -> bool:
        """Whether the layer after `layer` reuses."""
        last = self.pattern is not None and layer + 1 >= len(self.pattern)
        return not last and self.reuses(layer + 1)
