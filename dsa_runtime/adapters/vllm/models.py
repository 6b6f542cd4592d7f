"""The classes of vLLM's indexers, and which of our hooks serve each."""

from functools import cached_property, partial
from typing import Any

import torch
from torch import nn

from dsa_runtime.adapters.engines.coverage import (
    UNREAD_KEYS,
    LayerCoverage,
    ModelCoverage,
    OurRole,
    Rule,
    find_coverage,
    selecting,
)
from dsa_runtime.adapters.engines.indexers import UNKNOWN_CODE, EngineIndexers
from dsa_runtime.adapters.vllm import pooled
from dsa_runtime.adapters.vllm.indexer import MODULE, VllmIndexer
from dsa_runtime.adapters.vllm.pooled_indexer import DIGESTS, KPOOL, PooledVllmIndexer

_MODELS = "vllm.models"
_MERGED = "vLLM's kernel merges the ranks' selections"
_SPECIALISED = "with --monokernel, some steps may select with vLLM's own kernels"
_INSIDE_BLOCKS = (
    "vLLM's fused kernels for the keys inside the candidate blocks keep their own top-k"
)
_LEAST_GLM_HEADS = 32  # vLLM pads fewer with zeros


class VllmModels:
    """`indexer` is None if only the top-k is replaced."""

    def __init__(self, indexers: EngineIndexers, indexer: VllmIndexer | None) -> None:
        self._indexers, self._indexer = indexers, indexer

    @cached_property
    def _glm(self) -> PooledVllmIndexer | None:
        made: list[PooledVllmIndexer] = []

        def install() -> None:
            made.append(PooledVllmIndexer(self._indexers))
            made[0].install()

        failed = not self._indexer or self._indexers.try_wrapping("vllm", DIGESTS, install)
        return None if failed else made[0]

    def coverage(self, model: nn.Module, device: torch.device) -> ModelCoverage:
        """Also replaces the kernels that only this model has."""
        owners: dict[Any, Any] = {
            each.indexer_op: each for each in model.modules() if hasattr(each, "indexer_op")
        }

        def by_token(op: Any) -> LayerCoverage:
            heads = getattr(owners.get(op), "n_head", 0)
            return _scorable(self._indexer, op, (heads, op.head_dim, op.topk_tokens), device)

        def kimi(layer: Any) -> LayerCoverage:
            sizes = layer.padded_index_num_heads, layer.index_head_dim, layer.topk_tokens
            return _scorable(self._indexer, layer, sizes, device, _SPECIALISED)

        def glm_flash(op: Any) -> LayerCoverage:
            heads, k = owners[op].n_head, op.topk_tokens // owners[op].index_kpool
            sizes = max(heads, _LEAST_GLM_HEADS), op.head_dim, k
            return _scorable(self._glm, op, sizes, device, _SPECIALISED)._replace(broadcasts=False)

        notes = _INSIDE_BLOCKS, _SPECIALISED
        with_blocks = selecting(
            "it has two levels", partial(pooled.attach_candidate_blocks, self._indexers), *notes
        )

        def two_levels(layer: Any) -> LayerCoverage:
            if self._indexer is not None:
                self._indexer.left_to_vllm.add(layer.indexer_op.k_cache.prefix)
            found = with_blocks(layer)  # the rows' top-k is ours even if the blocks' is not
            return found._replace(role=OurRole.SELECTS)

        rules: dict[str, Rule] = {
            f"{MODULE}.SparseAttnIndexer": by_token,
            f"{_MODELS}.kimi_k3.nvidia.dsa.KimiK3DSAIndexer": kimi,
            f"{_MODELS}.deepseek_v41.attention.DeepseekV4Indexer": two_levels,
            f"{KPOOL}.SparseAttnIndexerKpool": glm_flash,
            f"{_MODELS}.hy_v4_flash.nvidia.compressed_indexer.FlashCompressedIndexer": (
                lambda _: LayerCoverage(OurRole.SELECTS, UNREAD_KEYS)
            ),
            f"{_MODELS}.qwen4_exp.nvidia.qsa_indexer.QSAIndexer": selecting(
                UNREAD_KEYS, partial(pooled.attach_qwen, self._indexers)
            ),
        }
        return find_coverage(model, rules)


def _scorable(
    indexer: VllmIndexer | None,
    layer: Any,
    sizes: tuple[int, int, int],
    device: torch.device,
    *notes: str,
) -> LayerCoverage:
    """For a layer that `indexer` may score. `sizes` are its heads, their size, and k."""
    (heads, head_size, k), divided = sizes, getattr(layer, "dcp_world_size", 1) > 1
    notes += (_MERGED,) * divided
    if indexer is None:
        return LayerCoverage(OurRole.SELECTS, UNKNOWN_CODE, notes)
    if why := indexer.why_engine_scores(layer, heads, head_size, device):
        return LayerCoverage(OurRole.SELECTS, why, notes, broadcasts=not divided)
    return LayerCoverage(OurRole.SCORES, notes=notes, heads=heads, k=k)
