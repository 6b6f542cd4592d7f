"""Score distributions, ordinary and hard. Each turns standard normal noise into float32 scores."""

from collections.abc import Callable

import torch
from torch import Tensor


def normal(noise: Tensor) -> Tensor:
    return noise * 1.5 - 2


def _positions(noise: Tensor) -> Tensor:
    return torch.arange(noise.shape[1], device=noise.device, dtype=torch.float32).expand_as(noise)


def _uniform(noise: Tensor) -> Tensor:
    return torch.special.ndtr(noise).clamp(max=0.9999)


def _drift(noise: Tensor) -> Tensor:
    return normal(noise) + 4 * _positions(noise) / noise.shape[1]


def _recent_peak(noise: Tensor) -> Tensor:
    return normal(noise) + 8 * torch.exp((_positions(noise) - noise.shape[1]) / 1024)


def _alike_neighbours(noise: Tensor) -> Tensor:
    """Each run of 32 adjacent scores shares most of its value."""
    runs = noise[:, ::32].repeat_interleave(32, 1)[:, : noise.shape[1]]
    return normal(0.9 * runs + 0.44 * noise.flip(1))


def _passage(noise: Tensor) -> Tensor:
    """The best scores lie in one passage of 12,000 tokens, or a quarter of a short row."""
    start, size = noise.shape[1] // 3, min(12_000, noise.shape[1] // 4)
    return normal(noise) + 6 * ((_positions(noise) - start - size / 2).abs() < size / 2)


def _mostly_masked(noise: Tensor) -> Tensor:
    """About 1,500 scores are finite, as after a trainer's mask."""
    return normal(noise.flip(1)).where(_uniform(noise) < 1500 / noise.shape[1], -torch.inf)


def _zero_plateau(noise: Tensor) -> Tensor:
    """About one score in 262 is positive; the rest are +0.0 and -0.0."""
    return torch.where(noise > 2.668, noise, noise * 0)


def _last_bits(noise: Tensor) -> Tensor:
    return ((_uniform(noise) * 1024).int() + 0x3F900000).view(torch.float32)


Distribution = Callable[[Tensor], Tensor]
SHAPED: dict[str, Distribution] = {"drift": _drift, "recent peak": _recent_peak}
MEANS: dict[str, Distribution] = {
    "mean 0": lambda noise: noise,
    "mean 3": lambda noise: noise + 3,
    "mean -10": lambda noise: noise - 10,
    "uniform in [0, 1)": torch.special.ndtr,
}
"""The further the k-th best score is from zero, the more scores share its leading bits."""
TEXT: dict[str, Distribution] = {
    "alike neighbours": _alike_neighbours,
    "one passage": _passage,
    "mostly -inf": _mostly_masked,
}
HARD: dict[str, Distribution] = {
    "rounded to bf16": lambda noise: normal(noise).bfloat16().float(),
    "plateau of zeros": _zero_plateau,
    "uniform in [1, 1.01)": lambda noise: 1 + _uniform(noise) / 100,
    "last 10 bits": _last_bits,
    "rising": lambda noise: _positions(noise).contiguous(),
    "all equal": torch.ones_like,
}
DISTRIBUTIONS: dict[str, Distribution] = {"normal": normal, **SHAPED, **MEANS, **TEXT, **HARD}
