"""Rotary position embedding, plain or with YaRN scaling, as a model's config describes it."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from dsa_comm.numbers import as_int
from dsa_runtime.config.config_json import (
    Settings,
    read_flag,
    read_number,
    read_positive,
    read_section,
    without_nulls,
)
from dsa_runtime.errors import ConfigError
from dsa_runtime.kernels.front_end.launcher import Rotation, launch_rope
from dsa_runtime.models.layers import takes_kernel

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
    *("type", "rope_type", "rope_theta", "partial_rotary_factor", "truncate", "mrope_section"),
    "max_position_embeddings",  # a limit, which changes no angle
}


class Rope(nn.Module):
    """Rotates the first `size` channels of each vector, or the `last` ones. No channel moves.

    A pair is two neighbouring channels if `interleaved`, or else two that are `size / 2` apart.

    Args:
        rope: from `rope_parameters`. With an `mrope_section`, a position has three axes.
    """

    def __init__(self, rope: Settings, size: int, interleaved: bool, last: bool = False) -> None:
        super().__init__()
        self.size, self.interleaved, self.last = size, interleaved, last
        frequencies, self._gain = _frequencies(rope, size)
        # Not a buffer, which a cast to bfloat16 would round and `to_empty` would leave unset.
        self._frequencies = _by_axis(frequencies, rope.get("mrope_section"))

    def forward(self, vectors: Tensor, positions: Tensor) -> Tensor:
        """`vectors` is `[tokens, heads, values]`; `positions` is `[tokens]` or `[axes, tokens]`."""
        frequencies = self._frequencies.to(positions.device)
        if not (frequencies is self._frequencies or frequencies.is_meta):
            self._frequencies = frequencies
        start = vectors.shape[-1] - self.size if self.last else 0
        if takes_kernel(vectors):
            rotation = Rotation(start, self.interleaved, self._gain)
            return _rotate(vectors, positions, frequencies, rotation)
        angles = (positions[..., None, None] * frequencies[:, None, None]).sum(0)
        cos, sin = angles.cos() * self._gain, angles.sin() * self._gain
        shape, axis = ((-1, 2), -1) if self.interleaved else ((2, -1), -2)
        end = start + self.size
        x, y = torch.unflatten(vectors[..., start:end].float(), -1, shape).unbind(axis)
        turned = torch.stack([x * cos - y * sin, y * cos + x * sin], axis).flatten(-2)
        return torch.cat([vectors[..., :start], turned.to(vectors.dtype), vectors[..., end:]], -1)


class _KernelRope(torch.autograd.Function):
    """`Rope.forward` in one launch. It is linear, so its derivatives are rotations too."""

    @staticmethod
    def forward(
        ctx: Any, vectors: Tensor, positions: Tensor, frequencies: Tensor, rotation: Rotation
    ) -> Tensor:
        # The caller may overwrite its positions before the backward pass.
        ctx.angles = positions.clone() if ctx.needs_input_grad[0] else positions, frequencies
        ctx.rotation, out = rotation, vectors.new_empty(vectors.shape)
        launch_rope((vectors, positions, frequencies, out), rotation)
        return out

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        opposite = ctx.rotation._replace(backwards=not ctx.rotation.backwards)
        return _rotate(gradient, *ctx.angles, opposite), None, None, None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *_: object) -> Tensor:
        return _rotate(tangent, *ctx.angles, ctx.rotation)


_rotate: Callable[..., Tensor] = _KernelRope.apply


def rope_parameters(config: Settings, sections: list[int] | None = None) -> dict[str, Any]:
    """Collect a model's RoPE settings from the several places where configs keep them.

    Args:
        sections: for a model whose positions have three axes, its default `mrope_section`.
    """
    given = read_section(config, "rope_scaling") or read_section(config, "rope_parameters")
    rope = without_nulls({key: config.get(key) for key in ("rope_theta", "partial_rotary_factor")})
    rope |= without_nulls(given)
    if (trained := config.get("original_max_position_embeddings")) is not None:
        rope["original_max_position_embeddings"] = trained  # transformers also prefers this one
    rope |= {key: read_number(rope, key) for key in _NUMBERS if key in rope}
    if sections is not None:
        rope.setdefault("mrope_section", sections)
        if rope.get("mrope_interleaved") is True:  # the only layout that we support
            del rope["mrope_interleaved"]
    elif "mrope_section" in rope:
        raise _unsupported(rope, "mrope_section")
    return rope


def take_rotated(rope: dict[str, Any], attention_head: int, head_size: int) -> int:
    """Remove `partial_rotary_factor` from `rope`, and return how many channels it rotates."""
    if (share := read_positive(rope, "partial_rotary_factor", 1)) > 1:
        raise ConfigError(f"partial_rotary_factor must be at most 1, got {share}")
    size = int(attention_head * share)
    rope.pop("partial_rotary_factor", None)
    return check_rotated("head_dim times partial_rotary_factor", size, head_size)


def check_rotated(name: str, size: int, head_size: int) -> int:
    if size % 2 or not 0 < size <= head_size:
        raise ConfigError(f"{name} must be even and at most {head_size}, got {size}")
    return size


def _by_axis(frequencies: Tensor, sections: Any) -> Tensor:
    """Frequencies as `[axes, pairs]`, for interleaved M-RoPE. Each pair belongs to one axis.

    Time, height and width take pairs in turn. Once an axis has its section, time takes its pairs.
    """
    if sections is None:
        return frequencies[None]
    counts = list(map(as_int, sections)) if isinstance(sections, list | tuple) else []
    if len(counts) != 3 or any(count is None or count < 0 for count in counts):
        raise ConfigError(f"mrope_section must list three counts of pairs, got {sections!r}")
    pairs = range(len(frequencies))
    own = [pair % 3 if pair // 3 < sections[pair % 3] else 0 for pair in pairs]
    return frequencies * frequencies.new_tensor([[axis == a for a in own] for axis in range(3)])


def _unsupported(rope: Settings, key: str) -> ConfigError:
    return ConfigError(
        f"the front end does not support the RoPE parameter {key} ({rope[key]!r}); "
        "remove it only if the model's indexer does not depend on it"
    )


def _frequencies(rope: Settings, size: int) -> tuple[Tensor, float]:
    """Each pair's angle per token, and the factor that scales the rotated channels."""
    if (base := read_number(rope, "rope_theta")) <= 1:
        raise ConfigError(f"the model's config must have a rope_theta above 1, got {base!r}")
    if (part := rope.get("partial_rotary_factor", 1)) != 1:
        raise ConfigError(
            f"partial_rotary_factor must be 1, got {part!r}; qk_rope_head_dim says what is rotated"
        )
    pairs = torch.arange(size // 2, dtype=torch.float32, device="cpu")
    plain = 1 / base ** (2 * pairs / size)
    kind = rope.get("rope_type", rope.get("type", None if "factor" in rope else "default"))
    if kind not in ("default", "yarn"):
        raise ConfigError(f"the model's rope_type must be 'default' or 'yarn', got {kind!r}")
    if unknown := [key for key in rope if key not in _KNOWN]:
        raise _unsupported(rope, unknown[0])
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
    if read_flag(rope, "truncate", True):
        fast, slow = math.floor(fast), math.ceil(slow)
    fast, slow = max(fast, 0), min(slow, size - 1)
    slowed = ((pairs - fast) / max(slow - fast, 1e-3)).clamp(0, 1)
    return torch.lerp(plain, plain / rope["factor"], slowed), _yarn_gain(rope)


def _yarn_gain(rope: Settings) -> float:
    if "attention_factor" in rope:
        return float(rope["attention_factor"])
    growth = 0.1 * math.log(max(rope["factor"], 1))
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        return float((1 + growth * rope["mscale"]) / (1 + growth * rope["mscale_all_dim"]))
    return 1 + growth
