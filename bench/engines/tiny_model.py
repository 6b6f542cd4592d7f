"""A random DeepSeek V3.2: three dense layers and a draft layer, with the real attention's sizes."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

LAYERS, VOCABULARY = 3, 4096
LAYER_TOKEN_BYTES = 576 * 2 + 132
"""A token in one layer's cache: the attention's bf16 entry, and the indexer's key and scale."""
_HIDDEN, _HEADS, _QUERY_RANK, _LATENT, _MLP, _INDEX_HEADS = 4096, 128, 1536, 512, 2048, 64

CONFIG: dict[str, Any] = {
    "architectures": ["DeepseekV32ForCausalLM"],
    "model_type": "deepseek_v32",
    "torch_dtype": "bfloat16",
    "vocab_size": VOCABULARY,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "tie_word_embeddings": False,
    "hidden_size": _HIDDEN,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "intermediate_size": _MLP,
    "num_hidden_layers": LAYERS,
    "num_nextn_predict_layers": 1,
    # The engines read the experts' settings, though no layer has any.
    "first_k_dense_replace": LAYERS + 1,
    "moe_layer_freq": 1,
    "moe_intermediate_size": 256,
    "n_routed_experts": 8,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "n_group": 1,
    "topk_group": 1,
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
    "attention_bias": False,
    "num_attention_heads": _HEADS,
    "num_key_value_heads": _HEADS,
    "q_lora_rank": _QUERY_RANK,
    "kv_lora_rank": _LATENT,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "index_n_heads": _INDEX_HEADS,
    "index_head_dim": 128,
    "index_topk": 2048,
    "max_position_embeddings": 163840,
    "rope_theta": 10000,
    "rope_scaling": {
        "type": "yarn",
        "factor": 40.0,
        "original_max_position_embeddings": 4096,
        "beta_fast": 32.0,
        "beta_slow": 1.0,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
    },
}

_LAYER_SHAPES = {
    "input_layernorm": (_HIDDEN,),
    "self_attn.q_a_proj": (_QUERY_RANK, _HIDDEN),
    "self_attn.q_a_layernorm": (_QUERY_RANK,),
    "self_attn.q_b_proj": (_HEADS * 192, _QUERY_RANK),
    "self_attn.kv_a_proj_with_mqa": (_LATENT + 64, _HIDDEN),
    "self_attn.kv_a_layernorm": (_LATENT,),
    "self_attn.kv_b_proj": (_HEADS * 256, _LATENT),
    "self_attn.o_proj": (_HIDDEN, _HEADS * 128),
    "self_attn.indexer.wq_b": (_INDEX_HEADS * 128, _QUERY_RANK),
    "self_attn.indexer.wk": (128, _HIDDEN),
    "self_attn.indexer.k_norm": (128,),
    "self_attn.indexer.weights_proj": (_INDEX_HEADS, _HIDDEN),
    "post_attention_layernorm": (_HIDDEN,),
    "mlp.gate_proj": (_MLP, _HIDDEN),
    "mlp.up_proj": (_MLP, _HIDDEN),
    "mlp.down_proj": (_HIDDEN, _MLP),
}
_DRAFT_SHAPES = {
    "embed_tokens": (VOCABULARY, _HIDDEN),
    "enorm": (_HIDDEN,),
    "hnorm": (_HIDDEN,),
    "eh_proj": (_HIDDEN, 2 * _HIDDEN),
    "shared_head.norm": (_HIDDEN,),
    "shared_head.head": (VOCABULARY, _HIDDEN),
}
# Attention averages 2,048 random values, so without a gain it would hardly touch the text.
_GAINS = {"o_proj": 4.0, "lm_head": 3.0, "embed_tokens": _HIDDEN**0.5}


def write_model(folder: Path) -> Path:
    """Write `config.json` and 1.5 GB of weights, the same each time."""
    shapes: dict[str, tuple[int, ...]] = {
        "model.embed_tokens": (VOCABULARY, _HIDDEN),
        "model.norm": (_HIDDEN,),
        "lm_head": (VOCABULARY, _HIDDEN),
    }
    for layer, own in enumerate([_LAYER_SHAPES] * LAYERS + [_LAYER_SHAPES | _DRAFT_SHAPES]):
        shapes |= {f"model.layers.{layer}.{name}": shape for name, shape in own.items()}
    generator = torch.Generator().manual_seed(0)
    weights = {f"{name}.weight": _draw(name, shape, generator) for name, shape in shapes.items()}
    for name in shapes:
        if name.endswith("k_norm"):
            weights[f"{name}.bias"] = torch.zeros(shapes[name], dtype=torch.bfloat16)
    folder.mkdir(parents=True, exist_ok=True)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(CONFIG, indent=1))
    return folder


def prompt(seed: int, tokens: int) -> list[int]:
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(2, VOCABULARY, (tokens,), generator=generator).tolist()


def _draw(name: str, shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
    if len(shape) == 1:
        return torch.ones(shape, dtype=torch.bfloat16)
    gain = _GAINS.get(name.rpartition(".")[2], 1.0) / shape[1] ** 0.5
    return torch.randn(shape, generator=generator).mul_(gain).bfloat16()
