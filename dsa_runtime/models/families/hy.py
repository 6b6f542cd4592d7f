"""HY4 and HY4-VL, where most layers reuse a selection of tokens, and HY4-Flash, which pools."""

from typing import Any

from dsa_runtime.cache.grouping import Expansion
from dsa_runtime.config.config_json import Settings, read_flag, read_size
from dsa_runtime.errors import ConfigError
from dsa_runtime.models.description import EngineArithmetics, ModelDescription
from dsa_runtime.models.families.reading import INDEXED, layers_other_than, read_token_model
from dsa_runtime.models.rope import rope_parameters
from dsa_runtime.models.token_keys import TokenArchitecture
from dsa_runtime.reuse import LayerReuse

# A config without a schedule means that layers 0, 1, 5, 9 and so on select.
_SCHEDULE = {"index_topk_freq": 4, "index_skip_topk_offset": 2}
_FLASH_FLAGS = {
    "use_compressed_indexer": True,
    "compressed_indexer_skip_fine_select": True,
    "compressed_indexer_reuse_fine_indexer": False,
}


def read(config: Settings) -> ModelDescription:
    return read_token_model({**_SCHEDULE, **config}, interleaved=True, vllm="vllm-hy4")


def read_flash(config: Settings) -> ModelDescription:
    """`group_topk` includes the pooled key of the row's own token, which is never scored."""
    for key, usual in _FLASH_FLAGS.items():
        if read_flag(config, key, usual) != usual:
            raise ConfigError(f"we do not know how HY4-Flash selects with {key}={not usual}")
    if (groups := read_size(config, "compressed_indexer_group_topk")) < 2:
        raise ConfigError(f"compressed_indexer_group_topk must be at least 2, got {groups}")
    kinds = (*INDEXED, "sparse", "sparse_attention")
    return ModelDescription(
        heads=read_size(config, "compressed_indexer_num_attention_heads"),
        head_size=read_size(config, "compressed_indexer_head_dim", default=128),
        k=groups - 1,
        engines=EngineArithmetics("hy4-flash", "hy4-flash"),
        reuse=LayerReuse(layers=read_size(config, "num_hidden_layers")),
        tokens_per_key=read_size(config, "compressed_indexer_compress_ratio"),
        sees_own_group=False,
        expansion=Expansion.GROUPS_AND_TAIL,
        unindexed=layers_other_than({"layer_types": [], **config}, "layer_types", kinds),
    )


class HyArchitecture(TokenArchitecture):
    interleaved = rotates_last = True
    epsilons = (*TokenArchitecture.epsilons, "rms_norm_eps")


class HyVisionArchitecture(HyArchitecture):
    position_axes = 3

    def _rope_parameters(self) -> dict[str, Any]:
        return rope_parameters(self.config, sections=[12, 10, 10])
