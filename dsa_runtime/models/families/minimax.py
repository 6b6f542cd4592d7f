"""MiniMax M3: each head selects blocks of tokens, and always the newest ones."""

from dsa_runtime.cache.grouping import Expansion
from dsa_runtime.config.config_json import (
    Settings,
    check_entries,
    read_count,
    read_list,
    read_section,
    read_size,
    without_nulls,
)
from dsa_runtime.models.description import EngineArithmetics, ModelDescription
from dsa_runtime.models.families.reading import FULL, INDEXED, read_layers, read_unindexed_or
from dsa_runtime.reuse import LayerReuse

_IS_SPARSE = "sparse_attention_freq"  # despite its name, a 0 or 1 for each layer


def read(config: Settings) -> ModelDescription:
    """A checkpoint has `sparse_attention_config`, which transformers saves under other names."""
    sparse, dense = without_nulls(read_section(config, "sparse_attention_config")), None
    if _IS_SPARSE in sparse:
        flags = read_list(sparse, _IS_SPARSE, len(read_layers(config)))
        check_entries(_IS_SPARSE, flags, (0, 1))
        dense = [layer for layer, is_sparse in enumerate(flags) if not is_sparse]

    def either(original: str, saved: str) -> tuple[Settings, str]:
        return (sparse, original) if original in sparse else (config, saved)

    return ModelDescription(
        heads=read_size(*either("sparse_num_index_heads", "index_n_heads")),
        head_size=read_size(*either("sparse_index_dim", "index_head_dim")),
        k=read_size(*either("sparse_topk_blocks", "index_topk_blocks")),
        reuse=LayerReuse.from_config(config),
        engines=EngineArithmetics("bf16", "bf16"),
        tokens_per_key=read_size(*either("sparse_block_size", "index_block_size")),
        sees_unfinished=True,
        keep_first=read_count(sparse, "sparse_init_block"),
        keep_last=read_count(*either("sparse_local_block", "index_local_blocks"), default=1),
        expansion=Expansion.GROUPS,
        by_head=True,
        unindexed=read_unindexed_or(config, [INDEXED], [FULL], _IS_SPARSE, dense),
    )
