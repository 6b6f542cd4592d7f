"""MiniMax M3: each head selects blocks of tokens, and always the newest ones."""

from dsa_runtime.cache.grouping import Expansion
from dsa_runtime.config.config_json import Settings, read_count, read_section, read_size
from dsa_runtime.models.description import EngineArithmetics, ModelDescription
from dsa_runtime.models.families.reading import layers_other_than
from dsa_runtime.reuse import LayerReuse

# The names in a checkpoint's `sparse_attention_config`, and transformers' for the same.
_RENAMED = {
    "sparse_num_index_heads": "index_n_heads",
    "sparse_index_dim": "index_head_dim",
    "sparse_block_size": "index_block_size",
    "sparse_topk_blocks": "index_topk_blocks",
    "sparse_local_block": "index_local_blocks",
}


def read(config: Settings) -> ModelDescription:
    sparse = read_section(config, "sparse_attention_config")
    config = {**config, **{new: sparse[old] for old, new in _RENAMED.items() if old in sparse}}
    if config.get("layer_types") is None and sparse:
        unindexed = layers_other_than(sparse, "sparse_attention_freq", [1])
    else:
        unindexed = layers_other_than(config, "layer_types", ["indexed_attention"])
    return ModelDescription(
        heads=read_size(config, "index_n_heads"),
        head_size=read_size(config, "index_head_dim"),
        k=read_size(config, "index_topk_blocks"),
        reuse=LayerReuse.from_config(config),
        engines=EngineArithmetics("bf16", "bf16"),
        tokens_per_key=read_size(config, "index_block_size"),
        sees_unfinished=True,
        keep_first=read_count(sparse, "sparse_init_block"),
        keep_last=read_count(config, "index_local_blocks", default=1),
        expansion=Expansion.GROUPS,
        by_head=True,
        unindexed=unindexed,
    )
