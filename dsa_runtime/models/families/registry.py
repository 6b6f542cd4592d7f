"""From a `config.json` to its model's description and its front end's design, by `model_type`."""

from collections.abc import Callable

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


def describe(config: Settings) -> ModelDescription:
    """From the contents of a `config.json`. A multimodal model's is that of its text model."""
    config = text_settings(config)
    if (reader := _READERS.get(_model_type(config))) is None:
        raise ConfigError(
            f"we do not know how model_type {config.get('model_type')!r} selects; "
            f"we know {', '.join(_READERS)}"
        )
    return reader(config)


def read_design(config: Settings) -> Design:
    config = text_settings(config)
    if (kind := _DESIGNS.get(_model_type(config))) is None:
        raise ConfigError(
            f"for a front end, model_type must be {' or '.join(_DESIGNS)}, "
            f"got {config.get('model_type')!r}"
        )
    return kind(config, describe(config))


def _model_type(config: Settings) -> str:
    return str(config.get("model_type")).removesuffix("_text")
