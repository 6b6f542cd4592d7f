"""Our indexer in place of vLLM's `sparse_attn_indexer`, reading vLLM's own key cache."""

import copy
import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, ClassVar, NamedTuple, cast

import torch
from torch import Tensor

from dsa_runtime.adapters.engines.indexers import EngineIndexers, ScoringHooks
from dsa_runtime.adapters.engines.patches import Function, engine_attribute
from dsa_runtime.adapters.vllm.windows import decode_windows, prefill_windows
from dsa_runtime.cache.paged import PagedKeyCache
from dsa_runtime.cache.windows import Windows

MODULE = "vllm.model_executor.layers.sparse_attn_indexer"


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


class VllmIndexer(ScoringHooks):
    """`run` replaces `sparse_attn_indexer`. It writes positions, which vLLM maps later."""

    arguments: ClassVar[Callable[..., Any]] = IndexerArguments
    _context = engine_attribute("vllm.forward_context:get_forward_context")
    _group = engine_attribute("vllm.distributed:get_tp_group")
    _name_of = engine_attribute("vllm.utils.torch_utils:_resolve_layer_name")
    _attends_densely = engine_attribute(f"{MODULE}:should_skip_indexer_scoring")
    _scales_are_bytes = engine_attribute(f"{MODULE}:mqa_logits_use_mx_scales")

    def __init__(self, indexers: EngineIndexers) -> None:
        super().__init__(indexers)
        self.left_to_vllm: set[str] = set()
        """Names the key caches of the layers that call the function for only part of a step."""
        self.needs_schedule = False
        """Whether a layer of some model in this process may reach vLLM's own decode scorer."""
        self._last_prefill: tuple[Any, list[tuple[slice, Windows]]] = None, []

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

    def run(self, theirs: Function, *args: Any, **kwargs: Any) -> Tensor:
        call, steps = type(self).arguments(*args, **kwargs), self._context().attn_metadata
        name, buffer = self._name_of(call.k_cache_prefix), cast(Tensor, call.topk_indices_buffer)
        if getattr(call, "candidate_blocks", None) is not None or name in self.left_to_vllm:
            theirs(*call)
            return buffer
        rows, heads = call.q_quant.shape[:2]
        k = call.topk_tokens // getattr(call, "index_kpool", 1)
        why = self.why_untrusted or self.why_engine_scores(
            call, heads, call.head_dim, buffer.device
        )
        if not isinstance(steps, dict):  # vLLM measures its peak memory with this step
            theirs(*call)
            if why is None:
                self._indexers.reserve(rows, k, heads, buffer.device)
            return buffer

        step, layer = steps[name], layer_number(name)
        if why is not None or not self._can_score(call):
            self._monitor.engine_scores(layer, theirs, *call)
            if self._indexers.sync == "broadcast" or self._indexers.observer is not None:
                self._after_vllm_scored(call, steps, name)
        elif self._verifier.is_due():
            self._compare(theirs, call, steps, name)
        else:
            self._score_step(theirs, call, steps, name)
        if self._verifier.is_due() and call.dcp_world_size == 1 and self._selects(call, steps):
            shared = buffer[: _shared_rows(step), : self._columns(call)]
            self._verifier.across_ranks(layer, shared, self._group())
        return buffer

    def schedule(
        self,
        theirs: Function,
        context_lens: Tensor,
        block_size: int,
        num_sms: int,
        indices: Tensor | None = None,
    ) -> Any:
        """Plan DeepGEMM's decode only where it may still run. DeepGEMM refuses an empty plan."""
        if self.needs_schedule:
            return theirs(context_lens, block_size, num_sms, indices)
        return context_lens.new_empty(0, 2)

    def _compare(self, theirs: Function, call: Any, steps: dict[str, Any], name: str) -> None:
        result: Tensor = call.topk_indices_buffer[: count_rows(steps[name]), : self._columns(call)]

        def ours() -> Tensor:
            self._score_step(theirs, call, steps, name)
            return result

        def vllms() -> Tensor:
            theirs(*self._again(call))
            return result

        self._verifier.against_engine(f"layer {layer_number(name)}", ours, vllms)

    def _columns(self, call: Any) -> int:
        """How many of the buffer's columns hold a row's selection."""
        return int(call.topk_tokens)

    def _can_score(self, call: Any) -> bool:
        return True

    def _again(self, call: Any) -> Any:
        """The arguments with which vLLM can repeat a step that we have run."""
        return call

    def _selects(self, call: Any, steps: dict[str, Any]) -> bool:
        """False in a short prefill that attends densely, and reads no selection."""
        attention = self._name_of(getattr(call, "dense_mha_metadata_layer_name", ""))
        mode = self._context().cudagraph_runtime_mode
        return not (attention and self._attends_densely(steps.get(attention), mode))

    def _score_step(self, theirs: Function, call: Any, steps: dict[str, Any], name: str) -> None:
        step = steps[name]
        if not (call.skip_k_cache_insert and call.skip_topk_buffer_clear):
            # Given no rows to score, vLLM only stores the step's keys and clears the buffer.
            empty = copy.copy(step)
            empty.num_decodes, empty.prefill = 0, None
            with standing_in(steps, name, empty):
                theirs(*call)
        if self._selects(call, steps):
            self._select(call, step, name, call.topk_indices_buffer[:, : call.topk_tokens])

    def _after_vllm_scored(self, call: Any, steps: dict[str, Any], name: str) -> None:
        if self._selects(call, steps):
            step, out = steps[name], call.topk_indices_buffer[:, : call.topk_tokens]
            if self._indexers.sync == "broadcast" and call.dcp_world_size == 1:
                runtime = self._indexers.for_group(self._group(), out.device).runtime
                runtime.broadcast(out[: _shared_rows(step)])
            self._observe(name, out, step)

    def _observe(self, name: str, out: Tensor, step: Any) -> None:
        if self._indexers.observer is not None:
            self._indexers.observer(layer_number(name), out[: count_rows(step)], step)

    def _select(self, call: Any, step: Any, name: str, out: Tensor) -> None:
        """Score the step's rows against vLLM's key cache, and write the selected keys to `out`."""
        queries, weights, cache = call.q_quant, call.weights, PagedKeyCache.wrap(call.kv_cache)
        indexers, k = self._indexers, out.shape[1]
        # Where vLLM divides the prefill rows, one of its modes divides the decode rows too.
        alone = indexers.sync == "replicated" or (indexers.sync == "auto" and _is_divided(step))
        indexer = indexers.for_group(None if alone else self._group(), out.device)

        def select(rows: slice, windows: Windows) -> None:
            given = indexer, queries[rows], weights[rows], cache, windows
            indexers.select(*given, first_row=rows.start, k=k, out=out[rows])

        if count := step.num_decode_tokens:
            select(slice(0, count), decode_windows(step.decode, count, indexers))
        if (prefill := step.prefill) is not None:
            if _is_divided(step):
                indexer, own = indexers.for_group(None, out.device), prefill.shardq_gather_indices
                if own is not None and own.shape[0] != queries.shape[0]:
                    queries, weights = queries[own], weights[own]
            known, runs = self._last_prefill
            if known is not prefill:  # all layers of a step share one prefill's metadata
                runs = prefill_windows(prefill)
                self._last_prefill = prefill, runs
            for rows, windows in runs:
                select(rows, windows)
        self._monitor.scored(layer_number(name))
        self._observe(name, out, step)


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


def _shared_rows(step: Any) -> int:
    """How many rows at the top of the buffer are the same on every rank of the TP group."""
    return int(step.num_decode_tokens) if _is_divided(step) else count_rows(step)


def count_rows(step: Any) -> int:
    """How many rows at the top of the buffer hold this step's selection."""
    if _is_divided(step):
        return int(step.prefill.shardq_query_start_loc_cpu[-1])
    return int(step.num_decode_tokens + step.num_prefill_tokens)
