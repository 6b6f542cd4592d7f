"""The classes of SGLang's indexers, and which of our hooks serve each."""

from collections.abc import Callable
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
from dsa_runtime.adapters.finding import find
from dsa_runtime.adapters.sglang.indexer import SGLangIndexer
from dsa_runtime.adapters.sglang.pooled import PooledTopk
from dsa_runtime.adapters.sglang.pooled_indexers import (
    DeepseekV4Indexer,
    GlmFlashIndexer,
    PooledIndexer,
)
from dsa_runtime.adapters.sglang.topk import DSATopKBackend

USES_MEGAKERNEL = "sglang.srt.kernel_plugins.nvidia.binding:megakernel_enabled"
_ATTENTION = "sglang.srt.layers.attention"
_TWO_LEVELS = "LiteTopK and the Triton choice of candidate blocks, if they are on, stay SGLang's"


class SGLangModels:
    """`indexer` is None if the plug-in replaces only the top-k."""

    def __init__(
        self,
        indexers: EngineIndexers,
        indexer: SGLangIndexer | None,
        tie_break: Callable[[Any], str | None],
    ) -> None:
        self._indexer = indexer
        self._topk = PooledTopk(indexers, tie_break(DSATopKBackend.FLASHINFER))
        self._v4 = DeepseekV4Indexer(indexers, tie_break)
        self._glm = GlmFlashIndexer(indexers, tie_break)

    def coverage(self, model: nn.Module, pool: Any, device: torch.device) -> ModelCoverage:
        """Also replaces the kernels that only this model has. `pool` is None until there is one."""
        notes = ("steps that run in a megakernel stay SGLang's",) * bool(find(USES_MEGAKERNEL)())

        def by_token(layer: Any) -> LayerCoverage:
            sampled = getattr(layer, "sampled_prefill_topk", None)
            ours = self._indexer
            if why := ours.why_engine_scores(layer, pool, device) if ours else UNKNOWN_CODE:
                kept = (f"long prefills stay with {sampled.value}",) if sampled else ()
                return LayerCoverage(OurRole.SELECTS, why, notes + kept, broadcasts=True)
            off = (f"SGLang's {sampled.value} kernel is switched off",) if sampled else ()
            forced = bool(layer.num_init_tokens or layer.num_local_tokens)
            sizes = layer.n_heads, layer.index_topk
            return LayerCoverage(OurRole.SCORES, "", notes + off, True, *sizes, forced)

        def by_pooled_key(indexer: PooledIndexer, attach: Callable[[], None]) -> Rule:
            top_k = selecting("", attach, *notes)

            def rule(layer: Any) -> LayerCoverage:
                if (found := top_k(layer)).role is OurRole.NOTHING:
                    return found
                if why := indexer.why_engine_scores(layer, device):
                    return found._replace(why=why)
                k = indexer.keys_selected(layer)
                return LayerCoverage(OurRole.SCORES, notes=notes, heads=layer.n_heads, k=k)

            return rule

        topk = self._topk
        rules: dict[str, Rule] = {
            f"{_ATTENTION}.dsa.dsa_indexer.Indexer": by_token,
            f"{_ATTENTION}.dsv4.indexer.C4Indexer": by_pooled_key(
                self._v4, topk.attach_deepseek_v4
            ),
            f"{_ATTENTION}.dsa.dsa_indexer_kpool.IndexerKPool": by_pooled_key(
                self._glm, topk.attach_glm_flash
            ),
            f"{_ATTENTION}.dsv4.dsv41_sparse.DeepseekV41Indexer": selecting(
                "it has two levels", topk.attach_deepseek_v41, *notes, _TWO_LEVELS
            ),
            f"{_ATTENTION}.qsa.qsa_indexer.QSAIndexer": selecting(
                UNREAD_KEYS, topk.attach_qwen, *notes
            ),
            "sglang.srt.models.hunyuan_v4_flash.FlashIndexPool": selecting(
                UNREAD_KEYS, topk.attach_hy4_flash, *notes
            ),
        }
        return find_coverage(model, rules)
