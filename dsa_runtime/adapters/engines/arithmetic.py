"""Which of `cache.arithmetic.ARITHMETICS` a running engine quantises with."""

from torch import nn

from dsa_runtime.cache.arithmetic import sglang_token_arithmetic
from dsa_runtime.models.description import ModelDescription


def arithmetic_in_use(engine: str, model: nn.Module, description: ModelDescription) -> str:
    """The name to store in the recordings of a loaded model.

    `description` knows each engine's default. The engine's flags and variables can change that, so
    the model's indexer modules are asked too.

    Args:
        engine: "sglang" or "vllm".
    """
    for layer in model.modules():
        if hasattr(layer, "fused_indexer_hadamard"):  # SGLang's indexer with a key for each token
            fused = bool(layer.use_dsa_indexer_fusion)
            rotated = bool(layer.apply_hadamard and (layer.fused_indexer_hadamard or not fused))
            if layer._INDEX_K_DTYPE != "fp8":
                return "sglang-mxfp4-rotated" if rotated else "sglang-v4.1"
            return sglang_token_arithmetic(fused=fused, rotated=rotated)
        if getattr(layer, "use_fp4_cache", False):
            return "mxfp4"
        if getattr(layer, "use_fp4_indexer", False) and description.block_rule is None:
            return "sglang-v4-mxfp4"
    return description.arithmetic(engine)
