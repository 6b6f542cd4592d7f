"""How much of each of SGLang's indexers is ours."""

from typing import Any

import torch
from torch import nn

from dsa_runtime.adapters.attaching import find
from dsa_runtime.adapters.coverage import Judge, Reach, Verdict, Verdicts, judge_model
from dsa_runtime.adapters.sglang.indexer import SGLangIndexer

USES_MEGAKERNEL = "sglang.srt.kernel_plugins.nvidia.binding:megakernel_enabled"
_ATTENTION = "sglang.srt.layers.attention"


def judge_sglang_model(
    model: nn.Module, indexer: SGLangIndexer | None, pool: Any, device: torch.device
) -> Verdicts:
    """`indexer` is None if only the top-k is replaced, and `pool` until there is a cache."""
    notes: tuple[str, ...] = ()
    if find(USES_MEGAKERNEL)():
        notes = ("steps that run in a megakernel stay SGLang's",)

    def by_token(layer: Any) -> Verdict:
        sampled = getattr(layer, "sampled_prefill_topk", None)
        why: str | None = "its Indexer is not the one we know"
        if indexer is None or (why := indexer.obstacle(layer, pool, device)):
            kept = (f"long prefills stay with {sampled.value}",) if sampled else ()
            return Verdict(Reach.SELECTS, why or "", notes + kept, broadcasts=True)
        off = (f"SGLang's {sampled.value} kernel is switched off",) if sampled else ()
        forced = bool(layer.num_init_tokens or layer.num_local_tokens)
        return Verdict(Reach.SCORES, "", notes + off, True, layer.n_heads, forced)

    judges: dict[str, Judge] = {f"{_ATTENTION}.dsa.dsa_indexer.Indexer": by_token}
    return judge_model(model, judges)
