"""From a `config.json` to its model's description and its front end's design, by `model_type`."""

import dataclasses
from collections.abc import Callable, Collection

from dsa_runtime.config.config_json import Settings, text_settings
from dsa_runtime.errors import ConfigError
from dsa_runtime.models.description import ModelDescription
from dsa_runtime.models.design import Design
from dsa_runtime.models.families import deepseek, dots, glm, hy, longcat, minimax, qwen
from dsa_runtime.models.token_design import TokenDesign

_READERS: dict[str, Callable[[Settings], ModelDescription]] = {
    model_type: reader
    for family in (deepseek, dots, glm, hy, longcat, minimax, qwen)
    for model_type, reader in family.READERS.items()
}
_DESIGNS: dict[str, type[Design]] = {
    "deepseek_v32": TokenDesign,
    "glm_moe_dsa": glm.GlmDesign,
    "glm5_next": glm.GlmFlashDesign,
    "deepseek_v4": deepseek.V4Design,
    "axk2": TokenDesign,
    "hy_v4": hy.HyDesign,
    "hy_v4_vl": hy.HyVisionDesign,
    "longcat_flash": longcat.LongcatDesign,
    **dict.fromkeys(qwen.READERS, qwen.QwenDesign),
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
    if (reader := _READERS.get(model_type := _model_type(settings))) is None:
        raise ConfigError(
            f"we do not know how model_type {settings.get('model_type')!r} selects; "
            f"we know {', '.join(_READERS)}"
        )
    return dataclasses.replace(reader(settings), model_type=model_type)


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


def read_design(config: object) -> Design:
    config = text_settings(config)
    if (kind := _DESIGNS.get(_model_type(config))) is None:
        raise ConfigError(
            f"for a front end, model_type must be {' or '.join(_DESIGNS)}, "
            f"got {config.get('model_type')!r}"
        )
    return kind(config, describe(config))


def _model_type(config: Settings) -> str:
    return str(config.get("model_type")).removesuffix("_text")
