"""Qwen's QSA: a key is the mean of a group of tokens, and most layers are linear."""

from dsa_runtime.indexer.reuse import LayerReuse
from dsa_runtime.models.description import Expansion, ModelDescription
from dsa_runtime.models.families.reading import (
    INDEXED,
    Settings,
    layers_other_than,
    read_groups,
    read_size,
)


def _read(config: Settings) -> ModelDescription:
    k, group = read_groups(config, "indexer_budget", "indexer_compress_ratio")
    return ModelDescription(
        heads=read_size(config, "indexer_n_heads"),
        head_size=read_size(config, "indexer_head_dim"),
        k=k,
        reuse=LayerReuse.from_config(config),
        tokens_per_key=group,
        expansion=Expansion.GROUPS_AND_TAIL,
        unindexed=_linear_layers(config),
    )


def _linear_layers(config: Settings) -> frozenset[int]:
    if config.get("layer_types") is not None:
        return layers_other_than(config, "layer_types", INDEXED)
    interval = read_size(config, "full_attention_interval", default=4)
    layers = range(read_size(config, "num_hidden_layers"))
    return frozenset(layer for layer in layers if (layer + 1) % interval)


READERS = {"qwen4": _read, "qwen4_moe": _read, "qwen4_exp": _read}
