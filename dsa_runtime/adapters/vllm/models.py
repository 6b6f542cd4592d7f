"""The classes of vLLM's indexers, which of our patches serve each, and what settings change."""

import sys
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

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
from dsa_runtime.adapters.engines.plugin import Plugin
from dsa_runtime.adapters.finding import find
from dsa_runtime.adapters.vllm import patches, trials
from dsa_runtime.adapters.vllm.indexer import MODULE, VllmIndexer, layer_number
from dsa_runtime.adapters.vllm.pooled_indexer import KPOOL, PooledVllmIndexer
from dsa_runtime.adapters.vllm.topk import VllmTopk
from dsa_runtime.errors import UnavailableError

_MODELS = "vllm.models"
_LEAST_GLM_HEADS = 32  # vLLM pads fewer heads with zeros


class _Loaded(NamedTuple):
    config: Any
    device: torch.device
    owners: dict[Any, Any]
    """The module that holds each `indexer_op`, and knows its heads."""


class VllmModels:
    def __init__(self, plugin: Plugin) -> None:
        self._plugin, self.topk = plugin, VllmTopk(plugin.indexers)
        self.indexer, self._glm = VllmIndexer(plugin.indexers), PooledVllmIndexer(plugin.indexers)

    def coverage(self, model: nn.Module, config: Any, device: torch.device) -> ModelCoverage:
        """Also applies the patches that only this model needs."""
        owners = {each.indexer_op: each for each in model.modules() if hasattr(each, "indexer_op")}
        loaded = _Loaded(config, device, owners)
        selects = partial(self._selects, loaded, UNREAD_KEYS)
        rules: dict[str, Rule] = {
            f"{MODULE}.SparseAttnIndexer": partial(self._tokens, loaded),
            f"{_MODELS}.kimi_k3.nvidia.dsa.KimiK3DSAIndexer": partial(self._kimi, loaded),
            f"{KPOOL}.SparseAttnIndexerKpool": partial(self._glm_flash, loaded),
            f"{_MODELS}.deepseek_v41.attention.DeepseekV4Indexer": partial(self._v41, loaded),
            f"{_MODELS}.hy_v4_flash.nvidia.compressed_indexer.FlashCompressedIndexer": (
                lambda _: selects()
            ),
            # Step5's indexer is no module. Each layer that has one has a cache for its keys.
            f"{_MODELS}.step5.common.sparse_summary_cache.Step5SparseSummaryCacheLayer": (
                lambda _: selects()
            ),
            f"{_MODELS}.qwen4_exp.nvidia.qsa_indexer.QSAIndexer": lambda _: self._plugin.use_topk(
                patches.QWEN_TOPK, self.topk, partial(trials.qwen_topk, device), UNREAD_KEYS
            ),
        }
        coverage = self._plugin.cover(model, rules, device, partial(_exceptions, config))
        # The other classes of indexer can still reach vLLM's scorer in some steps.
        self.indexer.needs_schedule |= any(
            name != "SparseAttnIndexer" or layer.role is not OurRole.SCORES or layer.exceptions
            for name, layer in coverage
        )
        return coverage

    def _selects(self, loaded: _Loaded, why: str = "") -> LayerCoverage:
        trial = partial(trials.topk, loaded.config, loaded.device)
        return self._plugin.use_topk(patches.TOPK, self.topk, trial, why)

    def _tokens(self, loaded: _Loaded, op: Any) -> LayerCoverage:
        heads = getattr(loaded.owners.get(op), "n_head", 0)
        sizes = trials.Sizes(heads, op.head_dim, op.topk_tokens, op.compress_ratio)
        return self._scores(loaded, patches.SCORER, self.indexer, op, sizes)

    def _kimi(self, loaded: _Loaded, layer: Any) -> LayerCoverage:
        sizes = trials.Sizes(layer.padded_index_num_heads, layer.index_head_dim, layer.topk_tokens)
        return self._scores(loaded, patches.SCORER, self.indexer, layer, sizes)

    def _glm_flash(self, loaded: _Loaded, op: Any) -> LayerCoverage:
        heads, pool = max(loaded.owners[op].n_head, _LEAST_GLM_HEADS), loaded.owners[op].index_kpool
        sizes = trials.Sizes(heads, op.head_dim, op.topk_tokens // pool, pool)
        found = self._scores(loaded, patches.GLM_SCORER, self._glm, op, sizes)
        return found._replace(broadcasts=False)

    def _v41(self, loaded: _Loaded, layer: Any) -> LayerCoverage:
        plugin, op, kept = self._plugin, layer.indexer_op, []
        self.indexer.left_to_vllm.add(op.k_cache.prefix)
        if (found := self._selects(loaded, "it has two levels")).role is OurRole.NOTHING:
            return found
        features = [patches.V41_BLOCKS]
        if patches.V41_DECODE_BLOCKS.patches[0].target.partition(":")[0] in sys.modules:
            features.append(patches.V41_DECODE_BLOCKS)
        for feature in features:
            if why := plugin.use_topk(feature, self.topk, None).why:
                kept.append(f"the choice of candidate blocks ({why})")
        if type(op) is not find(f"{MODULE}:SparseAttnIndexer"):
            kept.append(f"the steps in which {type(op).__name__} uses its fused kernels")
        return found._replace(exceptions=tuple(kept))

    def _scores(
        self,
        loaded: _Loaded,
        feature: Feature,
        indexer: VllmIndexer,
        layer: Any,
        sizes: trials.Sizes,
    ) -> LayerCoverage:
        """The coverage of a layer that calls the function which `feature` replaces."""
        plugin, (config, device, _) = self._plugin, loaded
        if (found := self._selects(loaded)).role is OurRole.NOTHING:
            return found
        if plugin.apply(feature, indexer) is None and hasattr(layer, "k_cache"):
            found = found._replace(number=layer_number(layer.k_cache.prefix))
        reason = partial(indexer.why_engine_scores, layer, sizes.heads, sizes.head_size, device)
        trial = partial(trials.scorer, feature.patches[0].target, sizes, config, device)
        if why := plugin.use_scorer(feature, indexer, trial, reason):
            divided = getattr(layer, "dcp_world_size", 1) > 1
            kept = () if divided else tuple(_fused_prefill(layer, sizes))
            return found._replace(why=why, broadcasts=not divided, exceptions=kept)
        return found._replace(role=OurRole.SCORES, heads=sizes.heads, k=sizes.k)


def _exceptions(config: Any) -> Iterator[str]:
    """The settings with which vLLM selects some steps itself, whatever the model."""
    if getattr(config.kernel_config, "monokernel", False):
        yield "the steps that --monokernel runs"
    if config.parallel_config.decode_context_parallel_size > 1:
        yield "the merge of the ranks' selections, under decode context parallelism"


def _fused_prefill(layer: Any, sizes: trials.Sizes) -> Iterator[str]:
    try:
        is_used = find(patches.USES_FUSED_PREFILL)
    except UnavailableError:  # a release that does not have the kernel
        return
    shape, fp4 = (sizes.heads, sizes.head_size), layer.use_fp4_cache
    if is_used(query_shape=shape, topk=sizes.k, fp4_cache=fp4, full_context=True):
        yield "long prefills, in one fused kernel, unless you set VLLM_USE_FUSED_MQA_TOPK=0"
