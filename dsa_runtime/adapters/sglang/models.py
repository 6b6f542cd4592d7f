"""How much of each of SGLang's indexers is ours."""

from collections.abc import Callable
from functools import partial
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
from dsa_runtime.adapters.finding import find
from dsa_runtime.adapters.sglang import pooled
from dsa_runtime.adapters.sglang.indexer import SGLangIndexer
from dsa_runtime.adapters.sglang.pooled_indexers import (
    DeepseekV4Indexer,
    GlmFlashIndexer,
    PooledIndexer,
)
from dsa_runtime.adapters.sglang.topk import DSATopKBackend

USES_MEGAKERNEL = "sglang.srt.kernel_plugins.nvidia.binding:megakernel_enabled"
_ATTENTION = "sglang.srt.layers.attention"
_POOLED = "our scorer does not read its pooled keys"
_TWO_LEVELS = "LiteTopK and the Triton choice of candidate blocks, if they are on, stay SGLang's"


class SGLangModels:
    """`indexer` is None if only the top-k is replaced. `tie_break` is as it takes it."""

    def __init__(
        self,
        ranks: GroupIndexer,
        indexer: SGLangIndexer | None,
        tie_break: Callable[[Any], str | None],
    ) -> None:
        self._indexer, self._kernels = indexer, ranks.config.kernels
        self._flashinfer_tie_break = tie_break(DSATopKBackend.FLASHINFER)
        self._v4, self._glm = DeepseekV4Indexer(ranks, tie_break), GlmFlashIndexer(ranks, tie_break)

    def judge(self, model: nn.Module, pool: Any, device: torch.device) -> Verdicts:
        """Also replaces the kernels that only this model has. `pool` is None until there is one."""
        notes: tuple[str, ...] = ()
        if find(USES_MEGAKERNEL)():
            notes = ("steps that run in a megakernel stay SGLang's",)

        def by_token(layer: Any) -> Verdict:
            sampled = getattr(layer, "sampled_prefill_topk", None)
            why: str | None = UNKNOWN_CODE
            if self._indexer is None or (why := self._indexer.obstacle(layer, pool, device)):
                kept = (f"long prefills stay with {sampled.value}",) if sampled else ()
                return Verdict(Reach.SELECTS, why or "", notes + kept, broadcasts=True)
            off = (f"SGLang's {sampled.value} kernel is switched off",) if sampled else ()
            forced = bool(layer.num_init_tokens or layer.num_local_tokens)
            sizes = layer.n_heads, layer.index_topk
            return Verdict(Reach.SCORES, "", notes + off, True, *sizes, forced)

        def by_group(indexer: PooledIndexer, attach: Callable[[], None]) -> Judge:
            top_k = selecting("", attach, *notes)

            def judge(layer: Any) -> Verdict:
                if (verdict := top_k(layer)).reach is Reach.NOTHING:
                    return verdict
                if why := indexer.obstacle(layer, device):
                    return verdict._replace(why=why)
                k = indexer.keys_selected(layer)
                return Verdict(Reach.SCORES, notes=notes, heads=layer.n_heads, k=k)

            return judge

        settings = self._kernels, self._flashinfer_tie_break
        v4, v41 = (
            partial(each, *settings)
            for each in (pooled.attach_deepseek_v4, pooled.attach_deepseek_v41)
        )
        judges: dict[str, Judge] = {
            f"{_ATTENTION}.dsa.dsa_indexer.Indexer": by_token,
            f"{_ATTENTION}.dsv4.indexer.C4Indexer": by_group(self._v4, v4),
            f"{_ATTENTION}.dsa.dsa_indexer_kpool.IndexerKPool": by_group(
                self._glm, partial(pooled.attach_glm_flash, self._kernels)
            ),
            f"{_ATTENTION}.dsv4.dsv41_sparse.DeepseekV41Indexer": selecting(
                "it has two levels", v41, *notes, _TWO_LEVELS
            ),
            f"{_ATTENTION}.qsa.qsa_indexer.QSAIndexer": selecting(
                _POOLED, pooled.attach_qwen, *notes
            ),
            "sglang.srt.models.hunyuan_v4_flash.FlashIndexPool": selecting(
                _POOLED, pooled.attach_hy4_flash, *notes
            ),
        }
        return judge_model(model, judges)
