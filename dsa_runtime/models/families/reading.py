"""The reading of a `config.json` that most families share."""

from collections.abc import Collection, Sequence

from dsa_runtime.cache.arithmetic import sglang_token_arithmetic
from dsa_runtime.config.config_json import Settings, read_count, read_flag, read_size
from dsa_runtime.errors import ConfigError
from dsa_runtime.models.description import EngineArithmetics, ModelDescription
from dsa_runtime.reuse import MAX_LAYER, LayerReuse

INDEXED = ("indexed_attention", "deepseek_sparse_attention", "full_attention")
"""What `layer_types` calls a layer with an indexer, in a model that has no dense layers."""


def read_token_model(
    config: Settings, interleaved: bool = False, vllm: str = "vllm-v3.2"
) -> ModelDescription:
    """Read the usual names, for a model with a key for each token and a selection in every layer.

    Args:
        interleaved: whether the indexer's RoPE pairs neighbours, if the config does not say.
        vllm: the name of vLLM's arithmetic for the model.
    """
    # SGLang chooses its kernels by the RoPE layout. The fused ones rotate only for NeoX RoPE.
    neox = not read_flag(config, "indexer_rope_interleave", interleaved)
    fused = not neox or read_flag(config, "index_fused_neox_rope", False)
    rotated = neox if fused else read_flag(config, "index_apply_hadamard", True)
    return ModelDescription(
        reuse=LayerReuse.from_config(config),
        engines=EngineArithmetics(sglang_token_arithmetic(fused=fused, rotated=rotated), vllm),
        heads=read_size(config, "index_n_heads"),
        head_size=read_size(config, "index_head_dim"),
        k=read_size(config, "index_topk"),
        keep_first=read_count(config, "index_init_tokens"),
        keep_last=read_count(config, "index_local_tokens"),
    )


def read_groups(config: Settings, budget_key: str, group_key: str) -> tuple[int, int]:
    """Turn a budget in tokens into k, in pooled keys. Also return the tokens per key."""
    budget, group = read_size(config, budget_key), read_size(config, group_key)
    if budget % group:
        raise ConfigError(f"{budget_key} ({budget}) must be a multiple of {group_key} ({group})")
    return budget // group, group


def read_layers(config: Settings) -> range:
    if (count := read_size(config, "num_hidden_layers")) > MAX_LAYER:
        raise ConfigError(f"num_hidden_layers must be at most {MAX_LAYER}, got {count}")
    return range(count)


def layers_other_than(config: Settings, key: str, kinds: Collection[object]) -> frozenset[int]:
    """The layers whose entry in the list `key` is none of `kinds`."""
    entries = _read_list(config, key)
    return frozenset(layer for layer, kind in enumerate(entries) if kind not in kinds)


def read_counts(config: Settings, key: str) -> tuple[int, ...]:
    """A list of layers, or of a number for each."""
    return tuple(read_count({key: entry}, key, default=-1) for entry in _read_list(config, key))


def _read_list(config: Settings, key: str) -> Sequence[object]:
    entries = config.get(key)
    if not isinstance(entries, Sequence) or isinstance(entries, str):
        raise ConfigError(f"the model's config must list its layers in {key}, got {entries!r}")
    return entries
