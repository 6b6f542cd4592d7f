"""Our indexer in place of vLLM's `sparse_attn_indexer`, reading vLLM's key cache where it lies."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dsa_runtime.adapters.engines.attaching import check_replaceable, check_unchanged
from dsa_runtime.adapters.engines.group_indexer import GroupIndexer, Observer
from dsa_runtime.adapters.finding import find
from dsa_runtime.adapters.vllm.windows import decode_windows, prefill_windows
from dsa_runtime.cache.paged import PagedKeyCache
from dsa_runtime.cache.windows import Windows

MODULE = "vllm.model_executor.layers.sparse_attn_indexer"
SEAM = f"{MODULE}:sparse_attn_indexer"
_METADATA = "vllm.v1.attention.backends.mla.indexer"
_DIGESTS = {
    SEAM: "b1eb2edaa8f5",
    f"{_METADATA}:DeepSeekV32IndexerDecodeMetadata": "c4f210b35b5c",
    f"{_METADATA}:DeepseekV32IndexerPrefillChunkMetadata": "2538b07492e5",
}


def check_vllm_unchanged() -> None:
    check_unchanged(_DIGESTS)


class IndexerArguments(NamedTuple):
    """The parameters of `sparse_attn_indexer`."""

    hidden_states: Tensor
    k_cache_prefix: Any
    kv_cache: Tensor
    q_quant: Tensor
    q_scale: Tensor | None
    k: Tensor | None
    weights: Tensor
    quant_block_size: int
    scale_fmt: str | None
    topk_tokens: int
    head_dim: int
    max_model_len: int
    total_seq_lens: int
    topk_indices_buffer: Tensor
    skip_k_cache_insert: bool
    use_pcp: bool
    pcp_shard_decode_requests: bool
    dense_mha_metadata_layer_name: Any
    use_fp4_cache: bool = False
    dcp_rank: int = 0
    dcp_world_size: int = 1
    cp_kv_cache_interleave_size: int = 1
    skip_topk_buffer_clear: bool = False
    candidate_blocks: Tensor | None = None
    candidate_block_size: int = 0
    candidate_write: bool = False
    topk_backend: str = "auto"
    logits_dtype: torch.dtype = torch.float32
    dcp_direct_topk_max_rows: int = 0


class VllmIndexer:
    """Called as `sparse_attn_indexer` is. It writes token positions, which vLLM maps later."""

    observer: Observer | None = None
    """Sees every selection that a layer makes, on every rank."""

    def __init__(self, ranks: GroupIndexer) -> None:
        check_replaceable(SEAM, IndexerArguments)
        self._ranks, self.theirs = ranks, find(SEAM)
        self._context = find("vllm.forward_context:get_forward_context")
        self._group = find("vllm.distributed:get_tp_group")
        self._name_of = find("vllm.utils.torch_utils:_resolve_layer_name")
        self._number_of = find("vllm.model_executor.models.utils:extract_layer_index")
        self._attends_densely = find(f"{MODULE}:should_skip_indexer_scoring")
        self._scales_are_bytes = find(f"{MODULE}:mqa_logits_use_mx_scales")
        self.left_to_vllm: set[str] = set()
        """The key caches of layers that call us with only part of their step."""
        self._last_prefill: tuple[Any, list[tuple[slice, Windows]]] = None, []

    def obstacle(self, layer: Any, heads: int, head_size: int, device: torch.device) -> str | None:
        """Why vLLM scores. None: we do. `layer` is the module, or the arguments that it passes."""
        if why := self._ranks.obstacle(device, heads, head_size):
            return why
        if layer.use_fp4_cache:
            return "the keys are mxfp4"
        if self._scales_are_bytes():
            return "on this GPU the keys' scales are bytes"
        if layer.dcp_world_size > 1:
            return "decode context parallelism divides the keys"
        if getattr(layer, "use_pcp", False):
            return "prefill context parallelism divides the rows"
        return None

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        call, context = IndexerArguments(*args, **kwargs), self._context()
        name, steps = self._name_of(call.k_cache_prefix), context.attn_metadata
        buffer, k = call.topk_indices_buffer, call.topk_tokens
        if call.candidate_blocks is not None or name in self.left_to_vllm:
            self.theirs(*call)
            return buffer
        rows, heads = call.q_quant.shape[:2]
        ours = self.obstacle(call, heads, call.head_dim, buffer.device) is None
        if not isinstance(steps, dict):  # vLLM measures the peak of memory with this step
            self.theirs(*call)
            if ours:
                self._ranks.reserve(rows, k, heads, buffer.device)
            return buffer

        step = steps[name]
        if not ours:
            self.theirs(*call)
        elif not (call.skip_k_cache_insert and call.skip_topk_buffer_clear):
            # Given no rows to score, vLLM only stores the step's keys and clears the buffer.
            empty = copy.copy(step)
            empty.num_decodes, empty.prefill = 0, None
            with standing_in(steps, name, empty):
                self.theirs(*call)
        attention = self._name_of(call.dense_mha_metadata_layer_name)
        if attention and self._attends_densely(
            steps.get(attention), context.cudagraph_runtime_mode
        ):
            return buffer
        if ours:
            self.select(call.q_quant, call.weights, call.kv_cache, step, buffer[:, :k])
        elif self._ranks.sync == "broadcast" and call.dcp_world_size == 1:
            shared = step.num_decode_tokens if _is_divided(step) else count_rows(step)
            self._ranks.on(self._group(), buffer.device).runtime.broadcast(buffer[:shared, :k])
        if self.observer is not None:
            self.observer(self._number_of(name), buffer[: count_rows(step), :k], step)
        return buffer

    def select(
        self, queries: Tensor, weights: Tensor, keys: Tensor, step: Any, out: Tensor
    ) -> None:
        """Score the step's rows against vLLM's cache of `keys`, and write positions to `out`."""
        cache, k = PagedKeyCache.wrap(keys), out.shape[1]
        group = None if self._ranks.sync == "replicated" else self._group()
        indexer = self._ranks.on(group, out.device)
        if count := step.num_decode_tokens:
            windows = decode_windows(step.decode, count, self._ranks)
            indexer.select(queries[:count], weights[:count], cache, windows, k=k, out=out[:count])
        if (prefill := step.prefill) is None:
            return
        if _is_divided(step):
            indexer, own = self._ranks.on(None, out.device), prefill.shardq_gather_indices
            if own is not None and own.shape[0] != queries.shape[0]:
                queries, weights = queries[own], weights[own]
        known, runs = self._last_prefill
        if known is not prefill:  # a step's layers share it
            runs = prefill_windows(prefill)
            self._last_prefill = prefill, runs
        for rows, windows in runs:
            indexer.select(queries[rows], weights[rows], cache, windows, k=k, out=out[rows])


@contextmanager
def standing_in(steps: dict[str, Any], name: str, other: Any) -> Iterator[None]:
    """Inside, the layer `name` sees `other` in place of its step's metadata."""
    step, steps[name] = steps[name], other
    try:
        yield
    finally:
        steps[name] = step


def _is_divided(step: Any) -> bool:
    """Whether each rank has prefill rows of its own (ShardQ), to which only it attends."""
    return step.prefill is not None and step.prefill.shardq_split is not None


def count_rows(step: Any) -> int:
    """Those at the top of the buffer that hold this step's selection."""
    if _is_divided(step):
        return int(step.prefill.shardq_query_start_loc_cpu[-1])
    return int(step.num_decode_tokens + step.num_prefill_tokens)
