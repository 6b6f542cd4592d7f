"""The table of models: `model_type` chooses how a config is read, and the front end."""

import dataclasses
from collections.abc import Callable, Collection
from typing import NamedTuple

from dsa_runtime.config.config_json import (
    Settings,
    read_model_type,
    read_section,
    text_settings,
    without_nulls,
)
from dsa_runtime.errors import ConfigError
from dsa_runtime.models.architecture import Architecture
from dsa_runtime.models.description import ModelDescription
from dsa_runtime.models.families import deepseek, dots, glm, hy, longcat, minimax, qwen
from dsa_runtime.models.families.reading import INDEXED, read_token_model
from dsa_runtime.models.token_keys import TokenArchitecture


class _Family(NamedTuple):
    read: Callable[[Settings], ModelDescription]
    architecture: type[Architecture] | None = None
    """None if we have no front end for the model."""
    layer_type: str = INDEXED
    """What `layer_types` calls a layer with an indexer."""


_FAMILIES = {
    "deepseek_v32": _Family(read_token_model, TokenArchitecture),
    "glm_moe_dsa": _Family(glm.read, glm.GlmArchitecture),
    "glm5_next": _Family(glm.read_flash, glm.GlmFlashArchitecture),
    "deepseek_v4": _Family(deepseek.read_v4, deepseek.V4Architecture, deepseek.SPARSE),
    "deepseek_v41": _Family(deepseek.read_v41),
    "axk2": _Family(read_token_model, TokenArchitecture),
    "mistral_large4": _Family(deepseek.read_mistral),
    "dots3_note": _Family(dots.read),
    "hy_v4": _Family(hy.read, hy.HyArchitecture),
    "hy_v4_vl": _Family(hy.read, hy.HyVisionArchitecture),
    "hy_v4_flash": _Family(hy.read_flash),
    "longcat_flash": _Family(read_token_model, longcat.LongcatArchitecture),
    "minimax_m3_vl": _Family(minimax.read),
    "qwen4": _Family(qwen.read, qwen.QwenArchitecture),
    "qwen4_moe": _Family(qwen.read, qwen.QwenArchitecture),
    "qwen4_exp": _Family(qwen.read, qwen.QwenArchitecture),
}
# The engines follow these settings, but transformers' modules do not.
_ENGINE_SETTINGS = (
    *("index_topk_pattern", "index_topk_freq", "index_skip_topk_offset", "cli_factor"),
    *("index_source_layer_ids", "index_sharing", "index_init_tokens", "index_local_tokens"),
    *("sparse_attention_config", "compress_ratios", "linear_attn_config", "use_dsa"),
)


def describe(config: object) -> ModelDescription:
    """Describe a model from the contents of its `config.json`, or from a transformers config.

    A multimodal model is described by its text model.
    """
    settings = text_settings(config)
    if (family := _FAMILIES.get(model_type := read_model_type(settings))) is None:
        raise ConfigError(
            f"we do not know how model_type {settings.get('model_type')!r} selects; "
            f"we know {', '.join(_FAMILIES)}"
        )
    scales = read_section(settings, "quantization_config").get("scale_fmt")
    if scales not in (None, "float", "float32", "ue8m0"):
        raise ConfigError(f"scale_fmt must be 'float', 'float32' or 'ue8m0', got {scales!r}")
    model = family.read(settings)
    return dataclasses.replace(model, model_type=model_type, declares_ue8m0=scales == "ue8m0")


def describe_built(config: object, model_type: str, selecting: Collection[int]) -> ModelDescription:
    """Describe a model as transformers built it, which may differ from what an engine would build.

    Args:
        config: the config of the model's text layers.
        model_type: the family that the model's indexer class belongs to.
        selecting: the layers that have an indexer module. A pipeline stage passes its own layers.
    """
    settings = without_nulls(text_settings(config) | dict.fromkeys(_ENGINE_SETTINGS))
    layers = max(settings.get("num_hidden_layers", 0), max(selecting) + 1)
    kinds = settings.get("indexer_types", [])
    reusing = {layer for layer, kind in enumerate(kinds) if kind == "shared"} - {0, *selecting}
    types = settings.get("layer_types", [])  # layers that it leaves out count as having an indexer
    built: dict[str, object] = {
        "model_type": model_type,
        "num_hidden_layers": layers,
        "layer_types": [*types, *[_FAMILIES[model_type].layer_type] * (layers - len(types))],
        "indexer_types": ["shared" if layer in reusing else "full" for layer in range(layers)],
        "per_layer_config": {},  # tells Dots3's reader that transformers has renamed its layers
    }
    model = describe(settings | built)
    return dataclasses.replace(model, unindexed=model.unindexed.difference(selecting))


def read_architecture(config: object) -> Architecture:
    config = text_settings(config)
    known = {name: each.architecture for name, each in _FAMILIES.items() if each.architecture}
    if (kind := known.get(read_model_type(config))) is None:
        raise ConfigError(
            f"for a front end, model_type must be {' or '.join(known)}, "
            f"got {config.get('model_type')!r}"
        )
    return kind(config, describe(config))
