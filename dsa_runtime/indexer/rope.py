"""Rotary position embedding, plain or stretched by YaRN, as a model's config describes it."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from dsa_runtime.errors import ConfigError


class Rope(nn.Module):
    """Rotates the first `size` values of each vector. Every value stays in its place.

    A pair is two neighbours if `interleaved`, and otherwise values `size / 2` apart.
    """

    _frequency_bits: Tensor

    def __init__(self, config: Mapping[str, Any], size: int, interleaved: bool) -> None:
        super().__init__()
        self.size, self.interleaved = size, interleaved
        frequencies, self._gain = _frequencies(config, size)
        # Kept as integers, so that casting the module to bfloat16 cannot round them.
        self.register_buffer("_frequency_bits", frequencies.view(torch.int32), persistent=False)

    def forward(self, vectors: Tensor, positions: Tensor) -> Tensor:
        """`vectors` is `[tokens, heads, values]` and `positions` is `[tokens]`."""
        angles = positions[:, None, None] * self._frequency_bits.view(torch.float32)
        cos, sin = angles.cos() * self._gain, angles.sin() * self._gain
        shape, axis = ((-1, 2), -1) if self.interleaved else ((2, -1), -2)
        x, y = vectors[..., : self.size].float().unflatten(-1, shape).unbind(axis)
        turned = torch.stack([x * cos - y * sin, y * cos + x * sin], axis).flatten(-2)
        return torch.cat([turned.to(vectors.dtype), vectors[..., self.size :]], -1)


def _frequencies(config: Mapping[str, Any], size: int) -> tuple[Tensor, float]:
    """Each pair's radians a token, and the factor on the rotated values."""
    given = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if not isinstance(given, Mapping):
        raise ConfigError(f"the model's RoPE parameters must be an object, got {given!r}")
    rope = {key: value for key, value in given.items() if value is not None}
    base = rope.get("rope_theta", config.get("rope_theta"))
    if not isinstance(base, int | float) or not base > 1:
        raise ConfigError(f"the model's config must have a rope_theta above 1, got {base!r}")
    pairs = torch.arange(size // 2, dtype=torch.float32)
    plain = 1 / base ** (2 * pairs / size)
    kind = rope.get("rope_type", rope.get("type", None if "factor" in rope else "default"))
    if kind == "default":
        return plain, 1.0
    if kind != "yarn":
        raise ConfigError(f"the model's rope_type must be 'default' or 'yarn', got {kind!r}")
    for key in ("factor", "original_max_position_embeddings"):
        if not isinstance(rope.get(key), int | float) or not rope[key] > 0:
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


def _yarn_gain(rope: Mapping[str, Any]) -> float:
    if "attention_factor" in rope:
        return float(rope["attention_factor"])
    growth = 0.1 * math.log(max(rope["factor"], 1))
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        return float((1 + growth * rope["mscale"]) / (1 + growth * rope["mscale_all_dim"]))
    return 1 + growth
