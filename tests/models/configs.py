"""A small `config.json` for each model with a front end, as checkpoints spell it."""

import torch

from dsa_runtime import IndexerFrontEnd
from tests.indexer.cases import normal

HIDDEN, RANK = 24, 16
YARN = {"type": "yarn", "factor": 16, "original_max_position_embeddings": 64}
_ANY = {"hidden_size": HIDDEN, "num_hidden_layers": 4, "rms_norm_eps": 1e-2}
_DSA = _ANY | {"q_lora_rank": RANK, "index_n_heads": 8, "index_head_dim": 128, "index_topk": 8}
_TOKENS = _DSA | {"qk_rope_head_dim": 64, "rope_theta": 5000}
_QWEN = _ANY | {
    **{"head_dim": 256, "full_attention_interval": 2, "indexer_n_heads": 4, "indexer_kv_heads": 1},
    **{"indexer_head_dim": 256, "indexer_budget": 12, "indexer_compress_ratio": 4},
    "rope_parameters": {
        **{"rope_type": "default", "rope_theta": 1e3, "partial_rotary_factor": 0.25},
        **{"mrope_section": [14, 10, 8], "mrope_interleaved": True},
    },
}
_TEXT = {
    "axk2": _TOKENS,
    "hy_v4": _TOKENS | {"indexer_types": ["full"] * 4},
    "hy_v4_vl": _TOKENS | {"indexer_types": ["full"] * 4},
    "longcat_flash": _TOKENS
    | {"num_layers": 2, "cli_factor": 1, "index_k_norm_type": "rms"}
    | {"index_init_tokens": 2, "index_local_tokens": 3},
    "deepseek_v4": _TOKENS
    | {"head_dim": 512, "compress_ratios": [0, 4, 128, 4], "compress_rope_theta": 900}
    | {"rope_scaling": YARN, "max_position_embeddings": 1024},
    "glm5_next": _DSA
    | {"qk_rope_head_dim": 0, "index_topk": 9, "index_kpool": 3, "index_kpool_compress": True}
    | {"layer_types": ["linear_attention", "full_attention"] * 2},
    "qwen4": _QWEN,
    "qwen4_moe": _QWEN,
    "qwen4_exp": _QWEN | {"indexer_head_dim": 128},
}
MULTIMODAL = ("hy_v4_vl", "glm5_next", "qwen4", "qwen4_moe", "qwen4_exp")
POOLING = ("deepseek_v4", "glm5_next", "qwen4", "qwen4_exp")
KINDS = list(_TEXT)


def config_of(kind, **changes):
    settings = _TEXT[kind] | changes
    if kind in MULTIMODAL:
        return {"model_type": kind, "text_config": settings | {"model_type": f"{kind}_text"}}
    return settings | {"model_type": kind}


def on_a_grid(seed, *shape):
    """Random values whose products add up exactly in float32, and so in any order."""
    return normal(seed, *shape, dtype=torch.float32).mul(4).round().div(16)


def randomise(module):
    for seed, parameter in enumerate(module.parameters()):
        parameter.data = on_a_grid(seed, *parameter.shape).to(parameter)
    return module.requires_grad_(False)


def random_front_end(kind, **changes):
    return randomise(IndexerFrontEnd(config_of(kind, **changes)))


def tokens(kind, count, seed=0, device="cpu"):
    """The hidden states, low-rank queries and positions of one sequence."""
    hidden, q_lora = (on_a_grid(seed + 100 + n, count, n).to(device) for n in (HIDDEN, RANK))
    return hidden, None if kind.startswith("qwen") else q_lora, torch.arange(count, device=device)


def plain_scores(front, inputs):
    """float32 `[tokens, keys]`, before quantising; -inf where a row does not see a key."""
    queries, keys, weights = front(*inputs)
    keys = front.pool(keys)
    scores = torch.einsum("th,ths->ts", weights, (queries.float() @ keys.float().T).relu())
    seen = front.description.keys_seen(torch.arange(len(queries)) + 1)
    return scores.masked_fill(torch.arange(len(keys)) >= seen[:, None], -torch.inf)
