"""Refuses the indexer settings that a front end does not implement.

Ignoring such a setting could change which tokens are selected. It is therefore refused by name,
even if we have never seen it.
"""

from collections.abc import Collection

from dsa_runtime.config.config_json import Settings, without_nulls
from dsa_runtime.errors import ConfigError

# How the names of indexer settings begin, in all the model families that have an indexer.
_PREFIXES = (
    *("index_", "indexer_", "compressed_indexer_", "dsa_", "candidate_"),
    *("compress_", "kv_source_", "sparse_attention_"),
)
_ALWAYS_SUPPORTED = {
    *("indexer_types", "index_topk_pattern", "index_topk_freq", "index_skip_topk_offset"),
    # These say how an engine runs the layer, or in which draft steps, and not what it computes.
    *("index_k_norm_fp32", "index_wk_unquantized", "index_fused_neox_rope"),
    *("index_share_for_mtp_iteration", "dsa_mtp_cli"),
}
# Other families' settings, and the values at which they change nothing.
_NO_EFFECT = {
    "index_k_norm_type": ("layer", "layernorm"),
    "index_init_tokens": (0,),
    "index_local_tokens": (0,),
    "index_kpool": (1,),
    "index_bf16_head_gate": (False,),
    "indexer_ssmax_scaling": (False,),
}
_SET_ELSEWHERE = {
    "index_init_tokens": "Indexer(keep_first=...)",
    "index_local_tokens": "Indexer(keep_last=...)",
}


def refuse_unsupported(config: Settings, supported: Collection[str]) -> None:
    for key, value in without_nulls(config).items():
        if not str(key).startswith(_PREFIXES) or key in _ALWAYS_SUPPORTED or key in supported:
            continue
        if value not in _NO_EFFECT.get(key, ()):
            remedy = "remove it only if the model's indexer does not depend on it"
            if key in _SET_ELSEWHERE:
                remedy = f"remove it from the config, and pass it as {_SET_ELSEWHERE[key]}"
            raise ConfigError(f"the front end does not support {key} ({value!r}); {remedy}")
