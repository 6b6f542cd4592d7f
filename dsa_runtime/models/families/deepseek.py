"""DeepSeek V3.2 and V4, and the models that took V3.2's indexer: AXK2 and Mistral Large 4."""

import dataclasses

from dsa_runtime.models.description import ModelDescription
from dsa_runtime.models.families.reading import (
    Settings,
    layers_other_than,
    read_section,
    read_size,
    read_token_model,
)

_SPARSE = "compressed_sparse_attention"
_SPARSE_RATIO = 4  # how `compress_ratios` marks the layers with an indexer


def _read_v4(config: Settings) -> ModelDescription:
    """Attention runs on the compressed entries, so a selection is never expanded."""
    if config.get("layer_types") is None:
        unindexed = layers_other_than(config, "compress_ratios", [_SPARSE_RATIO])
    else:
        unindexed = layers_other_than(config, "layer_types", [_SPARSE])
    rate = read_size(read_section(config, "compress_rates"), _SPARSE, default=_SPARSE_RATIO)
    return dataclasses.replace(
        read_token_model(config),
        tokens_per_key=read_size(config, "compress_rate_csa", default=rate),
        unindexed=unindexed,
    )


READERS = {
    "deepseek_v32": read_token_model,
    "axk2": read_token_model,
    "mistral_large4": read_token_model,
    "deepseek_v4": _read_v4,
}
