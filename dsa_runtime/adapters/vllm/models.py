"""How much of each of vLLM's indexers is ours."""

from typing import Any

import torch
from torch import nn

from dsa_runtime.adapters.coverage import Judge, Reach, Verdict, Verdicts, judge_model
from dsa_runtime.adapters.vllm.indexer import MODULE, VllmIndexer

_MODELS = "vllm.models"
_DIVIDED_DECODE = "the ranks' selections are merged by vLLM's kernel"


def judge_vllm_model(
    model: nn.Module, indexer: VllmIndexer | None, device: torch.device
) -> Verdicts:
    """Also tells `indexer` which layers to leave alone. None: only the top-k is replaced."""
    heads: dict[Any, Any] = {
        each.indexer_op: each.n_head for each in model.modules() if _holds_the_operator(each)
    }

    def whole(layer: Any, heads: int, head_size: int, *notes: str) -> Verdict:
        divided = getattr(layer, "dcp_world_size", 1) > 1
        notes += (_DIVIDED_DECODE,) * divided
        if indexer is None:
            return Verdict(Reach.SELECTS, "its sparse_attn_indexer is not the one we know", notes)
        if why := indexer.obstacle(layer, heads, head_size, device):
            return Verdict(Reach.SELECTS, why, notes, broadcasts=not divided)
        return Verdict(Reach.SCORES, notes=notes, heads=heads)

    def two_levels(layer: Any) -> Verdict:
        if indexer is not None:
            indexer.left_to_vllm.add(layer.indexer_op.k_cache.prefix)
        note = "vLLM chooses the candidate blocks, and may select inside them with its own kernels"
        return Verdict(Reach.SELECTS, "it has two levels", (note,))

    judges: dict[str, Judge] = {
        f"{MODULE}.SparseAttnIndexer": lambda op: whole(op, heads.get(op, 0), op.head_dim),
        f"{_MODELS}.kimi_k3.nvidia.dsa.KimiK3DSAIndexer": lambda layer: whole(
            layer, layer.padded_index_num_heads, layer.index_head_dim, _SPECIALISED
        ),
        f"{_MODELS}.deepseek_v41.attention.DeepseekV4Indexer": two_levels,
        f"{_MODELS}.glm5next.nvidia.sparse_indexer.SparseAttnIndexerKpool": lambda _: Verdict(
            Reach.SELECTS, "its keys are pooled", (_SPECIALISED,)
        ),
        f"{_MODELS}.hy_v4_flash.nvidia.compressed_indexer.FlashCompressedIndexer": lambda _: (
            Verdict(Reach.SELECTS, "its keys are pooled")
        ),
    }
    return judge_model(model, judges)


_SPECIALISED = "vLLM's specialised decode, if it is on, selects with its own kernels"


def _holds_the_operator(module: nn.Module) -> bool:
    return hasattr(module, "indexer_op") and hasattr(module, "n_head")
