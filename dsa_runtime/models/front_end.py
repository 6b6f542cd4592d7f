"""`IndexerFrontEnd`: the part of a model's layer that makes the indexer's inputs."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dsa_runtime.arguments import (
    FLOAT_DTYPES,
    INDEX_DTYPES,
    check_device,
    check_integer,
    check_tensor,
)
from dsa_runtime.cache.fp8 import FP8_KEYS
from dsa_runtime.errors import ArgumentError, ConfigError
from dsa_runtime.indexer.reuse import MAX_LAYER, LayerReuse
from dsa_runtime.models.checkpoint import read_json, read_weights
from dsa_runtime.models.rope import Rope

_INTERLEAVED_ROPE = {"deepseek_v32": False, "glm_moe_dsa": True}


class IndexerInputs(NamedTuple):
    queries: Tensor
    """`[tokens, heads, 128]`, for `Indexer.select`."""
    keys: Tensor
    """`[tokens, 128]`, for the cache."""
    weights: Tensor
    """float32 `[tokens, heads]`, for `Indexer.select`."""


class IndexerFrontEnd(nn.Module):
    """Projections, the keys' norm and RoPE. Its parameters are named as in the checkpoints.

    Args:
        config: the contents of a DeepSeek V3.2 or GLM DSA `config.json`.
    """

    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__()
        self.reuse = LayerReuse.from_config(config)
        if (model := config.get("model_type")) not in list(_INTERLEAVED_ROPE):
            raise ConfigError(f"model_type must be {' or '.join(_INTERLEAVED_ROPE)}, got {model!r}")
        if (size := _size(config, "index_head_dim")) != FP8_KEYS.head_size:
            raise ConfigError(f"index_head_dim must be {FP8_KEYS.head_size}, got {size}")
        if (rotated := _size(config, "qk_rope_head_dim")) % 2 or rotated > FP8_KEYS.head_size:
            raise ConfigError(f"qk_rope_head_dim must be even and at most 128, got {rotated}")
        hidden, self.heads = _size(config, "hidden_size"), _size(config, "index_n_heads")
        self.k = _size(config, "index_topk")
        self.wq_b = nn.Linear(
            _size(config, "q_lora_rank"), self.heads * FP8_KEYS.head_size, bias=False
        )
        self.wk = nn.Linear(hidden, FP8_KEYS.head_size, bias=False)
        self.k_norm = nn.LayerNorm(FP8_KEYS.head_size, eps=1e-6)
        self.weights_proj = nn.Linear(hidden, self.heads, bias=False)
        interleaved = config.get("indexer_rope_interleave", _INTERLEAVED_ROPE[str(model)])
        if not isinstance(interleaved, bool):
            raise ConfigError(f"indexer_rope_interleave must be true or false, got {interleaved!r}")
        self.rope = Rope(config, rotated, interleaved)

    @classmethod
    def from_checkpoint(
        cls,
        folder: str | os.PathLike[str],
        layer: int,
        device: torch.device | str = "cpu",
        dtype: torch.dtype = torch.bfloat16,
    ) -> "IndexerFrontEnd":
        """Load one layer from a folder with `config.json` and safetensors files, FP8 ones too.

        The norm and the head weights stay float32, whatever `dtype` is.
        """
        check_integer("layer", layer, 0, MAX_LAYER)
        if dtype not in FLOAT_DTYPES:
            raise ArgumentError(f"dtype must be torch.bfloat16, float16 or float32, got {dtype!r}")
        folder, device = Path(folder).expanduser(), check_device(device)
        config = read_json(folder / "config.json")
        module = cls(config).float()  # whatever torch's default dtype is
        prefix = f"model.layers.{layer}.self_attn.indexer."
        weights = read_weights(folder, prefix, config)
        if not weights and module.reuse.reuses(layer):
            raise ConfigError(
                f"layer {layer} has no indexer: it reuses the selection of "
                f"layer {module.reuse.source(layer)}"
            )
        if not weights:
            raise ConfigError(f"no safetensors file in {folder} holds {prefix}*")
        try:
            module.load_state_dict(weights)
        except RuntimeError as error:
            raise ConfigError(f"{prefix}* in {folder} does not fit its config: {error}") from error
        module.wq_b.to(dtype)
        module.wk.to(dtype)
        return module.to(device).requires_grad_(False)

    def forward(self, hidden: Tensor, q_lora: Tensor, positions: Tensor) -> IndexerInputs:
        """From the attention block's input, its normed low-rank query, and token positions."""
        device, dtype = self.wk.weight.device, self.wk.weight.dtype
        check_tensor("hidden", hidden, FLOAT_DTYPES, ["tokens", self.wk.in_features], device)
        check_tensor("q_lora", q_lora, FLOAT_DTYPES, [len(hidden), self.wq_b.in_features], device)
        check_tensor("positions", positions, INDEX_DTYPES, [len(hidden)], device)
        queries = self.wq_b(q_lora.to(dtype)).unflatten(1, (self.heads, FP8_KEYS.head_size))
        keys = self.k_norm(self.wk(hidden.to(dtype)).to(self.k_norm.weight.dtype)).to(dtype)
        weights = self.weights_proj(hidden.to(self.weights_proj.weight.dtype)).float()
        return IndexerInputs(
            self.rope(queries, positions),
            self.rope(keys[:, None], positions)[:, 0],
            weights * (self.heads * FP8_KEYS.head_size) ** -0.5,
        )


def _size(config: Mapping[str, Any], key: str) -> int:
    if type(value := config.get(key)) is not int or value < 1:
        raise ConfigError(f"the model's config must have a positive integer {key}, got {value!r}")
    return value
