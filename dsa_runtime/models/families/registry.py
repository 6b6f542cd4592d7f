"""`describe`: from a `config.json` to its model's description, by `model_type`."""

from collections.abc import Callable, Mapping

from dsa_runtime.errors import ConfigError
from dsa_runtime.models.description import ModelDescription
from dsa_runtime.models.families import deepseek, dots, glm, hy, minimax, qwen
from dsa_runtime.models.families.reading import Settings, read_section

_READERS: dict[str, Callable[[Settings], ModelDescription]] = {
    model_type: reader
    for family in (deepseek, dots, glm, hy, minimax, qwen)
    for model_type, reader in family.READERS.items()
}


def describe(config: Settings) -> ModelDescription:
    """From the contents of a `config.json`. A multimodal model's is that of its text model."""
    if not isinstance(config, Mapping):
        raise ConfigError(
            "config must be a dict, such as a transformers config's to_dict(), "
            f"got {type(config).__name__}"
        )
    config = {**config, **read_section(config, "text_config")}
    model_type = config.get("model_type")
    if (reader := _READERS.get(str(model_type).removesuffix("_text"))) is None:
        raise ConfigError(
            f"we do not know how model_type {model_type!r} selects; we know {', '.join(_READERS)}"
        )
    return reader(config)
