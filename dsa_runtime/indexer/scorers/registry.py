"""Scorers by name."""

import torch

from dsa_runtime.config.settings import KernelConfig
from dsa_runtime.errors import ConfigError
from dsa_runtime.indexer.scorers.base import Scorer
from dsa_runtime.indexer.scorers.deep_gemm import DeepGemmScorer
from dsa_runtime.indexer.scorers.native import NativeScorer

SCORERS: list[type[Scorer]] = [NativeScorer, DeepGemmScorer]


def create_scorer(name: str, device: torch.device, config: KernelConfig) -> Scorer:
    for kind in SCORERS:
        if kind.name == name:
            return kind(device, config)
    names = " or ".join(repr(kind.name) for kind in SCORERS)
    raise ConfigError(f"scorer must be {names}, got {name!r}")
