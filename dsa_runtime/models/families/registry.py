"""The table of models: `model_type` chooses how a config is read, and the front end."""

import dataclasses
from collections.abc import Callable, Collection
from typing import NamedTuple

from dsa_runtime.config.config_json import Settings, read_section, text_settings
from dsa_runtime.errors import ConfigError
from dsa_runtime.models.architecture import Architecture
from dsa_runtime.models.description import ModelDescription
from dsa_runtime.models.families import deepseek, dots, glm, hy, longcat, minimax, qwen
from dsa_runtime.models.families.reading import read_token_model
from dsa_runtime.models.token_keys import TokenArchitecture


class _Family(NamedTuple):
    read: Callable[[Settings], ModelDescription]
    architecture: type[Architecture] | None = None
    """None if we have no front end for the model."""


_FAMILIES = {
    "deepseek_v32": _Family(read_token_model, TokenArchitecture),
    "glm_moe_dsa": _Family(glm.read, glm.GlmArchitecture),
    "glm5_next": _Family(glm.read_flash, glm.GlmFlashArchitecture),
    "deepseek_v4": _Family(deepseek.read_v4, deepseek.V4Architecture),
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
    *("use_index_cache", "sparse_attention_config"),
)


def describe(config: object) -> ModelDescription:
    """Describe a model from the contents of its `config.json`, or from a transformers config.

    A multimodal model is described by its text model.
    """
    settings = text_settings(config)
    if (family := _FAMILIES.get(model_type := _model_type(settings))) is None:
        raise ConfigError(
            f"we do not know how model_type {settings.get('model_type')!r} selects; "
            f"we know {', '.join(_FAMILIES)}"
        )
    ue8m0 = read_section(settings, "quantization_config").get("scale_fmt") == "ue8m0"
    return dataclasses.replace(family.read(settings), model_type=model_type, declares_ue8m0=ue8m0)


def describe_built(config: object, model_type: str, selecting: Collection[int]) -> ModelDescription:
    """Describe a model as transformers built it, which may differ from what an engine would build.

    Args:
        config: the config of the model's text layers.
        model_type: the family that the model's indexer class belongs to.
        selecting: the layers that have an indexer module. A pipeline stage passes its own layers.
    """
    settings = {k: v for k, v in text_settings(config).items() if k not in _ENGINE_SETTINGS}
    layers = max(settings.get("num_hidden_layers", 0), max(selecting) + 1)
    kinds = settings.get("indexer_types", [])
    reusing = {layer for layer, kind in enumerate(kinds) if kind == "shared"} - {0, *selecting}
    built = {
        "model_type": model_type,
        "text_config": None,
        "num_hidden_layers": layers,
        "indexer_types": ["shared" if layer in reusing else "full" for layer in range(layers)],
        "use_dsa": False,  # transformers has already renamed the layers that Dots3's flag covers
    }
    return describe(settings | built)


def read_architecture(config: object) -> Architecture:
    config = text_settings(config)
    known = {name: each.architecture for name, each in _FAMILIES.items() if each.architecture}
    if (kind := known.get(_model_type(config))) is None:
        raise ConfigError(
            f"for a front end, model_type must be {' or '.join(known)}, "
            f"got {config.get('model_type')!r}"
        )
    return kind(config, describe(config))


def _model_type(config: Settings) -> str:
    return str(config.get("model_type")).removesuffix("_text")
