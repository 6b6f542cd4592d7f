"""A small random model of each kind that needs transformers 5.27, with its multimodal wrapper."""

from copy import deepcopy

import pytest
import torch

K, GROUP, LAYERS = 3, 4, 4
IMAGE, IMAGE_START, IMAGE_END = 120, 121, 122
_INDEXED, _LINEAR, _SPARSE = "indexed_attention", "linear_attention", "compressed_sparse_attention"

_COMMON = {
    **{"vocab_size": 128, "hidden_size": 32, "num_hidden_layers": LAYERS, "initializer_range": 0.2},
    **{"num_attention_heads": 2, "num_key_value_heads": 2, "intermediate_size": 32},
    **{"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None},
}
_EXPERTS = {"moe_intermediate_size": 16, "n_routed_experts": 2, "num_experts_per_tok": 2}
# A score is exactly zero, and may tie, only if every head's ReLU is.
_INDEXER = {"index_n_heads": 32, "index_head_dim": 16, "index_topk": K}
_LATENT = {
    **_EXPERTS,
    **_INDEXER,
    **{"kv_lora_rank": 16, "v_head_dim": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8},
    "mlp_layer_types": ["dense"] * LAYERS,
}
_ROPE = {"rope_type": "default", "rope_theta": 1e4}
_QWEN = {
    **{"head_dim": 16, "hc_count": 2, "hc_lowrank": 8, "linear_key_head_dim": 8},
    **{"linear_value_head_dim": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 2},
    **{"indexer_n_heads": 32, "indexer_kv_heads": 1, "indexer_head_dim": 16},
    **{"indexer_budget": K * GROUP, "indexer_compress_ratio": GROUP},
    "layer_types": [_LINEAR, _INDEXED, _INDEXED, _INDEXED],
    "rope_parameters": _ROPE | {"partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]},
}
_QWEN_MOE = _QWEN | {
    **{"num_experts": 2, "num_experts_per_tok": 2},
    **{"moe_intermediate_size": 16, "shared_expert_intermediate_size": 16},
}
_TEXT = {
    "deepseek_v4": {
        **_EXPERTS,
        **_INDEXER,
        **{"num_key_value_heads": 1, "head_dim": 16, "partial_rotary_factor": 0.5},
        **{"q_lora_rank": 16, "o_groups": 2, "o_lora_rank": 8, "sliding_window": 4},
        **{"hc_mult": 2, "hc_sinkhorn_iters": 2, "mlp_layer_types": ["moe"] * LAYERS},
        **{"intermediate_size": 16},
        "layer_types": ["sliding_attention", _SPARSE, "heavily_compressed_attention", _SPARSE],
        "compress_rates": {_SPARSE: GROUP, "heavily_compressed_attention": 8},
    },
    "glm5_next": {
        **_LATENT,
        **{"q_lora_rank": 16, "qk_rope_head_dim": 0, "index_topk": K * GROUP, "index_kpool": GROUP},
        **{"linear_head_dim": 8, "linear_num_heads": 2, "hc_mult": 2, "hc_sinkhorn_iters": 2},
        "layer_types": [_INDEXED, _INDEXED, _LINEAR, _INDEXED],
        "indexer_types": ["full", "shared", "shared", "full"],
    },
    "qwen4": _QWEN,
    "qwen4_moe": _QWEN_MOE,
    "qwen4_exp": _QWEN_MOE,
    "dots3_note": {
        **_LATENT,
        **{"q_lora_rank": 16, "head_dim": 16, "sliding_window": 4, "swa_head_dim": 16},
        **{"swa_num_attention_heads": 2, "swa_num_key_value_heads": 2, "swa_q_lora_rank": 16},
        **{"swa_kv_lora_rank": 16, "swa_qk_nope_head_dim": 8, "swa_v_head_dim": 16},
        "layer_types": [_INDEXED, "sliding_attention", _INDEXED, "sliding_attention"],
    },
    "mistral_large4": {
        **_LATENT,
        **{"rope_parameters": _ROPE, "kv_source_layers": [0, 0, 0, 3]},
        "indexer_types": ["full", "shared", "full", "full"],
    },
    "hy_v4_vl": {
        **_LATENT,
        **{"q_lora_rank": 16, "hc_mult": 2},
        "rope_parameters": _ROPE | {"mrope_section": [2, 1, 1]},
    },
    "minimax_m3_vl": {
        **{"head_dim": 16, "rotary_dim": 8, "dense_intermediate_size": 32},
        **{"index_n_heads": 2, "index_head_dim": 16, "index_block_size": GROUP},
        **{"index_topk_blocks": K, "mlp_layer_types": ["dense"] * LAYERS},
        "layer_types": ["full_attention", _INDEXED, _INDEXED, _INDEXED],
    },
}
SOURCES = {
    "deepseek_v4": [None, 1, None, 3],
    "glm5_next": [0, 0, None, 3],
    **dict.fromkeys(["qwen4", "qwen4_moe", "qwen4_exp", "minimax_m3_vl"], (None, 1, 2, 3)),
    "dots3_note": [0, None, 2, None],
    "mistral_large4": [0, 0, 2, 3],
    "hy_v4_vl": [0, 1, 1, 1],
}
"""For each layer, the one that selects for it."""

_TOWER = {"hidden_size": 16, "intermediate_size": 16, "patch_size": 2}
_QWEN_TOWER = _TOWER | {"depth": 1, "num_heads": 2, "out_hidden_size": 32, "temporal_patch_size": 1}
_PLAIN_TOWER = _TOWER | {"num_hidden_layers": 1, "num_attention_heads": 2}
_QWEN_WRAPPER = {"vision_config": _QWEN_TOWER, "vision_start_token_id": IMAGE_START}
_WRAPPERS = {
    "glm5_next": {
        "vision_config": _QWEN_TOWER | {"projection_intermediate_size": 16},
        **{"image_start_token_id": IMAGE_START, "image_end_token_id": IMAGE_END},
    },
    **dict.fromkeys(["qwen4", "qwen4_moe", "qwen4_exp"], _QWEN_WRAPPER),
    "dots3_note": {
        "vision_config": _PLAIN_TOWER
        | {"mlp_layer_types": ["dense"], "adapter_in_dim": 16, "adapter_out_dim": 32},
        "audio_config": {
            **{"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1},
            **{"num_attention_heads": 2, "downsample_hidden_size": 4, "feature_size": 8},
            **{"adapter_input_size": 16, "adapter_out_dim": 32},
        },
    },
    "mistral_large4": {"vision_config": _PLAIN_TOWER | {"model_type": "pixtral", "head_dim": 8}},
    "hy_v4_vl": {"vision_config": _PLAIN_TOWER | {"out_hidden_size": 32, "max_image_size": 16}},
    "minimax_m3_vl": {
        "vision_config": _PLAIN_TOWER | {"temporal_patch_size": 1},
        "projector_hidden_size": 16,
    },
}


def small_config(kind, **changes):
    transformers = pytest.importorskip("transformers", minversion="5.27")
    settings = _COMMON | _TEXT[kind] | changes
    if kind in _WRAPPERS:
        settings = _WRAPPERS[kind] | {"text_config": settings, "image_token_id": IMAGE}
    return transformers.AutoConfig.for_model(kind, **deepcopy(settings))


def small_model(kind, attention="eager", **changes):
    config = small_config(kind, **changes)
    transformers = pytest.importorskip("transformers")
    auto = "AutoModelForImageTextToText" if kind in _WRAPPERS else "AutoModelForCausalLM"
    torch.manual_seed(0)
    return getattr(transformers, auto).from_config(config, attn_implementation=attention).eval()


def with_image(kind, before, after):
    """The inputs for one image of 4 x 4 patches, between two runs of text."""
    count = 6 if kind == "hy_v4_vl" else 4  # it ends each row of the image with a token
    ids = torch.cat([before, torch.tensor([IMAGE_START, *[IMAGE] * count, IMAGE_END]), after])[None]
    pixels = torch.randn(16, 12, generator=torch.Generator().manual_seed(0))
    if kind == "mistral_large4":
        image = {"pixel_values": pixels.view(1, 3, 8, 8), "image_sizes": torch.tensor([[8, 8]])}
    else:
        image = {"pixel_values": pixels, "image_grid_thw": torch.tensor([[1, 4, 4]])}
    if kind.startswith(("qwen", "hy")):
        image["mm_token_type_ids"] = ids.eq(IMAGE).int()
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids), **image}
