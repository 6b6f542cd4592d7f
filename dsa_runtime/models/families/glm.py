"""GLM-5, with a key for each token, and GLM-5.3-Flash, with pooled keys and linear layers."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from dsa_runtime.cache.grouping import Expansion
from dsa_runtime.cache.pooling import Pooling
from dsa_runtime.config.config_json import (
    Settings,
    read_count,
    read_counts,
    read_flag,
    read_section,
)
from dsa_runtime.errors import ConfigError
from dsa_runtime.models.architecture import USUAL_SIZES, IndexerInputs, Parts
from dsa_runtime.models.description import EngineArithmetics, ModelDescription
from dsa_runtime.models.families.reading import (
    FULL,
    INDEXED,
    LINEAR,
    read_groups,
    read_layers,
    read_token_model,
    read_unindexed_or,
)
from dsa_runtime.models.layers import gated_mean
from dsa_runtime.models.token_keys import TokenArchitecture


def read(config: Settings) -> ModelDescription:
    return read_token_model(config, interleaved=True)


def read_flash(config: Settings) -> ModelDescription:
    k, group = read_groups(config, "index_topk", "index_kpool")
    tail = read_flag(config, "index_kpool_always_select_tail", True)
    # SGLang reads the linear layers from `linear_attn_config`, if there is one.
    linear, listed = read_section(config, "linear_attn_config"), None
    if linear.get("kda_layers") is not None:
        listed = read_counts(linear, "kda_layers")
    if config.get("layer_types") is None:  # then transformers and SGLang use these
        kinds = [FULL if layer % 4 == 3 else LINEAR for layer in read_layers(config)]
        config = {**config, "layer_types": kinds}
    return read_token_model(
        config,
        k=k,
        engines=EngineArithmetics("rotated-ue8m0", "rotated-ue8m0"),
        tokens_per_key=group,
        expansion=Expansion.GROUPS_AND_TAIL if tail else Expansion.GROUPS,
        unindexed=read_unindexed_or(config, (INDEXED, FULL), [LINEAR], "kda_layers", listed),
    )


class GlmArchitecture(TokenArchitecture):
    interleaved = True


class GlmFlashArchitecture(TokenArchitecture):
    """A key is a gated mean of its tokens' keys. There is no RoPE."""

    supported = (
        *USUAL_SIZES,
        *TokenArchitecture.epsilons,
        "indexer_rope_interleave",
        *("index_kpool", "index_kpool_always_select_tail", "index_kpool_compress"),
    )
    projections = (*TokenArchitecture.projections, "index_kpool_compress_gate")

    def project(self, front: Any, hidden: Tensor, q_lora: Any, positions: Tensor) -> IndexerInputs:
        queries, weights = self._queries_and_weights(front, hidden, q_lora)
        gate = front.index_kpool_compress_gate
        gates = nn.functional.linear(hidden.to(gate.dtype), gate)
        tokens = torch.cat([self._normed_keys(front, hidden), gates], 1).float()
        return IndexerInputs(queries, tokens, weights)

    def pooling(self, front: Any) -> Pooling:
        width = 2 * self.model.head_size
        return Pooling(self.model.tokens_per_key, width, partial(self._pool, front))

    def _pool(self, front: Any, groups: Tensor) -> Tensor:
        values, gates = groups.chunk(2, 2)
        return gated_mean(values, gates + front.index_kpool_compress_ape).to(front.wk.weight.dtype)

    def _position_parts(self) -> Parts:
        """In place of RoPE: a gate for each token, and a bias for its place in the pooled key."""
        if rotated := read_count(self.config, "qk_rope_head_dim"):
            raise ConfigError(f"qk_rope_head_dim must be 0 where keys are pooled, got {rotated}")
        if not read_flag(self.config, "index_kpool_compress", True):
            raise ConfigError("the front end does not support index_kpool_compress (False)")
        size, group = self.model.head_size, self.model.tokens_per_key
        return {
            "index_kpool_compress_gate": nn.Parameter(torch.zeros(size, self.hidden_size)),
            "index_kpool_compress_ape": nn.Parameter(torch.zeros(group, size, dtype=torch.float32)),
        }
