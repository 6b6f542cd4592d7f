"""Random models with the attention of DeepSeek V3.2 and of GLM-5."""

import json
from pathlib import Path
from typing import Any

import tokenizers
import torch
from safetensors.torch import save_file

from bench.engines.tiny_model import CONFIG, _draw

_FP8, _BLOCK = torch.float8_e4m3fn, 128
FP8_BLOCKS = {  # as in DeepSeek's checkpoint
    "quant_method": "fp8",
    "fmt": "e4m3",
    "activation_scheme": "dynamic",
    "weight_block_size": [_BLOCK, _BLOCK],
}
_CANCELLING_WEIGHT = 4096
_BF16 = "embed_tokens", "lm_head", "weights_proj"
_BASE = CONFIG | {"num_nextn_predict_layers": 0}
MODELS: dict[str, dict[str, Any]] = {
    # vLLM has a kernel for small steps that only the real hidden size reaches.
    "v3.2": _BASE | {"hidden_size": 7168, "num_hidden_layers": 2},
    # The 32 attention heads are what each of two ranks has of the real model.
    "glm-5": {name: value for name, value in _BASE.items() if not name.startswith("rope_")}
    | {
        "architectures": ["GlmMoeDsaForCausalLM"],
        "model_type": "glm_moe_dsa",
        "hidden_size": 6144,
        "num_attention_heads": 32,
        "num_key_value_heads": 32,
        "q_lora_rank": 2048,
        "qk_nope_head_dim": 192,
        "v_head_dim": 256,
        "index_n_heads": 32,
        "indexer_types": ["full", "shared", "full"],
        "index_topk_pattern": "FSF",
        "mlp_layer_types": ["dense"] * 3,
        "rope_interleave": True,
        "indexer_rope_interleave": True,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1000000},
    },
}
# Sixteen heads are what each of four ranks has, and SGLang has a projection kernel for that shape.
# The small hidden size spares two ranks on one GPU most of their slow traffic.
MODELS["glm-5-narrow"] = MODELS["glm-5"] | {
    "hidden_size": 1024,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
}
MODELS["v3.2-fp8-experts"] = MODELS["v3.2"] | {
    "quantization_config": FP8_BLOCKS,
    "first_k_dense_replace": 0,
}


def write_model(name: str, folder: Path, **changes: Any) -> Path:
    """Write a config, a tokenizer and about 0.5 GB of weights a layer, the same each time."""
    config, generator = MODELS[name] | changes, torch.Generator().manual_seed(0)
    table = config["vocab_size"], config["hidden_size"]
    shapes = {"model.embed_tokens": table, "model.norm": table[1:], "lm_head": table}
    for layer, kind in enumerate(
        config.get("index_topk_pattern", "F" * config["num_hidden_layers"])
    ):
        own = _layer_shapes(config) | _mlp_shapes(config, layer)
        own |= _indexer_shapes(config) if kind == "F" else {}
        shapes |= {f"model.layers.{layer}.{part}": shape for part, shape in own.items()}
    weights = {}
    for part, shape in shapes.items():
        weights[f"{part}.weight"] = drawn = _draw(part, shape, generator)
        if part.endswith("k_norm"):
            weights[f"{part}.bias"] = torch.zeros_like(drawn)
        elif part.endswith("mlp.gate"):
            weights[f"{part}.e_score_correction_bias"] = torch.zeros(len(drawn))
        elif "quantization_config" in config and len(shape) == 2 and not part.endswith(_BF16):
            scale = float(drawn.abs().max()) / torch.finfo(_FP8).max
            blocks = [-(-size // _BLOCK) for size in shape]
            weights[f"{part}.weight"] = drawn.float().div_(scale).to(_FP8)
            weights[f"{part}.weight_scale_inv"] = torch.full(blocks, scale)
    _magnify_rounding(weights)
    folder.mkdir(parents=True, exist_ok=True)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    _write_tokenizer(folder, config["vocab_size"])
    (folder / "config.json").write_text(json.dumps(config, indent=1))
    return folder


def _magnify_rounding(weights: dict[str, torch.Tensor]) -> None:
    """Make the first layer's head weights show the order in which their product was summed.

    Two channels of every embedding become equal, and get huge weights that cancel. Otherwise
    another order would change only a float32's last bits, and seldom a selection.
    """
    embeddings = weights["model.embed_tokens.weight"]
    projection = weights["model.layers.0.self_attn.indexer.weights_proj.weight"]
    embeddings[:, -1] = embeddings[:, 0]
    projection[:, 0], projection[:, -1] = _CANCELLING_WEIGHT, -_CANCELLING_WEIGHT


def _write_tokenizer(folder: Path, size: int) -> None:
    """Each character is a token."""
    vocabulary = {chr(token): token for token in range(size)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    tokenizer.decoder = tokenizers.decoders.Fuse()
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": chr(1)}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def _mlp_shapes(config: dict[str, Any], layer: int) -> dict[str, tuple[int, ...]]:
    hidden, experts = config["hidden_size"], config["n_routed_experts"]
    shapes: dict[str, tuple[int, ...]] = {}
    names, size = ["mlp"], config["intermediate_size"]
    if layer >= config["first_k_dense_replace"]:
        names = ["mlp.shared_experts", *(f"mlp.experts.{each}" for each in range(experts))]
        shapes["mlp.gate"], size = (experts, hidden), config["moe_intermediate_size"]
    for name in names:
        shapes |= {f"{name}.{part}_proj": (size, hidden) for part in ("gate", "up")}
        shapes[f"{name}.down_proj"] = hidden, size
    return shapes


def _layer_shapes(config: dict[str, Any]) -> dict[str, tuple[int, ...]]:
    hidden, heads = config["hidden_size"], config["num_attention_heads"]
    rank, latent = config["q_lora_rank"], config["kv_lora_rank"]
    nope, rope, value = (config[f"{each}_head_dim"] for each in ("qk_nope", "qk_rope", "v"))
    return {
        "input_layernorm": (hidden,),
        "self_attn.q_a_proj": (rank, hidden),
        "self_attn.q_a_layernorm": (rank,),
        "self_attn.q_b_proj": (heads * (nope + rope), rank),
        "self_attn.kv_a_proj_with_mqa": (latent + rope, hidden),
        "self_attn.kv_a_layernorm": (latent,),
        "self_attn.kv_b_proj": (heads * (nope + value), latent),
        "self_attn.o_proj": (hidden, heads * value),
        "post_attention_layernorm": (hidden,),
    }


def _indexer_shapes(config: dict[str, Any]) -> dict[str, tuple[int, ...]]:
    hidden, heads, size = config["hidden_size"], config["index_n_heads"], config["index_head_dim"]
    return {
        "self_attn.indexer.wq_b": (heads * size, config["q_lora_rank"]),
        "self_attn.indexer.wk": (size, hidden),
        "self_attn.indexer.k_norm": (size,),
        "self_attn.indexer.weights_proj": (heads, hidden),
    }
