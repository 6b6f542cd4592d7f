"""Dots3: a key for each token, in the layers that have no sliding window."""

from dsa_runtime.config.config_json import Settings, read_flag
from dsa_runtime.errors import ConfigError
from dsa_runtime.models.description import ModelDescription
from dsa_runtime.models.families.reading import (
    FULL,
    INDEXED,
    SLIDING,
    mtp_layers,
    read_token_model,
    read_unindexed,
)


def read(config: Settings) -> ModelDescription:
    """`use_dsa` gives the full-attention layers an indexer. MTP layers have a sliding window."""
    # When transformers saves a config, it renames those layers and adds `per_layer_config`.
    if read_flag(config, "use_dsa", "per_layer_config" not in config):
        unindexed = read_unindexed(config, (INDEXED, FULL), (SLIDING,))
    else:
        unindexed = read_unindexed(config, (INDEXED,), (FULL, SLIDING))
        if config.get("use_dsa") is not None and len(unindexed) < len(config["layer_types"]):
            raise ConfigError(
                "use_dsa is false, but layer_types has layers with an indexer; correct one of them"
            )
    unindexed = unindexed.union(mtp_layers(config))
    return read_token_model(config, interleaved=True, vllm="vllm-hy4", unindexed=unindexed)
