"""The reading of a `config.json` that most families share."""

from collections.abc import Collection, Iterable
from typing import Any

from dsa_runtime.cache.arithmetic import sglang_token_arithmetic
from dsa_runtime.config.config_json import (
    Settings,
    check_entries,
    read_count,
    read_flag,
    read_list,
    read_size,
)
from dsa_runtime.errors import ConfigError
from dsa_runtime.models.description import EngineArithmetics, ModelDescription
from dsa_runtime.reuse import MAX_LAYER, LayerReuse, count_layers

INDEXED, FULL = "indexed_attention", "full_attention"
LINEAR, SLIDING = "linear_attention", "sliding_attention"
# The other names for a layer type that transformers or an engine still reads.
_LAYER_ALIASES = {
    **dict.fromkeys(("deepseek_sparse_attention", "qwen_sparse_attention"), INDEXED),
    **dict.fromkeys(("minimax_m3_sparse", "sparse_attention", "sparse"), INDEXED),
    **{"attention": FULL, "mamba": LINEAR},
}


def read_token_model(
    config: Settings, interleaved: bool = False, vllm: str = "vllm-v3.2", **fields: Any
) -> ModelDescription:
    """Read the usual names, for a model with a key for each token and a selection in every layer.

    Args:
        interleaved: whether the indexer's RoPE pairs neighbours, if the config does not say.
        vllm: the name of vLLM's arithmetic for the model.
        fields: those of the description in which the model differs.
    """
    if "unindexed" not in fields:  # then the layer types only need checking
        fields["unindexed"] = read_unindexed(config, (INDEXED, FULL), (), default=())
    if "reuse" not in fields:
        fields["reuse"] = LayerReuse.from_config(config, unindexed=fields["unindexed"])
    # SGLang chooses its kernels by the RoPE layout. The fused ones rotate only for NeoX RoPE.
    neox = not read_flag(config, "indexer_rope_interleave", interleaved)
    fused = not neox or read_flag(config, "index_fused_neox_rope", False)
    rotated = neox if fused else read_flag(config, "index_apply_hadamard", True)
    usual: dict[str, Any] = {
        "engines": EngineArithmetics(sglang_token_arithmetic(fused=fused, rotated=rotated), vllm),
        "heads": read_size(config, "index_n_heads"),
        "head_size": read_size(config, "index_head_dim"),
        "k": read_size(config, "index_topk"),
        "keep_first": read_count(config, "index_init_tokens"),
        "keep_last": read_count(config, "index_local_tokens"),
    }
    return ModelDescription(**usual | fields)


def read_groups(config: Settings, budget_key: str, group_key: str) -> tuple[int, int]:
    """Turn a budget in tokens into k, in pooled keys. Also return the tokens per key."""
    budget, group = read_size(config, budget_key), read_size(config, group_key)
    if budget % group:
        raise ConfigError(f"{budget_key} ({budget}) must be a multiple of {group_key} ({group})")
    return budget // group, group


def read_unindexed(
    config: Settings,
    indexed: Collection[str],
    unindexed: Collection[str],
    default: Iterable[int] | None = None,
) -> frozenset[int]:
    """The layers that `layer_types` gives no indexer. A type in neither collection is refused.

    Args:
        default: the result if the config has no `layer_types`. None: it must have them.
    """
    if config.get("layer_types") is None and default is not None:
        return frozenset(default)
    written = read_list(config, "layer_types", len(read_layers(config)))
    kinds = [_LAYER_ALIASES.get(str(kind), kind) for kind in written]
    check_entries("layer_types", kinds, (*indexed, *unindexed))
    return frozenset(layer for layer, kind in enumerate(kinds) if kind in unindexed)


def read_unindexed_or(
    config: Settings,
    indexed: Collection[str],
    unindexed: Collection[str],
    key: str,
    by_key: Collection[int] | None,
) -> frozenset[int]:
    """`read_unindexed`, for a model whose config may also list its layers under `key`.

    Where both are present, transformers reads `layer_types` and an engine reads `key`, so they
    must agree. `by_key` holds the unindexed layers according to `key`, or None if it is absent.
    """
    found, layers = read_unindexed(config, indexed, unindexed, by_key), count_layers(config)
    differing = [] if by_key is None else sorted(found.symmetric_difference(by_key))
    if differing and (layers is None or differing[0] < layers):
        raise ConfigError(
            f"layer_types and {key} disagree on whether layer {differing[0]} has an indexer; "
            "correct one of them"
        )
    return found


def read_layers(config: Settings) -> range:
    """The model's attention layers, for a family that cannot do without their number."""
    return range(count_layers(config) or read_size(config, "num_hidden_layers"))


def mtp_layers(config: Settings) -> range:
    """The layers for multi-token prediction. Engines assume one if the config does not say."""
    if (first := count_layers(config)) is None:
        return range(0)
    count = read_count(config, "num_nextn_predict_layers") or 1
    return range(first, min(first + count, MAX_LAYER))
