"""Rotary position embedding, plain or stretched by YaRN, as a model's config describes it."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from dsa_comm.numbers import as_float
from dsa_runtime.errors import ConfigError

_NUMBERS = (
    "factor",
    "original_max_position_embeddings",
    "beta_fast",
    "beta_slow",
    "attention_factor",
    "mscale",
    "mscale_all_dim",
)
_KNOWN = {
    *_NUMBERS,
    *("type", "rope_type", "rope_theta", "partial_rotary_factor", "truncate"),
    "max_position_embeddings",  # a limit, which changes no angle
}


class Rope(nn.Module):
    """Rotates the first `size` values of each vector. Every value stays in its place.

    A pair is two neighbours if `interleaved`, and otherwise values `size / 2` apart.
    """

    def __init__(self, config: Mapping[str, Any], size: int, interleaved: bool) -> None:
        super().__init__()
        self.size, self.interleaved = size, interleaved
        # Not a buffer, which a cast to bfloat16 would round and `to_empty` would leave unset.
        self._frequencies, self._gain = _frequencies(config, size)

    def forward(self, vectors: Tensor, positions: Tensor) -> Tensor:
        """`vectors` is `[tokens, heads, values]` and `positions` is `[tokens]`."""
        frequencies = self._frequencies.to(positions.device)
        if not frequencies.is_meta:
            self._frequencies = frequencies
        angles = positions[:, None, None] * frequencies
        cos, sin = angles.cos() * self._gain, angles.sin() * self._gain
        shape, axis = ((-1, 2), -1) if self.interleaved else ((2, -1), -2)
        x, y = torch.unflatten(vectors[..., : self.size].float(), -1, shape).unbind(axis)
        turned = torch.stack([x * cos - y * sin, y * cos + x * sin], axis).flatten(-2)
        return torch.cat([turned.to(vectors.dtype), vectors[..., self.size :]], -1)


def _frequencies(config: Mapping[str, Any], size: int) -> tuple[Tensor, float]:
    """Each pair's radians a token, and the factor on the rotated values."""
    rope = _parameters(config)
    theta = rope.get("rope_theta", config.get("rope_theta"))
    if (base := as_float(theta)) is None or not 1 < base < math.inf:
        raise ConfigError(f"the model's config must have a rope_theta above 1, got {theta!r}")
    part = rope.get("partial_rotary_factor", config.get("partial_rotary_factor"))
    if part not in (None, 1):
        raise ConfigError(
            f"partial_rotary_factor must be 1, got {part!r}; qk_rope_head_dim says what is rotated"
        )
    pairs = torch.arange(size // 2, dtype=torch.float32, device="cpu")
    plain = 1 / base ** (2 * pairs / size)
    kind = rope.get("rope_type", rope.get("type", None if "factor" in rope else "default"))
    if kind not in ("default", "yarn"):
        raise ConfigError(f"the model's rope_type must be 'default' or 'yarn', got {kind!r}")
    if unknown := [key for key in rope if key not in _KNOWN]:
        raise ConfigError(
            f"the front end does not follow the RoPE parameter {unknown[0]} "
            f"({rope[unknown[0]]!r}); remove it only if the model's indexer does not depend on it"
        )
    if kind == "default":
        return plain, 1.0
    for key in ("factor", "original_max_position_embeddings"):
        if not rope.get(key):
            raise ConfigError(f"the model's YaRN needs a positive {key}, got {rope.get(key)!r}")

    def pair_turning(turns: float) -> float:
        """The pair that turns this often within the context that the model was trained on."""
        return (
            size / 2 * math.log(rope["original_max_position_embeddings"] / turns / math.tau, base)
        )

    # Fast pairs keep their frequency, slow ones are slowed by the factor, and those between blend.
    fast, slow = pair_turning(rope.get("beta_fast") or 32), pair_turning(rope.get("beta_slow") or 1)
    if rope.get("truncate", True):
        fast, slow = math.floor(fast), math.ceil(slow)
    fast, slow = max(fast, 0), min(slow, size - 1)
    slowed = ((pairs - fast) / max(slow - fast, 1e-3)).clamp(0, 1)
    return torch.lerp(plain, plain / rope["factor"], slowed), _yarn_gain(rope)


def _parameters(config: Mapping[str, Any]) -> dict[str, Any]:
    given = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if not isinstance(given, Mapping):
        raise ConfigError(f"the model's RoPE parameters must be an object, got {given!r}")
    rope = {key: value for key, value in given.items() if value is not None}
    if (trained := config.get("original_max_position_embeddings")) is not None:
        rope["original_max_position_embeddings"] = trained  # it wins in transformers too
    for key in (key for key in _NUMBERS if key in rope):
        if (number := as_float(rope[key])) is None or not 0 <= number < math.inf:
            raise ConfigError(
                f"the model's RoPE needs a positive number as {key}, got {rope[key]!r}"
            )
        rope[key] = number
    return rope


def _yarn_gain(rope: Mapping[str, Any]) -> float:
    if "attention_factor" in rope:
        return float(rope["attention_factor"])
    growth = 0.1 * math.log(max(rope["factor"], 1))
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        return float((1 + growth * rope["mscale"]) / (1 + growth * rope["mscale_all_dim"]))
    return 1 + growth
