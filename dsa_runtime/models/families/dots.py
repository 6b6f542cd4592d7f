"""Dots3: a key for each token, in the layers that have no sliding window."""

import dataclasses

from dsa_runtime.config.config_json import Settings, read_flag
from dsa_runtime.models.description import ModelDescription
from dsa_runtime.models.families.reading import INDEXED, layers_other_than, read_token_model


def read(config: Settings) -> ModelDescription:
    # transformers saves `per_layer_config` in place of `use_dsa`, and then "full" means dense.
    full_selects = read_flag(config, "use_dsa", "per_layer_config" not in config)
    kinds = [kind for kind in INDEXED if full_selects or kind != "full_attention"]
    unindexed = layers_other_than(config, "layer_types", kinds)
    model = read_token_model(config, interleaved=True, vllm="vllm-hy4")
    return dataclasses.replace(model, unindexed=unindexed)
