"""Our indexer in place of `sparse_attn_indexer_kpool`, which serves GLM-5.3-Flash.

vLLM pools and stores the keys as before, and its kernel expands our pooled keys to tokens.
"""

import copy
import functools
import logging
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dsa_runtime.adapters.engines.indexers import EngineIndexers
from dsa_runtime.adapters.finding import find
from dsa_runtime.adapters.vllm.indexer import VllmIndexer, count_rows, standing_in
from dsa_runtime.cache.key_format import PAGE_TOKENS

KPOOL = "vllm.models.glm5next.nvidia.sparse_indexer"
_FUNCTION = f"{KPOOL}:sparse_attn_indexer_kpool"
DIGESTS = {_FUNCTION: "40fb5fcbab88"}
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
    """Installed only when a model has such a layer."""

    target, arguments = _FUNCTION, PooledArguments

    def __init__(self, indexers: EngineIndexers) -> None:
        super().__init__(indexers)
        self._module = find(KPOOL)
        self._expand = find(f"{KPOOL}:kpool_ops.expand_pools_and_append_tail")

    def why_engine_scores(
        self, layer: Any, heads: int, head_size: int, device: torch.device
    ) -> str | None:
        if why := super().why_engine_scores(layer, heads, head_size, device):
            return why
        return None if self._module.SPECIALIZED_KPOOL is None else "--monokernel has its own steps"

    def _run_step(
        self, call: Any, context: Any, name: str, k: int, we_score: bool
    ) -> Tensor | None:
        steps, buffer, positions = context.attn_metadata, call.topk_indices_buffer, call.positions
        if not (we_score and positions is not None and _has_our_pages(call)):
            self.theirs(*call)
            return None
        step = steps[name]
        # For short rows vLLM only stores the keys and lists all tokens. We give it no columns.
        short = copy.copy(step)
        short.max_seq_len = 0
        if step.prefill is not None:
            short.prefill = type(step.prefill)([], max_prefill_seq_len=0)
        with standing_in(steps, name, short):
            self.theirs(*call._replace(topk_indices_buffer=buffer[:, :0]))

        count = count_rows(step)
        keys: Tensor = buffer.new_full((count, k), -1)  # stays -1 if no key is pooled yet
        self._select(call, step, keys)
        if step.prefill is not None and step.prefill.shardq_gather_indices is not None:
            positions = positions[step.prefill.shardq_gather_indices]
        buffer[: call.hidden_states.shape[0]] = -1
        if count:
            self._expand(keys, positions[:count], call.index_kpool, seq_offset=1, out=buffer)
        return keys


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
