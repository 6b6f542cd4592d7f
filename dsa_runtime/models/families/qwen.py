"""Qwen's QSA: a pooled key is the mean of its tokens' keys, and most layers are linear."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from dsa_runtime.cache.grouping import Expansion
from dsa_runtime.cache.pooling import Pooling
from dsa_runtime.config.config_json import Settings, read_positive, read_size
from dsa_runtime.errors import ConfigError
from dsa_runtime.models.architecture import Architecture, IndexerInputs, Parts, apply_linear
from dsa_runtime.models.description import EngineArithmetics, ModelDescription
from dsa_runtime.models.families.reading import (
    FULL,
    INDEXED,
    LINEAR,
    read_groups,
    read_layers,
    read_unindexed,
)
from dsa_runtime.models.layers import RmsNorm, ordered_sum
from dsa_runtime.models.rope import Rope, rope_parameters, take_rotated
from dsa_runtime.reuse import LayerReuse


def read(config: Settings) -> ModelDescription:
    if (key_heads := read_size(config, "indexer_kv_heads", default=1)) != 1:
        raise ConfigError(f"indexer_kv_heads must be 1, got {key_heads}")
    k, group = read_groups(config, "indexer_budget", "indexer_compress_ratio")
    return ModelDescription(
        heads=read_size(config, "indexer_n_heads"),
        head_size=read_size(config, "indexer_head_dim"),
        k=k,
        reuse=LayerReuse.from_config(config),
        engines=EngineArithmetics("bf16", "bf16"),
        tokens_per_key=group,
        expansion=Expansion.GROUPS_AND_TAIL,
        unindexed=_linear_layers(config),
    )


def _linear_layers(config: Settings) -> frozenset[int]:
    if config.get("layer_types") is not None:
        return read_unindexed(config, (INDEXED, FULL), [LINEAR])
    interval = read_size(config, "full_attention_interval", default=4)
    return frozenset(layer for layer in read_layers(config) if (layer + 1) % interval)


class QwenArchitecture(Architecture):
    """One projection gives the queries and a raw key. Every head has the same weight."""

    supported = (
        *("indexer_n_heads", "indexer_kv_heads", "indexer_head_dim"),
        *("indexer_budget", "indexer_compress_ratio"),
    )
    projections = ("index_qk_proj.weight",)
    key_format, head_size_key = "bf16", "indexer_head_dim"
    takes_q_lora, position_axes = False, 3

    def parts(self) -> Parts:
        config, heads, size = self.config, self.model.heads, self.model.head_size
        epsilon = read_positive(config, "rms_norm_eps", 1e-6)
        rope = rope_parameters(config, sections=[11, 11, 10])
        rotated = take_rotated(rope, read_size(config, "head_dim"), size)
        return {
            "index_qk_proj": nn.Linear(self.hidden_size, (heads + 1) * size, bias=False),
            "q_layernorm": RmsNorm(size, epsilon, offset=1),
            "k_layernorm": RmsNorm(size, epsilon, offset=1),
            "rope": Rope(rope, rotated, interleaved=False),
        }

    def project(self, front: Any, hidden: Tensor, q_lora: Any, positions: Tensor) -> IndexerInputs:
        heads, size = self.model.heads, self.model.head_size
        vectors = apply_linear(front.index_qk_proj, hidden).view(-1, heads + 1, size)
        tokens = torch.cat([vectors[:, heads].float(), positions.T.float()], 1)
        queries = front.rope(front.q_layernorm(vectors[:, :heads]), positions)
        return IndexerInputs(queries, tokens, tokens.new_full((len(tokens), heads), size**-0.5))

    def pooling(self, front: Any) -> Pooling:
        width = self.model.head_size + self.position_axes
        return Pooling(self.model.tokens_per_key, width, partial(self._pool, front))

    def _pool(self, front: Any, groups: Tensor) -> Tensor:
        """Take the mean, normalise it, and apply RoPE at the position of the first token."""
        values, positions = groups.split([self.model.head_size, self.position_axes], 2)
        mean = (ordered_sum(values, 1) / values.shape[1]).to(front.index_qk_proj.weight.dtype)
        keys: Tensor = front.rope(front.k_layernorm(mean)[:, None], positions[:, 0].T)
        return keys[:, 0]
