"""DeepSeek V3.2, V4 and V4.1, and the models with V3.2's indexer: AXK2 and Mistral Large 4."""

from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from dsa_runtime.cache.pooling import Pooling
from dsa_runtime.config.config_json import (
    Settings,
    check_entries,
    read_count,
    read_counts,
    read_positive,
    read_section,
    read_size,
)
from dsa_runtime.errors import ConfigError
from dsa_runtime.models.architecture import (
    USUAL_SIZES,
    Architecture,
    IndexerInputs,
    Parts,
    apply_linear,
)
from dsa_runtime.models.description import BlockRule, EngineArithmetics, ModelDescription
from dsa_runtime.models.families.reading import (
    SLIDING,
    mtp_layers,
    read_layers,
    read_token_model,
    read_unindexed_or,
)
from dsa_runtime.models.layers import RmsNorm, gated_mean
from dsa_runtime.models.rope import Rope, check_rotated, rope_parameters, take_rotated
from dsa_runtime.reuse import LayerReuse

SPARSE, _HEAVY = "compressed_sparse_attention", "heavily_compressed_attention"
_SPARSE_RATIO = 4  # how `compress_ratios` marks V4's layers with an indexer
_V4_RATIOS = (0, 1, _SPARSE_RATIO, 128)


def read_mistral(config: Settings) -> ModelDescription:
    return read_token_model(config, interleaved=True, vllm="vllm-hy4")


def read_v4(config: Settings) -> ModelDescription:
    """V4 attends to compressed entries, so its selection is never expanded to tokens."""
    by_ratio = None
    if config.get("layer_types") is None or config.get("compress_ratios") is not None:
        ratios = read_counts(config, "compress_ratios", len(read_layers(config)))
        check_entries("compress_ratios", ratios, _V4_RATIOS)
        by_ratio = [layer for layer, ratio in enumerate(ratios) if ratio != _SPARSE_RATIO]
    unindexed = read_unindexed_or(config, [SPARSE], [SLIDING, _HEAVY], "compress_ratios", by_ratio)
    rate = read_size(read_section(config, "compress_rates"), SPARSE, default=_SPARSE_RATIO)
    return read_token_model(
        config,
        engines=EngineArithmetics("sglang-v4", "vllm-v3.2"),
        tokens_per_key=read_size(config, "compress_rate_csa", default=rate),
        unindexed=unindexed.union(mtp_layers(config)),  # they have a sliding window
    )


def read_v41(config: Settings) -> ModelDescription:
    """Some layers own keys. Some select, from the nearest owner's keys. The others reuse."""
    ratios = read_counts(config, "compress_ratios", count := len(read_layers(config)))
    selecting = read_counts(config, "index_source_layer_ids")
    with_keys = read_counts(config, "kv_source_layer_ids")
    indexed = [layer for layer, ratio in enumerate(ratios) if ratio]
    for key, layers in ("index_source_layer_ids", selecting), ("kv_source_layer_ids", with_keys):
        if not layers or min(layers) not in indexed[:1] or not set(layers) <= set(indexed):
            raise ConfigError(
                f"{key} must list the first of the layers that compress_ratios gives keys, "
                f"{indexed}, and no layer outside them; got {layers}"
            )
    letters = ("S" if r and layer not in selecting else "F" for layer, r in enumerate(ratios))
    return read_token_model(
        config,
        reuse=LayerReuse(pattern="".join(letters), layers=count),
        engines=EngineArithmetics("sglang-v4.1", "vllm-v3.2"),
        tokens_per_key=max(ratios),
        tokens_per_key_by_layer=tuple(ratios),
        unindexed=frozenset([*range(len(ratios)), *mtp_layers(config)]).difference(indexed),
        key_layers=frozenset(with_keys),
        block_rule=_read_block_rule(config, selecting),
    )


def _read_block_rule(config: Settings, selecting: list[int]) -> BlockRule | None:
    key, blocks = "candidate_source_layer_id", read_count(config, "candidate_topk_blocks")
    if not blocks or config.get(key) in (None, -1):
        return None
    if (layer := read_count(config, key)) not in selecting:
        raise ConfigError(f"{key} ({layer}) must be in index_source_layer_ids {selecting}")
    return BlockRule(layer, blocks, read_size(config, "candidate_block_size"))


