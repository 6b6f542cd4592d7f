"""`IndexerConfig`: the settings of a model's indexer, read from its `config.json` and checked.

An indexer setting that the front end does not follow would change which tokens are selected, so
it is refused by name, whether we have heard of it or not.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from dsa_comm.numbers import as_float
from dsa_runtime.cache.fp8 import FP8_KEYS
from dsa_runtime.errors import ConfigError
from dsa_runtime.indexer.reuse import LayerReuse
from dsa_runtime.models.families.reading import read_flag, read_size

_INTERLEAVED_ROPE = {"deepseek_v32": False, "glm_moe_dsa": True}
# How the names of indexer settings begin, in all the model families that have an indexer.
_PREFIXES = (
    *("index_", "indexer_", "compressed_indexer_", "dsa_", "candidate_"),
    *("compress_", "kv_source_", "sparse_attention_"),
)
_EPSILONS = ("index_k_norm_eps", "indexer_norm_eps")
_FOLLOWED = {
    *("index_n_heads", "index_head_dim", "index_topk", "indexer_rope_interleave", *_EPSILONS),
    *("indexer_types", "index_topk_pattern", "index_topk_freq", "index_skip_topk_offset"),
    # These say how an engine runs the layer, or in which draft steps, and not what it computes.
    *("index_k_norm_fp32", "index_wk_unquantized", "index_fused_neox_rope"),
    *("index_share_for_mtp_iteration", "dsa_mtp_cli"),
}
# The values at which other models' settings ask for just what the front end does.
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
    "index_apply_hadamard": "PagedKeyCache(hadamard=...)",
}


@dataclass(frozen=True)
class IndexerConfig:
    hidden_size: int
    query_rank: int
    heads: int
    head_size: int
    k: int
    rotated: int
    """How many values of a head RoPE turns."""
    interleaved: bool
    norm_epsilon: float
    reuse: LayerReuse

    @classmethod
    def read(cls, config: Mapping[str, Any]) -> "IndexerConfig":
        reuse = LayerReuse.from_config(config)
        if (model := config.get("model_type")) not in list(_INTERLEAVED_ROPE):
            raise ConfigError(f"model_type must be {' or '.join(_INTERLEAVED_ROPE)}, got {model!r}")
        _refuse_what_is_not_followed(config)
        if (size := read_size(config, "index_head_dim")) != FP8_KEYS.head_size:
            raise ConfigError(f"index_head_dim must be {FP8_KEYS.head_size}, got {size}")
        if (rotated := read_size(config, "qk_rope_head_dim")) % 2 or rotated > size:
            raise ConfigError(f"qk_rope_head_dim must be even and at most {size}, got {rotated}")
        return cls(
            hidden_size=read_size(config, "hidden_size"),
            query_rank=read_size(config, "q_lora_rank"),
            heads=read_size(config, "index_n_heads"),
            head_size=size,
            k=read_size(config, "index_topk"),
            rotated=rotated,
            interleaved=read_flag(config, "indexer_rope_interleave", _INTERLEAVED_ROPE[str(model)]),
            norm_epsilon=_epsilon(config),
            reuse=reuse,
        )


def _refuse_what_is_not_followed(config: Mapping[str, Any]) -> None:
    for key, value in config.items():
        if not str(key).startswith(_PREFIXES) or key in _FOLLOWED or value is None:
            continue
        if value not in _NO_EFFECT.get(key, ()):
            remedy = "remove it only if the model's indexer does not depend on it"
            if key in _SET_ELSEWHERE:
                remedy = f"remove it from the config, and pass it as {_SET_ELSEWHERE[key]}"
            raise ConfigError(f"the front end does not follow {key} ({value!r}); {remedy}")


def _epsilon(config: Mapping[str, Any]) -> float:
    for key in _EPSILONS:
        if config.get(key) is not None:
            if (epsilon := as_float(config[key])) is None or not 0 < epsilon < math.inf:
                raise ConfigError(f"{key} must be a positive number, got {config[key]!r}")
            return epsilon
    return 1e-6
