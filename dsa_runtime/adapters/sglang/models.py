"""The classes of SGLang's indexers, which of our patches serve each, and what settings change."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import nn

from dsa_runtime.adapters.engines.coverage import (
    UNREAD_KEYS,
    LayerCoverage,
    ModelCoverage,
    OurRole,
    Rule,
)
from dsa_runtime.adapters.engines.patches import Feature
from dsa_runtime.adapters.engines.plugin import Plugin, Trial
from dsa_runtime.adapters.finding import find
from dsa_runtime.adapters.sglang import patches, trials
from dsa_runtime.adapters.sglang.indexer import SGLangIndexer
from dsa_runtime.adapters.sglang.pooled import HY4, PooledTopk
from dsa_runtime.adapters.sglang.pooled_indexers import (
    DeepseekV4Indexer,
    GlmFlashIndexer,
    PooledIndexer,
)
from dsa_runtime.adapters.sglang.token_topk import TokenTopk, setting, uses_megakernel

_ATTENTION = "sglang.srt.layers.attention"
# The attributes under which SGLang's wrapping backends keep the backends that serve an indexer.
_INNER_BACKENDS = (
    *("primary", "full_attn_backend", "dsa_backend", "mla_attn_backend"),
    *("prefill_backend", "decode_backend"),
)
_V41_OWN_KERNELS = "SGLANG_OPT_USE_PREFILL_LITE_TOPK", "SGLANG_OPT_DSV41_TRITON_PREFILL_SELECTION"


class SGLangModels:
    def __init__(self, plugin: Plugin) -> None:
        self._plugin, indexers = plugin, plugin.indexers
        self._variables = find("sglang.srt.environ:envs")
        self._parallel = find("sglang.srt.runtime_context:get_parallel")
        self.topk = TokenTopk(indexers)
        self.indexer = SGLangIndexer(indexers, self.topk.tie_break)
        self._pooled = PooledTopk(indexers, self.topk.flashinfer_tie_break)
        self._v4 = DeepseekV4Indexer(indexers, self.topk.tie_break)
        self._glm = GlmFlashIndexer(indexers, self.topk.tie_break)

    def coverage(self, model: nn.Module, backend: Any, device: torch.device) -> ModelCoverage:
        """Also applies the patches that only this model needs. `backend` may not exist yet."""
        backends = [] if backend is None else list(_innermost(backend))
        rules: dict[str, Rule] = {
            f"{_ATTENTION}.dsa.dsa_indexer.Indexer": partial(self._tokens, backends, device),
            f"{_ATTENTION}.dsa.dsa_indexer_kpool.IndexerKPool": partial(
                self._glm_flash, backends, device
            ),
            f"{_ATTENTION}.dsv4.indexer.C4Indexer": partial(self._deepseek_v4, device),
            f"{_ATTENTION}.dsv4.dsv41_sparse.DeepseekV41Indexer": partial(self._v41, device),
            f"{_ATTENTION}.qsa.qsa_indexer.QSAIndexer": lambda _: self._selects(
                patches.QWEN_TOPK, partial(trials.qwen_topk, device), UNREAD_KEYS
            ),
            f"{HY4}.FlashIndexPool": lambda _: self._selects(patches.HY4_TOPK, None, UNREAD_KEYS),
        }
        return self._plugin.cover(model, rules, device, self._exceptions)

    def _exceptions(self) -> Iterator[str]:
        """The settings with which SGLang selects some steps itself, whatever the model."""
        if uses_megakernel():
            yield "the steps that --enable-nvidia-megakernel runs"
        if self._parallel().attn_dcp_size > 1:
            yield "decode steps, under decode context parallelism"
        if setting("graph.cuda_graph_persistence") == "load":
            yield "for all we can tell, the graphs that --cuda-graph-persistence load restores"

    def _selects(self, feature: Feature, trial: Trial | None, why: str = "") -> LayerCoverage:
        return self._plugin.use_topk(feature, self._pooled, trial, why)

    def _tokens(self, backends: list[Any], device: torch.device, layer: Any) -> LayerCoverage:
        if unused := _without_indexer(backends):
            return unused
        plugin, steps = self._plugin, trials.LayerTrials(layer, backends, device)
        found = plugin.use_topk(patches.TOPK, self.topk, steps.topk)
        if found.role is OurRole.NOTHING:
            return found
        sampled = getattr(layer, "sampled_prefill_topk", None)
        pool = backends[0].token_to_kv_pool if backends else None
        wrapped = plugin.apply(patches.SCORER, self.indexer) is None
        found = found._replace(broadcasts=True, number=layer.layer_id if wrapped else None)
        reason = partial(self.indexer.why_engine_scores, layer, pool, device)
        if why := plugin.use_scorer(patches.SCORER, self.indexer, steps.scorer, reason):
            kept = "long prefills, unless you unset SGLANG_OPT_USE_PREFILL_LITE_TOPK"
            return found._replace(why=why, exceptions=(kept,) if sampled else ())
        return found._replace(
            role=OurRole.SCORES,
            notes=(f"SGLang's {sampled.value} kernel is switched off",) if sampled else (),
            heads=layer.n_heads,
            k=layer.index_topk,
            forces_tokens=bool(layer.num_init_tokens or layer.num_local_tokens),
        )

    def _glm_flash(self, backends: list[Any], device: torch.device, layer: Any) -> LayerCoverage:
        topk = partial(trials.glm_topk, device)
        found = _without_indexer(backends) or self._selects(patches.GLM_TOPK, topk)
        trial = trials.LayerTrials(layer, backends, device).scorer
        return self._scores(found, patches.GLM_SCORER, self._glm, trial, layer, device)

    def _deepseek_v4(self, device: torch.device, layer: Any) -> LayerCoverage:
        found = self._selects(patches.V4_TOPK, partial(trials.v4_topk, device))
        return self._scores(found, patches.V4_SCORER, self._v4, None, layer, device)

    def _v41(self, device: torch.device, layer: Any) -> LayerCoverage:
        found = self._selects(patches.V4_TOPK, partial(trials.v4_topk, device))
        if found.role is not OurRole.NOTHING:
            found = self._selects(patches.V41_TOPK, None, "it has two levels")
        variables = {name: getattr(self._variables, name, None) for name in _V41_OWN_KERNELS}
        on = [
            name for name, variable in variables.items() if variable is not None and variable.get()
        ]
        return found._replace(exceptions=tuple(f"prefills, unless you unset {x}" for x in on))

    def _scores(
        self,
        found: LayerCoverage,
        feature: Feature,
        indexer: PooledIndexer,
        trial: Trial | None,
        layer: Any,
        device: torch.device,
    ) -> LayerCoverage:
        """Raise `found`, the coverage of a pooled layer's top-k, to scoring if we can score."""
        if found.role is OurRole.NOTHING:
            return found
        reason = partial(indexer.why_engine_scores, layer, device)
        if why := self._plugin.use_scorer(feature, indexer, trial, reason):
            return found._replace(why=why)
        k = indexer.keys_selected(layer)
        return LayerCoverage(OurRole.SCORES, heads=layer.n_heads, k=k, number=layer.layer_id)


def _innermost(backend: Any) -> Iterator[Any]:
    inner = [each for name in _INNER_BACKENDS if (each := vars(backend).get(name)) is not None]
    for each in inner:
        yield from _innermost(each)
    if not inner:
        yield backend


def _without_indexer(backends: list[Any]) -> LayerCoverage | None:
    """SGLang skips the indexer under an attention backend that gives it no metadata."""
    base = find(f"{_ATTENTION}.base_attn_backend:AttentionBackend.get_indexer_metadata")
    for kind in map(type, backends):
        if getattr(kind, "get_indexer_metadata", base) is base:
            why = f"{kind.__name__} never runs the indexer; use --attention-backend dsa"
            return LayerCoverage(OurRole.NOTHING, why)
    return None
