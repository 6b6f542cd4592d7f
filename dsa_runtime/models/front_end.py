"""`IndexerFrontEnd`: the part of a model's layer that makes the indexer's inputs."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dsa_runtime.arguments import (
    FLOAT_DTYPES,
    INDEX_DTYPES,
    PathLike,
    check_device,
    check_integer,
    check_path,
    check_tensor,
)
from dsa_runtime.errors import ArgumentError, ConfigError
from dsa_runtime.indexer.reuse import MAX_LAYER
from dsa_runtime.models.checkpoint import read_json, read_tensors
from dsa_runtime.models.dequantise import dequantise
from dsa_runtime.models.model_config import IndexerConfig
from dsa_runtime.models.precision import at_full_precision
from dsa_runtime.models.rope import Rope


class IndexerInputs(NamedTuple):
    queries: Tensor
    """`[tokens, heads, head size]`, for `Indexer.select`."""
    keys: Tensor
    """`[tokens, head size]`, for the cache."""
    weights: Tensor
    """float32 `[tokens, heads]`, for `Indexer.select`."""


class IndexerFrontEnd(nn.Module):
    """Projections, the keys' norm and RoPE. Its parameters are named as in the checkpoints.

    The two projections are made in torch's default dtype, the norm and the head weights in float32.
    Each computes in its own dtype, under autocast and TF32 too.

    Args:
        config: the contents of a DeepSeek V3.2 or GLM DSA `config.json`.
    """

    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__()
        model = IndexerConfig.read(config)
        self.reuse, self.heads, self.k = model.reuse, model.heads, model.k
        self.wq_b = nn.Linear(model.query_rank, model.heads * model.head_size, bias=False)
        self.wk = nn.Linear(model.hidden_size, model.head_size, bias=False)
        self.k_norm = nn.LayerNorm(model.head_size, model.norm_epsilon, dtype=torch.float32)
        self.weights_proj = nn.Linear(model.hidden_size, model.heads, False, dtype=torch.float32)
        self.rope = Rope(config, model.rotated, model.interleaved)

    @classmethod
    def from_checkpoint(
        cls,
        folder: PathLike,
        layer: int,
        device: torch.device | str = "cpu",
        dtype: torch.dtype = torch.bfloat16,
    ) -> "IndexerFrontEnd":
        """Load one layer from a folder with `config.json` and safetensors files, FP8 ones too.

        The norm and the head weights stay float32, whatever `dtype` is.
        """
        layer = check_integer("layer", layer, 0, MAX_LAYER)
        if dtype not in FLOAT_DTYPES:
            raise ArgumentError(f"dtype must be torch.bfloat16, float16 or float32, got {dtype!r}")
        folder, device = check_path("folder", folder), check_device(device)
        config = read_json(folder / "config.json")
        prefix = f"model.layers.{layer}.self_attn.indexer."
        with torch.inference_mode(False), torch.device("cpu"):
            module = cls(config).float()
            weights = dequantise(read_tensors(folder, prefix), config)
            if not weights and module.reuse.reuses(layer):
                raise ConfigError(
                    f"layer {layer} has no indexer: it reuses the selection of "
                    f"layer {module.reuse.source(layer)}"
                )
            if not weights:
                raise ConfigError(f"no safetensors file in {folder} holds {prefix}*")
            try:
                module.load_state_dict({k.removeprefix(prefix): v for k, v in weights.items()})
            except RuntimeError as error:
                raise ConfigError(
                    f"{prefix}* in {folder} does not fit its config: {error}"
                ) from error
            module.wq_b.to(dtype)
            module.wk.to(dtype)
            return module.to(device).requires_grad_(False)

    def forward(self, hidden: Tensor, q_lora: Tensor, positions: Tensor) -> IndexerInputs:
        """From the attention block's input, its normed low-rank query, and token positions."""
        device, width, rank = self.wk.weight.device, self.wk.in_features, self.wq_b.in_features
        hidden = check_tensor("hidden", hidden, FLOAT_DTYPES, ["tokens", width], device)
        q_lora = check_tensor("q_lora", q_lora, FLOAT_DTYPES, [len(hidden), rank], device)
        positions = check_tensor("positions", positions, INDEX_DTYPES, [len(hidden)], device)
        return at_full_precision(device, self._project, hidden, q_lora, positions)

    def _project(self, hidden: Tensor, q_lora: Tensor, positions: Tensor) -> IndexerInputs:
        dtype = self.wk.weight.dtype
        queries = self.wq_b(q_lora.to(dtype)).view(-1, self.heads, self.wk.out_features)
        keys = self.k_norm(self.wk(hidden.to(dtype)).to(self.k_norm.weight.dtype)).to(dtype)
        weights = self.weights_proj(hidden.to(self.weights_proj.weight.dtype)).float()
        return IndexerInputs(
            self.rope(queries, positions),
            self.rope(keys[:, None], positions)[:, 0],
            weights * self.wq_b.out_features**-0.5,
        )
