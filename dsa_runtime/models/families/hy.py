"""HY4 and HY4-VL, where most layers reuse a selection of tokens, and HY4-Flash, which pools."""

from typing import Any

from dsa_runtime.cache.grouping import Expansion
from dsa_runtime.config.config_json import Settings, read_flag, read_size
from dsa_runtime.errors import ConfigError
from dsa_runtime.models.description import EngineArithmetics, ModelDescription
from dsa_runtime.models.families.reading import (
    FULL,
    INDEXED,
    SLIDING,
    read_token_model,
    read_unindexed,
)
from dsa_runtime.models.rope import rope_parameters
from dsa_runtime.models.token_keys import TokenArchitecture
from dsa_runtime.reuse import LayerReuse

_FLASH_FLAGS = {
    "use_compressed_indexer": True,
    "compressed_indexer_skip_fine_select": True,
    "compressed_indexer_reuse_fine_indexer": False,
}


def read(config: Settings) -> ModelDescription:
    """vLLM runs a full-attention layer without an indexer. SGLang refuses such a layer."""
    unindexed = read_unindexed(config, [INDEXED], [FULL], default=())
    return read_token_model(config, interleaved=True, vllm="vllm-hy4", unindexed=unindexed)


def read_flash(config: Settings) -> ModelDescription:
    """`group_topk` includes the pooled key of the row's own token, which is never scored."""
    for key, usual in _FLASH_FLAGS.items():
        if read_flag(config, key, usual) != usual:
            raise ConfigError(f"we do not know how HY4-Flash selects with {key}={not usual}")
    if (groups := read_size(config, "compressed_indexer_group_topk")) < 2:
        raise ConfigError(f"compressed_indexer_group_topk must be at least 2, got {groups}")
    return ModelDescription(
        heads=read_size(config, "compressed_indexer_num_attention_heads"),
        head_size=read_size(config, "compressed_indexer_head_dim", default=128),
        k=groups - 1,
        engines=EngineArithmetics("hy4-flash", "hy4-flash"),
        reuse=LayerReuse.from_config(config),
        tokens_per_key=read_size(config, "compressed_indexer_compress_ratio"),
        sees_own_group=False,
        expansion=Expansion.GROUPS_AND_TAIL,
        unindexed=read_unindexed(config, [INDEXED], [SLIDING], default=()),
    )


class HyArchitecture(TokenArchitecture):
    interleaved = rotates_last = True
    epsilons = (*TokenArchitecture.epsilons, "rms_norm_eps")


class HyVisionArchitecture(HyArchitecture):
    position_axes = 3

    def _rope_parameters(self) -> dict[str, Any]:
        return rope_parameters(self.config, sections=[12, 10, 10])
