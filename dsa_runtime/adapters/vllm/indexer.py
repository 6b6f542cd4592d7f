"""Our indexer in place of vLLM's `sparse_attn_indexer`, reading vLLM's own key cache."""

import copy
import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from dsa_runtime.adapters.engines.attaching import check_replaceable, check_unchanged, put_in_place
from dsa_runtime.adapters.engines.indexers import EngineIndexers
from dsa_runtime.adapters.finding import find
from dsa_runtime.adapters.vllm.windows import decode_windows, prefill_windows
from dsa_runtime.cache.paged import PagedKeyCache
from dsa_runtime.cache.windows import Windows

MODULE = "vllm.model_executor.layers.sparse_attn_indexer"
FUNCTION = f"{MODULE}:sparse_attn_indexer"
_METADATA = "vllm.v1.attention.backends.mla.indexer"
_DIGESTS = {
    FUNCTION: "b1eb2edaa8f5",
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
    """Called in place of `sparse_attn_indexer`. It writes positions, which vLLM maps later."""

    target: ClassVar[str] = FUNCTION
    arguments: ClassVar[Callable[..., Any]] = IndexerArguments

    def __init__(self, indexers: EngineIndexers) -> None:
        check_replaceable(self.target, type(self).arguments)
        self._indexers, self.theirs = indexers, find(self.target)
        self._context = find("vllm.forward_context:get_forward_context")
        self._group = find("vllm.distributed:get_tp_group")
        self._name_of = find("vllm.utils.torch_utils:_resolve_layer_name")
        self._attends_densely = find(f"{MODULE}:should_skip_indexer_scoring")
        self._scales_are_bytes = find(f"{MODULE}:mqa_logits_use_mx_scales")
        self.left_to_vllm: set[str] = set()
        """Names the key caches of the layers that call the function for only part of a step."""
        self._last_prefill: tuple[Any, list[tuple[slice, Windows]]] = None, []

    def install(self) -> Callable[..., Tensor]:
        """Take the function's place, and return the replacement."""
        call = functools.wraps(self.theirs)(lambda *args, **kwargs: self(*args, **kwargs))
        ours: Callable[..., Tensor] = find(f"{MODULE}:eager_break_during_capture")(call)
        put_in_place(self.target, ours)
        return ours

    def why_engine_scores(
        self, layer: Any, heads: int, head_size: int, device: torch.device
    ) -> str | None:
        """Why vLLM scores, or None if we score. `layer` is a module or a call's arguments."""
        if why := self._indexers.why_engine_scores(device, heads, head_size):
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
        call, context = type(self).arguments(*args, **kwargs), self._context()
        name, steps = self._name_of(call.k_cache_prefix), context.attn_metadata
        buffer: Tensor = call.topk_indices_buffer
        if getattr(call, "candidate_blocks", None) is not None or name in self.left_to_vllm:
            self.theirs(*call)
            return buffer
        rows, heads = call.q_quant.shape[:2]
        k = call.topk_tokens // getattr(call, "index_kpool", 1)
        we_score = self.why_engine_scores(call, heads, call.head_dim, buffer.device) is None
        if not isinstance(steps, dict):  # vLLM measures its peak memory with this step
            self.theirs(*call)
            if we_score:
                self._indexers.reserve(rows, k, heads, buffer.device)
            return buffer
        selected, observer = (
            self._run_step(call, context, name, k, we_score),
            self._indexers.observer,
        )
        if selected is not None and observer is not None:
            observer(layer_number(name), selected, steps[name])
        return buffer

    def _run_step(
        self, call: Any, context: Any, name: str, k: int, we_score: bool
    ) -> Tensor | None:
        """Fill vLLM's buffer. Returns the `[rows, k]` selected keys, or None if there are none."""
        steps, buffer = context.attn_metadata, call.topk_indices_buffer
        step = steps[name]
        if not we_score:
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
            return None
        if we_score:
            self._select(call, step, buffer[:, :k])
        elif self._indexers.sync == "broadcast" and call.dcp_world_size == 1:
            shared = step.num_decode_tokens if _is_divided(step) else count_rows(step)
            runtime = self._indexers.for_group(self._group(), buffer.device).runtime
            runtime.broadcast(buffer[:shared, :k])
        selected: Tensor = buffer[: count_rows(step), :k]
        return selected

    def _select(self, call: Any, step: Any, out: Tensor) -> None:
        """Score the step's rows against vLLM's key cache, and write the selected keys to `out`."""
        queries, weights, keys = call.q_quant, call.weights, call.kv_cache
        cache, k = PagedKeyCache.wrap(keys), out.shape[1]
        group = None if self._indexers.sync == "replicated" else self._group()
        indexer = self._indexers.for_group(group, out.device)
        if count := step.num_decode_tokens:
            windows = decode_windows(step.decode, count, self._indexers)
            indexer.select(queries[:count], weights[:count], cache, windows, k=k, out=out[:count])
        if (prefill := step.prefill) is None:
            return
        if _is_divided(step):
            indexer, own = self._indexers.for_group(None, out.device), prefill.shardq_gather_indices
            if own is not None and own.shape[0] != queries.shape[0]:
                queries, weights = queries[own], weights[own]
        known, runs = self._last_prefill
        if known is not prefill:  # all layers of a step share one prefill's metadata
            runs = prefill_windows(prefill)
            self._last_prefill = prefill, runs
        for rows, windows in runs:
            indexer.select(queries[rows], weights[rows], cache, windows, k=k, out=out[rows])


@functools.cache
def layer_number(name: str) -> int:
    """From a module's dotted name. LongCat's "layers.3.self_attn.1" is attention layer 7."""
    numbers = [int(part) for part in name.split(".") if part.isdigit()]
    return functools.reduce(lambda layer, attention: 2 * layer + attention, numbers, 0)


@contextmanager
def standing_in(steps: dict[str, Any], name: str, other: Any) -> Iterator[None]:
    """Within the block, the layer `name` sees `other` in place of its step's metadata."""
    step, steps[name] = steps[name], other
    try:
        yield
    finally:
        steps[name] = step


def _is_divided(step: Any) -> bool:
    """Whether vLLM's ShardQ gives each rank its own prefill rows to select and attend for."""
    return step.prefill is not None and step.prefill.shardq_split is not None


def count_rows(step: Any) -> int:
    """How many rows at the top of the buffer hold this step's selection."""
    if _is_divided(step):
        return int(step.prefill.shardq_query_start_loc_cpu[-1])
    return int(step.num_decode_tokens + step.num_prefill_tokens)
