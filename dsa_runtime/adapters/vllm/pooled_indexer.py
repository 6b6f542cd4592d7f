"""Our indexer in place of `sparse_attn_indexer_kpool`, which serves GLM-5.3-Flash.

vLLM pools and stores the keys as before, and its kernel expands our pooled keys to tokens.
"""

import copy
import functools
import logging
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dsa_runtime.adapters.engines.patches import Function, engine_attribute
from dsa_runtime.adapters.vllm.indexer import VllmIndexer, count_rows, standing_in
from dsa_runtime.cache.key_format import PAGE_TOKENS

KPOOL = "vllm.models.glm5next.nvidia.sparse_indexer"
_log = logging.getLogger(__name__)


class PooledArguments(NamedTuple):
    """The parameters of `sparse_attn_indexer_kpool`."""

    hidden_states: Tensor
    k_cache_prefix: Any
    kv_cache: Tensor
    q_quant: Tensor
    q_scale: Tensor | None
    k: Tensor
    weights: Tensor
    quant_block_size: int
    scale_fmt: str | None
    topk_tokens: int
    head_dim: int
    max_pool_len: int
    total_seq_lens: int
    topk_indices_buffer: Tensor
    skip_k_cache_insert: bool
    use_fp4_cache: bool = False
    gate_score: Tensor | None = None
    compress_ape: Tensor | None = None
    index_kpool: int = 1
    positions: Tensor | None = None
    tail_kv_cache: Tensor | None = None
    tail_prefix: str | None = None
    topk_backend: str = "auto"
    dcp_rank: int = 0
    dcp_world_size: int = 1
    cp_kv_cache_interleave_size: int = 1
    logits_dtype: torch.dtype = torch.float32


class PooledVllmIndexer(VllmIndexer):
    """Its patch is applied only when a model has such a layer."""

    arguments = PooledArguments
    _module = engine_attribute(KPOOL)
    _expand = engine_attribute(f"{KPOOL}:kpool_ops.expand_pools_and_append_tail")

    def why_engine_scores(
        self, layer: Any, heads: int, head_size: int, device: torch.device
    ) -> str | None:
        if why := super().why_engine_scores(layer, heads, head_size, device):
            return why
        return None if self._module.SPECIALIZED_KPOOL is None else "--monokernel has its own steps"

    def _columns(self, call: Any) -> int:
        return int(call.topk_tokens + call.index_kpool - 1)

    def _can_score(self, call: Any) -> bool:
        return call.positions is not None and _has_our_pages(call)

    def _again(self, call: Any) -> Any:
        return call._replace(skip_k_cache_insert=True)  # pooling a step's keys twice is not safe

    def _after_vllm_scored(self, call: Any, steps: dict[str, Any], name: str) -> None:
        """vLLM has expanded the pooled keys, so they can be neither broadcast nor observed."""

    def _score_step(self, theirs: Function, call: Any, steps: dict[str, Any], name: str) -> None:
        step, buffer, positions = steps[name], call.topk_indices_buffer, call.positions
        # For short rows vLLM only stores the keys and lists all tokens. We give it no columns.
        short = copy.copy(step)
        short.max_seq_len = 0
        if step.prefill is not None:
            short.prefill = type(step.prefill)([], max_prefill_seq_len=0)
        with standing_in(steps, name, short):
            theirs(*call._replace(topk_indices_buffer=buffer[:, :0]))

        count, k = count_rows(step), call.topk_tokens // call.index_kpool
        keys = buffer.new_full((count, k), -1)  # stays -1 if no key is pooled yet
        self._select(call, step, name, keys)
        if step.prefill is not None and step.prefill.shardq_gather_indices is not None:
            positions = positions[step.prefill.shardq_gather_indices]
        buffer[: call.hidden_states.shape[0]] = -1
        if count:
            self._expand(keys, positions[:count], call.index_kpool, seq_offset=1, out=buffer)


def _has_our_pages(call: PooledArguments) -> bool:
    """Checked in each step, because vLLM settles its block size after the model is loaded."""
    keys = call.kv_cache.shape[1]
    if keys != PAGE_TOKENS:
        _warn_of_pages(keys, PAGE_TOKENS * call.index_kpool)
    return keys == PAGE_TOKENS


@functools.cache
def _warn_of_pages(keys: int, tokens: int) -> None:
    _log.warning(
        "dsa-runtime: a page holds %d keys, so after all vLLM scores, and every rank selects for "
        "itself; we score if --block-size is a multiple of %d",
        keys,
        tokens,
    )
