"""The one reader of values in a model's `config.json`. Each refusal names the key.

A null counts as an absent key, except where `read_flag` says otherwise. Nothing is converted:
transformers refuses a number that is written as text, and the engines misread it.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from dsa_comm.numbers import as_float, as_int
from dsa_runtime.errors import ConfigError

Settings = Mapping[str, Any]
MAX_SIZE = 2**24
"""No size or count in a real config comes near this, and products of three fit an int64."""


def text_settings(config: object) -> dict[str, Any]:
    """Everything that `config` sets. In a multimodal config, `text_config` takes precedence."""
    config = config.to_dict() if hasattr(config, "to_dict") else config
    if not isinstance(config, Mapping):
        raise ConfigError(
            f"config must be a dict or a transformers config, got {type(config).__name__}"
        )
    text = read_section(config, "text_config")
    return {**text, **config, **without_nulls(text), "text_config": None}


def without_nulls(config: Settings) -> dict[str, Any]:
    return {key: value for key, value in config.items() if value is not None}


def read_model_type(config: Settings) -> str:
    """The same name for a multimodal model and for its text model."""
    return str(config.get("model_type")).removesuffix("_text")


def read_size(config: Settings, key: str, default: int | None = None, most: int = MAX_SIZE) -> int:
    value = _value(config, key, default)
    if (size := as_int(value)) is None or size < 1:
        raise ConfigError(f"the model's config must have a positive integer {key}, got {value!r}")
    return _at_most(key, size, most)


def read_count(config: Settings, key: str, default: int | None = 0) -> int:
    value = _value(config, key, default)
    if (count := as_int(value)) is None or count < 0:
        raise ConfigError(f"{key} must be an integer of at least 0, got {value!r}")
    return _at_most(key, count, MAX_SIZE)


def read_number(config: Settings, key: str) -> float:
    """A finite number of at least 0."""
    value = config.get(key)
    if (number := as_float(value)) is None or not 0 <= number < math.inf:
        raise ConfigError(f"the model's config must have a positive number as {key}, got {value!r}")
    return number


def read_positive(config: Settings, key: str, default: float | None = None) -> float:
    value = _value(config, key, default)
    if (number := as_float(value)) is None or not 0 < number < math.inf:
        raise ConfigError(f"{key} must be a positive number, got {value!r}")
    return number


def read_flag(config: Settings, key: str, default: bool) -> bool:
    """A null is refused if the default is true, since Python code takes a null for false."""
    value = config.get(key, default)
    if not isinstance(value, bool | np.bool_) and (value is not None or default):
        raise ConfigError(f"{key} must be true or false, got {value!r}")
    return bool(value)


def read_section(config: Settings, key: str) -> Settings:
    """A nested object, which is empty if it is absent."""
    section = _value(config, key, {})
    if not isinstance(section, Mapping):
        raise ConfigError(f"{key} must be a dict, got {section!r}")
    return section


def read_list(config: Settings, key: str, layers: int | None = None) -> list[Any]:
    """With `layers`, the list must have an entry for each. It may go on, for MTP layers."""
    entries = config.get(key)
    entries = entries.tolist() if isinstance(entries, np.ndarray) else entries
    if not isinstance(entries, Sequence) or isinstance(entries, str | bytes):
        raise ConfigError(f"the model's config must list its layers in {key}, got {entries!r}")
    if layers is not None and len(entries) < layers:
        raise ConfigError(
            f"{key} has {len(entries)} entries, but the model has {layers} layers; "
            "give one for each layer"
        )
    return list(entries)


def read_counts(config: Settings, key: str, layers: int | None = None) -> list[int]:
    """`read_list`, for integers of at least 0."""
    return [read_count({key: each}, key, None) for each in read_list(config, key, layers)]


def check_entries(key: str, entries: Sequence[object], known: Collection[object]) -> None:
    for layer, entry in enumerate(entries):
        if entry not in list(known):  # an entry need not be hashable
            listed = ", ".join(map(repr, known))
            raise ConfigError(f"{key}[{layer}] must be one of {listed}, got {entry!r}")


def _value(config: Settings, key: str, default: object) -> object:
    return default if config.get(key) is None else config[key]


def _at_most(key: str, value: int, most: int) -> int:
    if value > most:
        raise ConfigError(f"{key} must be at most {most}, got {value}")
    return value
