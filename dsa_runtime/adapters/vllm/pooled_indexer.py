"""Our indexer in place of `sparse_attn_indexer_kpool`, which serves GLM-5.3-Flash.

vLLM pools and stores the keys as before, and its kernel turns our groups into tokens.
"""

import copy
import functools
import logging
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dsa_runtime.adapters.engines.attaching import check_replaceable, put_in_place
from dsa_runtime.adapters.engines.group_indexer import GroupIndexer
from dsa_runtime.adapters.finding import find
from dsa_runtime.adapters.vllm.indexer import MODULE, VllmIndexer, count_rows, standing_in
from dsa_runtime.cache.key_format import PAGE_TOKENS

KPOOL = "vllm.models.glm5next.nvidia.sparse_indexer"
_SEAM = f"{KPOOL}:sparse_attn_indexer_kpool"
DIGESTS = {_SEAM: "40fb5fcbab88"}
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


class PooledVllmIndexer:
    """The function is replaced only once a model has such a layer."""

    def __init__(self, ranks: GroupIndexer, indexer: VllmIndexer) -> None:
        self._ranks, self._indexer = ranks, indexer
        self._context = find("vllm.forward_context:get_forward_context")
        self._name_of = find("vllm.utils.torch_utils:_resolve_layer_name")

    @functools.cached_property
    def _failure(self) -> str | None:
        return self._ranks.try_wrapping("vllm", DIGESTS, self._replace)

    def _replace(self) -> None:
        check_replaceable(_SEAM, PooledArguments)
        self._module, self._theirs = find(KPOOL), find(_SEAM)
        self._expand = find(f"{KPOOL}:kpool_ops.expand_pools_and_append_tail")
        call = functools.wraps(self._theirs)(lambda *args, **kwargs: self(*args, **kwargs))
        put_in_place(_SEAM, find(f"{MODULE}:eager_break_during_capture")(call))

    def obstacle(self, layer: Any, heads: int, head_size: int, device: torch.device) -> str | None:
        """As `VllmIndexer.obstacle`."""
        if why := self._indexer.obstacle(layer, heads, head_size, device) or self._failure:
            return why
        return None if self._module.SPECIALIZED_KPOOL is None else "--monokernel has its own steps"

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        call, steps = PooledArguments(*args, **kwargs), self._context().attn_metadata
        buffer, (rows, heads, size) = call.topk_indices_buffer, call.q_quant.shape
        k, positions = call.topk_tokens // call.index_kpool, call.positions
        ours = self.obstacle(call, heads, size, buffer.device) is None
        if ours and not isinstance(steps, dict):  # vLLM measures the peak of memory with this step
            self._ranks.reserve(rows, k, heads, buffer.device)
        if not (
            ours and isinstance(steps, dict) and positions is not None and _has_our_pages(call)
        ):
            self._theirs(*call)
            return buffer

        name = self._name_of(call.k_cache_prefix)
        step = steps[name]
        # If all rows seem short, vLLM stores the keys and lists every token, here in no columns.
        short = copy.copy(step)
        short.max_seq_len = 0
        if step.prefill is not None:
            short.prefill = type(step.prefill)([], max_prefill_seq_len=0)
        with standing_in(steps, name, short):
            self._theirs(*call._replace(topk_indices_buffer=buffer[:, :0]))

        count = count_rows(step)
        groups = buffer.new_full((count, k), -1)  # a prefill that has no whole group has no chunk
        self._indexer.select(call.q_quant, call.weights, call.kv_cache, step, groups)
        if step.prefill is not None and step.prefill.shardq_gather_indices is not None:
            positions = positions[step.prefill.shardq_gather_indices]
        buffer[: call.hidden_states.shape[0]] = -1
        if count:
            self._expand(groups, positions[:count], call.index_kpool, seq_offset=1, out=buffer)
        return buffer


def _has_our_pages(call: PooledArguments) -> bool:
    """vLLM settles the size of its blocks only after the model is loaded."""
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