class _Compressor(nn.Module):
    """Each token has a value and a gate for the next pooled key, then a pair for its own key."""

    def __init__(self, hidden_size: int, model: ModelDescription, epsilon: float) -> None:
        super().__init__()
        width = 2 * model.head_size
        self.wkv = nn.Linear(hidden_size, width, bias=False, dtype=torch.float32)
        self.wgate = nn.Linear(hidden_size, width, bias=False, dtype=torch.float32)
        self.ape = nn.Parameter(torch.zeros(model.tokens_per_key, width, dtype=torch.float32))
        self.norm = RmsNorm(model.head_size, epsilon)


class V4Architecture(Architecture):
    """A key pools its own r tokens and the r before. RoPE uses its own first token's position."""

    supported = (
        *USUAL_SIZES,
        *("compress_ratios", "compress_rates", "compress_rate_csa", "compress_rate_hca"),
        "compress_rope_theta",
    )
    projections = ("wq_b.weight",)
    renamed: ClassVar = {  # transformers' names
        "q_b_proj.": "wq_b.",
        "scorer.weights_proj.": "weights_proj.",
        "kv_proj.": "compressor.wkv.",
        "gate_proj.": "compressor.wgate.",
        "kv_norm.": "compressor.norm.",
        "position_bias": "compressor.ape",
    }

    def parts(self) -> Parts:
        epsilon = read_positive(self.config, "rms_norm_eps", 1e-6)
        compressor = _Compressor(self.hidden_size, self.model, epsilon)
        return {**self._query_parts(), "compressor": compressor, "rope": self._rope()}

    def project(self, front: Any, hidden: Tensor, q_lora: Any, positions: Tensor) -> IndexerInputs:
        queries, weights = self._queries_and_weights(front, hidden, q_lora)
        both = (
            apply_linear(each, hidden) for each in (front.compressor.wkv, front.compressor.wgate)
        )
        tokens = torch.cat([each.float() for each in (*both, positions.T)], 1)
        return IndexerInputs(front.rope(queries, positions), tokens, weights)

    def pooling(self, front: Any) -> Pooling:
        group, width = self.model.tokens_per_key, 4 * self.model.head_size + 1
        return Pooling(group, width, partial(self._pool, front), earlier_tokens=group)

    def tensor_prefixes(self, layer: int) -> list[str]:
        modules = "self_attn.indexer", "attn.indexer", "self_attn.compressor.indexer"
        return [f"layers.{layer}.{module}." for module in modules]

    def _pool(self, front: Any, groups: Tensor) -> Tensor:
        size, (earlier, own) = self.model.head_size, groups.chunk(2, 1)
        for_next, for_own = earlier.split(size, 2), own.split(size, 2)
        bias = torch.cat(front.compressor.ape.chunk(2, 1))
        values, gates = (torch.cat([for_next[i], for_own[i + 1]], 1) for i in (0, 2))
        keys = front.compressor.norm(gated_mean(values, gates + bias))
        rotated: Tensor = front.rope(keys[:, None], own[:, 0, -1])
        return rotated[:, 0].to(front.wq_b.weight.dtype)

    def _rope(self) -> Rope:
        """The compressed attention's RoPE, which has its own base, and YaRN without a gain."""
        config, head_size = self.config, self.model.head_size
        rope = rope_parameters(config)
        if "compress" in rope:  # as transformers saves it
            rope = rope_parameters({"rope_parameters": rope["compress"]})
        else:
            rope["rope_theta"] = read_positive(config, "compress_rope_theta")
            rope.setdefault("attention_factor", 1)
        if "partial_rotary_factor" in rope:
            size = take_rotated(rope, read_size(config, "head_dim"), head_size)
        else:
            size = read_size(config, "qk_rope_head_dim")
            check_rotated("qk_rope_head_dim", size, head_size)
        return Rope(rope, size, interleaved=True, last=True)
