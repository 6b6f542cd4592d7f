"""Checked values from a model's `config.json`, and the reading that most families share."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from dsa_comm.numbers import as_int
from dsa_runtime.arguments import check_flag
from dsa_runtime.errors import ArgumentError, ConfigError
from dsa_runtime.indexer.reuse import LayerReuse
from dsa_runtime.models.description import ModelDescription

Settings = Mapping[str, Any]

INDEXED = ("indexed_attention", "deepseek_sparse_attention", "full_attention")
"""What `layer_types` calls a layer with an indexer, in a model that has no dense layers."""


def read_token_model(config: Settings) -> ModelDescription:
    """The usual names, with a key for each token and a selection in every layer."""
    return ModelDescription(
        reuse=LayerReuse.from_config(config),
        heads=read_size(config, "index_n_heads"),
        head_size=read_size(config, "index_head_dim"),
        k=read_size(config, "index_topk"),
        keep_first=read_count(config, "index_init_tokens"),
        keep_last=read_count(config, "index_local_tokens"),
    )


def read_size(config: Settings, key: str, default: int | None = None) -> int:
    value = config.get(key, default)
    if (size := as_int(value)) is None or size < 1:
        raise ConfigError(f"the model's config must have a positive integer {key}, got {value!r}")
    return size


def read_count(config: Settings, key: str, default: int = 0) -> int:
    value = default if config.get(key) is None else config[key]
    if (count := as_int(value)) is None or count < 0:
        raise ConfigError(f"{key} must be an integer of at least 0, got {value!r}")
    return count


def read_flag(config: Settings, key: str, default: bool) -> bool:
    try:
        return check_flag(key, config.get(key, default))
    except ArgumentError:
        raise ConfigError(f"{key} must be true or false, got {config[key]!r}") from None


def read_section(config: Settings, key: str) -> Settings:
    """Empty if it is absent."""
    section = {} if config.get(key) is None else config[key]
    if not isinstance(section, Mapping):
        raise ConfigError(f"{key} must be a dict, got {section!r}")
    return section


def read_groups(config: Settings, budget_key: str, group_key: str) -> tuple[int, int]:
    """How many groups a budget of tokens buys, and the tokens in each."""
    budget, group = read_size(config, budget_key), read_size(config, group_key)
    if budget % group:
        raise ConfigError(f"{budget_key} ({budget}) must be a multiple of {group_key} ({group})")
    return budget // group, group


def layers_other_than(config: Settings, key: str, kinds: Collection[object]) -> frozenset[int]:
    """The layers whose entry in the list `key` is none of `kinds`."""
    entries = config.get(key)
    if not isinstance(entries, Sequence) or isinstance(entries, str):
        raise ConfigError(f"the model's config must list its layers in {key}, got {entries!r}")
    return frozenset(layer for layer, kind in enumerate(entries) if kind not in kinds)
