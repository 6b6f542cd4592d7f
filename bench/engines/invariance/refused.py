"""DeepSeek V4 and GLM-5.3-Flash, which the plug-in refuses, and how to try them in SGLang."""

import json
import os
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from bench.engines.invariance.models import FP8_BLOCKS
from bench.engines.tiny_model import CONFIG
from dsa_runtime.adapters.engines import invariance as admission
from dsa_runtime.adapters.finding import find
from dsa_runtime.adapters.sglang import invariance

_BOTH = {
    name: CONFIG[name] for name in ("torch_dtype", "vocab_size", "bos_token_id", "eos_token_id")
}
_BOTH |= {"n_routed_experts": 16, "moe_intermediate_size": 256, "num_nextn_predict_layers": 0}
# Attention has its real sizes, and each model has one layer of each kind.
REFUSED: dict[str, dict[str, Any]] = {
    "v4": _BOTH
    | {
        "architectures": ["DeepseekV4ForCausalLM"],
        "model_type": "deepseek_v4",
        "num_hidden_layers": 3,
        "compress_ratios": [0, 4, 128],
        "compress_rope_theta": 160000,
        "hidden_size": 4096,
        "num_attention_heads": 64,
        "num_key_value_heads": 1,
        "head_dim": 512,
        "qk_rope_head_dim": 64,
        "q_lora_rank": 1024,
        "o_lora_rank": 1024,
        "o_groups": 8,
        "index_n_heads": 64,
        "index_head_dim": 128,
        "index_topk": 512,
        "hc_mult": 4,
        "hc_sinkhorn_iters": 20,
        "hc_eps": 1e-6,
        "num_experts_per_tok": 6,
        "scoring_func": "sqrtsoftplus",
        "topk_method": "noaux_tc",
        "swiglu_limit": 10.0,
        "sliding_window": 128,
        "num_hash_layers": 0,
        "rope_scaling": CONFIG["rope_scaling"],
        "max_position_embeddings": CONFIG["max_position_embeddings"],
        "quantization_config": FP8_BLOCKS | {"scale_fmt": "ue8m0"},
    },
    "glm-5.3-flash": _BOTH
    | {
        "architectures": ["Glm5NextForConditionalGeneration"],
        "model_type": "glm5_next",
        "language_only": True,
        "vision_config": {"swiglu_limit": 10.0},
        "num_hidden_layers": 2,
        "layer_types": ["linear_attention", "full_attention"],
        "intermediate_size": 2048,
        "mhc": True,
        "index_head_dim": 128,
        "index_n_heads": 32,
        "index_topk": 2048,
        "index_kpool": 4,
        "index_kpool_compress": True,
        "index_kpool_always_select_tail": True,
    },
}
FLAGS = {"load_format": "dummy", "disable_multimodal": True}


def write_config(name: str, folder: Path) -> Path:
    """There are no weights, because SGLang draws them as it starts."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(REFUSED[name], indent=1))
    return folder


def lift_refusal(name: str) -> None:
    """Admit the model, and apply those of the fixed choices that its layers reach."""
    for module in (admission, invariance):
        mock.patch.object(module, "ARCHITECTURES", REFUSED[name]["architectures"]).start()
    for method in ("refuse", "report"):
        mock.patch.object(admission.Admission, method).start()
    # SGLang's FlashMLA path does not take GLM-5.3-Flash's selections, and would turn to `fa3`.
    mock.patch.dict(invariance.KERNELS, bfloat16="tilelang").start()
    os.environ["SGLANG_DSV4_FP4_EXPERTS"] = "0"  # V4's experts are in FP8 here
    for allowed in map(find, invariance.ALLOWED_BACKENDS):
        allowed.append("dsv4")
    mock.patch("sglang.srt.model_loader.loader.initialize_dummy_weights", _draw_weights).start()


def _draw_weights(model: torch.nn.Module) -> None:
    """SGLang's own dummy weights are so small that they would hide a difference."""
    torch.manual_seed(0)
    for name, weight in model.named_parameters():
        if name.endswith(("scale_inv", "norm.weight", "scale")):
            weight.data.fill_(1 / 64 if name.endswith("scale_inv") else 1)
        elif weight.is_floating_point():
            gain = 64 if weight.itemsize == 1 else 1  # FP8 weights have the scale above
            drawn = torch.randn(weight.shape, device=weight.device)
            weight.data.copy_(drawn * gain / weight.shape[-1] ** 0.5)
