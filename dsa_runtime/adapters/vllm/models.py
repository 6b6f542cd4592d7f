"""How much of each of vLLM's indexers is ours."""

from typing import Any

import torch
from torch import nn

from dsa_runtime.adapters.engines.coverage import (
    Judge,
    Reach,
    Verdict,
    Verdicts,
    judge_model,
    selecting,
)
from dsa_runtime.adapters.engines.group_indexer import UNKNOWN_CODE, GroupIndexer
from dsa_runtime.adapters.vllm import pooled
from dsa_runtime.adapters.vllm.indexer import MODULE, VllmIndexer
from dsa_runtime.adapters.vllm.pooled_indexer import KPOOL, PooledVllmIndexer

_MODELS = "vllm.models"
_POOLED = "our scorer does not read its pooled keys"
_MERGED = "vLLM's kernel merges the ranks' selections"
_SPECIALISED = "with --monokernel, some steps may select with vLLM's own kernels"
_INSIDE_BLOCKS = (
    "vLLM's fused kernels for the keys inside the candidate blocks keep their own top-k"
)
_LEAST_GLM_HEADS = 32  # vLLM pads fewer with zeros


class VllmModels:
    """`indexer` is None if only the top-k is replaced."""

    def __init__(self, ranks: GroupIndexer, indexer: VllmIndexer | None) -> None:
        self._indexer = indexer
        self._glm = None if indexer is None else PooledVllmIndexer(ranks, indexer)

    def judge(self, model: nn.Module, device: torch.device) -> Verdicts:
        """Also replaces the kernels that only this model has."""
        owners: dict[Any, Any] = {
            each.indexer_op: each for each in model.modules() if hasattr(each, "indexer_op")
        }

        def by_token(op: Any) -> Verdict:
            heads = getattr(owners.get(op), "n_head", 0)
            return _whole(self._indexer, op, (heads, op.head_dim, op.topk_tokens), device)

        def kimi(layer: Any) -> Verdict:
            sizes = layer.padded_index_num_heads, layer.index_head_dim, layer.topk_tokens
            return _whole(self._indexer, layer, sizes, device, _SPECIALISED)

        def glm_flash(op: Any) -> Verdict:
            heads, k = owners[op].n_head, op.topk_tokens // owners[op].index_kpool
            sizes = max(heads, _LEAST_GLM_HEADS), op.head_dim, k
            return _whole(self._glm, op, sizes, device, _SPECIALISED)._replace(broadcasts=False)

        notes = _INSIDE_BLOCKS, _SPECIALISED
        with_blocks = selecting("it has two levels", pooled.attach_candidate_blocks, *notes)

        def two_levels(layer: Any) -> Verdict:
            if self._indexer is not None:
                self._indexer.left_to_vllm.add(layer.indexer_op.k_cache.prefix)
            verdict = with_blocks(layer)  # the rows' top-k is ours even if the blocks' is not
            return verdict._replace(reach=Reach.SELECTS)

        judges: dict[str, Judge] = {
            f"{MODULE}.SparseAttnIndexer": by_token,
            f"{_MODELS}.kimi_k3.nvidia.dsa.KimiK3DSAIndexer": kimi,
            f"{_MODELS}.deepseek_v41.attention.DeepseekV4Indexer": two_levels,
            f"{KPOOL}.SparseAttnIndexerKpool": glm_flash,
            f"{_MODELS}.hy_v4_flash.nvidia.compressed_indexer.FlashCompressedIndexer": (
                lambda _: Verdict(Reach.SELECTS, _POOLED)
            ),
            f"{_MODELS}.qwen4_exp.nvidia.qsa_indexer.QSAIndexer": selecting(
                _POOLED, pooled.attach_qwen
            ),
        }
        return judge_model(model, judges)


def _whole(
    indexer: VllmIndexer | PooledVllmIndexer | None,
    layer: Any,
    sizes: tuple[int, int, int],
    device: torch.device,
    *notes: str,
) -> Verdict:
    """For a layer that `indexer` may score. `sizes` are its heads, their size, and k."""
    (heads, head_size, k), divided = sizes, getattr(layer, "dcp_world_size", 1) > 1
    notes += (_MERGED,) * divided
    if indexer is None:
        return Verdict(Reach.SELECTS, UNKNOWN_CODE, notes)
    if why := indexer.obstacle(layer, heads, head_size, device):
        return Verdict(Reach.SELECTS, why, notes, broadcasts=not divided)
    return Verdict(Reach.SCORES, notes=notes, heads=heads, k=k)
