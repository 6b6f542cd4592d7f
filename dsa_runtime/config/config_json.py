"""Checked values from a model's `config.json`. A null is the same as an absent key."""

import math
from collections.abc import Mapping
from typing import Any

from dsa_comm.numbers import as_float, as_int
from dsa_runtime.arguments import check_flag
from dsa_runtime.errors import ArgumentError, ConfigError

Settings = Mapping[str, Any]


def text_settings(config: object) -> Settings:
    """All that `config` sets. In a multimodal model's, the text model's settings come first."""
    config = config.to_dict() if hasattr(config, "to_dict") else config
    if not isinstance(config, Mapping):
        raise ConfigError(
            f"config must be a dict or a transformers config, got {type(config).__name__}"
        )
    parts = config, read_section(config, "text_config")
    return {key: value for part in parts for key, value in part.items() if value is not None}


def read_size(config: Settings, key: str, default: int | None = None) -> int:
    value = default if config.get(key) is None else config[key]
    if (size := as_int(value)) is None or size < 1:
        raise ConfigError(f"the model's config must have a positive integer {key}, got {value!r}")
    return size


def read_count(config: Settings, key: str, default: int = 0) -> int:
    value = default if config.get(key) is None else config[key]
    if (count := as_int(value)) is None or count < 0:
        raise ConfigError(f"{key} must be an integer of at least 0, got {value!r}")
    return count


def read_positive(config: Settings, key: str, default: float | None = None) -> float:
    value = default if config.get(key) is None else config[key]
    if (number := as_float(value)) is None or not 0 < number < math.inf:
        raise ConfigError(f"{key} must be a positive number, got {value!r}")
    return number


def read_flag(config: Settings, key: str, default: bool) -> bool:
    try:
        return default if config.get(key) is None else check_flag(key, config[key])
    except ArgumentError:
        raise ConfigError(f"{key} must be true or false, got {config[key]!r}") from None


def read_section(config: Settings, key: str) -> Settings:
    """Empty if it is absent."""
    section = {} if config.get(key) is None else config[key]
    if not isinstance(section, Mapping):
        raise ConfigError(f"{key} must be a dict, got {section!r}")
    return section
