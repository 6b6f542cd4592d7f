"""`LayerReuse`: which layers take an earlier layer's selection instead of making their own."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dsa_comm.numbers import as_int
from dsa_runtime.arguments import check_integer
from dsa_runtime.config.config_json import read_count, read_size, text_settings
from dsa_runtime.errors import ArgumentError, ConfigError

MAX_LAYER = 2**16
_LETTERS = {"full": "F", "shared": "S"}
_UNREAD_SCHEDULES = ("index_source_layer_ids", "index_sharing")


@dataclass(frozen=True)
class LayerReuse:
    """By default every layer selects. Layers count from 0."""

    frequency: int = 1
    """A layer reuses when `max(layer - offset + 1, 0) % frequency != 0`."""
    offset: int = 2
    pattern: str | None = None
    """In place of a frequency, a letter for each layer: F (full) selects and S (shared) reuses."""
    layers: int | None = None
    """How many layers the schedule covers. Later layers (multi-token prediction) select."""

    def __post_init__(self) -> None:
        for name, least in (("frequency", 1), ("offset", 0), ("layers", 1)):
            if (value := getattr(self, name)) is None and name == "layers":
                continue
            if (number := as_int(value)) is None or number < least:
                raise ConfigError(f"{name} must be an int of at least {least}, got {value!r}")
            object.__setattr__(self, name, number)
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
        """Read the schedule from the contents of a Hugging Face `config.json`."""
        config = text_settings(config)
        for key in _UNREAD_SCHEDULES:
            if config.get(key) is not None:
                raise ConfigError(
                    f"the config's {key} ({config[key]!r}) is a schedule that we do not read; "
                    "write it out as LayerReuse(pattern=...)"
                )
        layers = _count_layers(config)
        # As in SGLang, the first of these four settings that is present decides.
        if config.get("indexer_types") is not None:
            return cls._from_pattern("indexer_types", config, layers)
        if (every := read_size(config, "cli_factor", default=1)) > 1:
            return cls(every, 1, layers=layers)
        if config.get("index_topk_pattern") is not None:
            return cls._from_pattern("index_topk_pattern", config, layers)
        frequency = read_size(config, "index_topk_freq", default=1)
        offset = read_count(config, "index_skip_topk_offset", default=2)
        try:
            return cls(frequency, offset, layers=layers)
        except ConfigError as error:
            raise ConfigError(f"index_topk_freq and index_skip_topk_offset: {error}") from None

    @classmethod
    def _from_pattern(cls, key: str, config: Mapping[str, Any], layers: int | None) -> "LayerReuse":
        pattern = config[key]
        if isinstance(pattern, list | tuple | np.ndarray):
            if wrong := [kind for kind in pattern if str(kind) not in (*_LETTERS, "F", "S")]:
                raise ConfigError(f"{key} must list only 'full' and 'shared', got {wrong[0]!r}")
            pattern = "".join(_LETTERS.get(str(kind), str(kind)) for kind in pattern)
        try:
            by_hand = cls(pattern=pattern)
        except ConfigError as error:
            raise ConfigError(f"{key}: {error}") from None
        return replace(by_hand, layers=layers or len(pattern))

    @property
    def shares(self) -> bool:
        """Whether any layer reuses."""
        return self.frequency > 1 or "S" in (self.pattern or "")

    def reuses(self, layer: int) -> bool:
        layer = check_integer("layer", layer, 0, MAX_LAYER)
        if self.layers is not None and layer >= self.layers:
            return False
        if self.pattern is None:
            return max(layer - self.offset + 1, 0) % self.frequency != 0
        if layer >= len(self.pattern):
            raise ArgumentError(f"layer is {layer}, but the pattern has {len(self.pattern)} layers")
        return self.pattern[layer] == "S"

    def source(self, layer: int) -> int:
        """The layer whose selection `layer` uses: itself, or the last one before it to select."""
        layer = check_integer("layer", layer, 0, MAX_LAYER)
        while self.reuses(layer):
            layer -= 1
        return layer

    def is_reused(self, layer: int) -> bool:
        """Whether the layer after `layer` reuses."""
        layer = check_integer("layer", layer, 0, MAX_LAYER)
        last = self.pattern is not None and layer + 1 >= len(self.pattern)
        return not last and self.reuses(layer + 1)


def _count_layers(config: Mapping[str, Any]) -> int | None:
    # LongCat's `num_layers` have two attentions each, and a schedule counts attentions.
    is_longcat = "cli_factor" in config or str(config.get("model_type")).startswith("longcat")
    if is_longcat and "num_layers" in config:
        return 2 * read_size(config, "num_layers")
    return read_size(config, "num_hidden_layers") if "num_hidden_layers" in config else None
