"""`LayerReuse`: which layers take an earlier layer's selection instead of making their own."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from dsa_comm.numbers import as_int
from dsa_runtime.arguments import check_integer
from dsa_runtime.config.config_json import (
    Settings,
    check_entries,
    read_count,
    read_list,
    read_model_type,
    read_size,
    text_settings,
)
from dsa_runtime.errors import ArgumentError, ConfigError

MAX_LAYER = 2**16
_LETTERS = {"full": "F", "shared": "S"}
_UNREAD_SCHEDULES = ("index_source_layer_ids", "index_sharing")
_NEVER_REUSE = ("deepseek_v4", "hy_v4_flash", "minimax_m3_vl", "qwen4", "qwen4_exp", "qwen4_moe")
# HY4's config classes read only `indexer_types`. Without it, layers 0, 1, 5, 9 and so on select.
_HY4 = ("hy_v4", "hy_v4_vl")
_HY4_SCHEDULE = {
    **{"index_topk_freq": 4, "index_skip_topk_offset": 2},
    **{"index_topk_pattern": None, "cli_factor": None},
}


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
    def from_config(cls, config: object, *, unindexed: Collection[int] = ()) -> "LayerReuse":
        """Read the schedule from the contents of a `config.json`, or from a transformers config.

        Args:
            unindexed: the layers that have no indexer, and so can neither select nor reuse.
        """
        settings = text_settings(config)
        for key in _UNREAD_SCHEDULES:
            if settings.get(key) is not None:
                raise ConfigError(
                    f"the config's {key} ({settings[key]!r}) is a schedule that we do not read; "
                    "write it out as LayerReuse(pattern=...)"
                )
        model_type = read_model_type(settings)
        if model_type in _HY4:
            settings = {**settings, **_HY4_SCHEDULE}
        key, fields = _read_schedule(settings, () if model_type in _NEVER_REUSE else unindexed)
        try:
            reuse = cls(**fields)
        except ConfigError as error:
            raise ConfigError(f"{key}: {error}") from None
        if reuse.shares and model_type in _NEVER_REUSE:
            raise ConfigError(
                f"the config's {key} asks for reuse, but {model_type} has no agreed schedule: "
                "transformers, SGLang and vLLM on CUDA ignore it, and other runtimes count only "
                "the layers with an indexer; remove it, and pass any reuse as "
                "LayerReuse(pattern=...)"
            )
        indexed = (layer for layer in range(reuse.layers or 0) if layer not in unindexed)
        if reuse.reuses(first := next(indexed, 0)):
            raise ConfigError(
                f"{key}: layer {first} is the first with an indexer, "
                "so it has no earlier selection to reuse"
            )
        return reuse

    @property
    def shares(self) -> bool:
        """Whether any layer reuses."""
        return self.frequency > 1 or "S" in (self.pattern or "")

    def reuses(self, layer: int) -> bool:
        """Whether `layer` takes an earlier layer's selection."""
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


def count_layers(config: Settings) -> int | None:
    """The number of attention layers without MTP layers, or None if the config does not say."""
    is_longcat = read_model_type(config).startswith("longcat")
    # Each of LongCat's layers has two attentions. SGLang's config renames its `num_layers`.
    if config.get("num_layers") is not None and (is_longcat or "cli_factor" in config):
        return 2 * read_size(config, "num_layers", most=MAX_LAYER // 2)
    if config.get("num_hidden_layers") is None:
        return None
    attentions = 2 if is_longcat else 1
    return attentions * read_size(config, "num_hidden_layers", most=MAX_LAYER // attentions)


def _read_schedule(config: Settings, unindexed: Collection[int]) -> tuple[str, dict[str, Any]]:
    """The setting that decides, and `LayerReuse`'s fields. The order of settings is SGLang's."""
    layers = count_layers(config)
    if config.get(key := "indexer_types") is None:
        if (every := read_size(config, "cli_factor", default=1)) > 1:
            return "cli_factor", {"frequency": every, "offset": 1, "layers": layers}
        if config.get(key := "index_topk_pattern") is None:
            return "index_topk_freq with index_skip_topk_offset", {
                "frequency": read_size(config, "index_topk_freq", default=1),
                "offset": read_count(config, "index_skip_topk_offset", default=2),
                "layers": layers,
            }
    if key == "indexer_types":
        kinds = read_list(config, key, layers)
        check_entries(key, kinds, _LETTERS)
    else:  # in both engines, the layers after a short pattern select
        kinds = list(config[key]) if isinstance(config[key], str) else read_list(config, key)
        check_entries(key, kinds, (*_LETTERS.values(), *_LETTERS))
    letters = ("F" if n in unindexed else _LETTERS.get(kind, kind) for n, kind in enumerate(kinds))
    pattern = "".join(letters).ljust(layers or 0, "F")
    return key, {"pattern": pattern, "layers": layers or len(pattern) or None}
