"""Our indexer in SGLang's layers whose FP8 keys each stand for several tokens.

SGLang projects, pools and stores the keys as before. It has no broadcast for these layers, so our
`Indexer` does all the communication of a sync mode.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor

from dsa_runtime.adapters.engines.indexers import EngineIndexers, ScoringHooks
from dsa_runtime.adapters.engines.patches import Function, engine_attribute
from dsa_runtime.adapters.engines.rows import request_of_rows
from dsa_runtime.adapters.sglang.pooled import tokens_of_keys
from dsa_runtime.cache.key_format import PAGE_TOKENS
from dsa_runtime.cache.paged import PagedKeyCache
from dsa_runtime.cache.windows import Windows
from dsa_runtime.indexing import Indexer
from dsa_runtime.topk.mapping import map_positions
from dsa_runtime.topk.request import IndexMap
from dsa_runtime.tracing import between_graphs


class PooledIndexer(ScoringHooks, ABC):
    """Serves one class of layer, whose methods are wrapped only when a model has such a layer."""

    _context = engine_attribute("sglang.srt.runtime_context")

    def __init__(self, indexers: EngineIndexers, tie_break: Callable[[Any], str | None]) -> None:
        super().__init__(indexers)
        self._tie_break = tie_break

    def why_engine_scores(self, layer: Any, device: torch.device) -> str | None:
        """Why SGLang scores in `layer`, or None if we score. A TP group's ranks all agree."""
        if why := self._indexers.why_engine_scores(device, layer.n_heads, layer.head_dim):
            return why
        parallel = self._context.get_parallel()
        if parallel.attn_cp_size > 1 or parallel.attn_dcp_size > 1:
            return "context parallelism divides the work"
        if self._context.get_memory().enable_hisparse:
            return "HiSparse moves the selected keys"
        if getattr(layer, "use_fp4_indexer", False):
            return "the keys are mxfp4"
        return None

    @abstractmethod
    def keys_selected(self, layer: Any) -> int: ...

    def _run(
        self, layer: Any, device: torch.device, ours: Callable[[], Tensor], theirs: Function
    ) -> Tensor:
        """Let `ours` or SGLang score. Neither function takes arguments."""
        if self.why_untrusted or self.why_engine_scores(layer, device):
            out: Tensor = self._monitor.engine_scores(layer.layer_id, theirs)
            return out
        return self._scored(layer, ours, theirs)

    def _scored(self, layer: Any, ours: Callable[[], Tensor], theirs: Function) -> Tensor:
        out = self._run_scorer(layer.layer_id, ours, theirs)
        if self._verifier.is_due():
            group = self._context.get_parallel().attn_tp_group
            self._verifier.across_ranks(layer.layer_id, out, group)
        return out

    def _indexer(self, device: torch.device, backend: Any) -> Indexer:
        group = self._context.get_parallel().attn_tp_group
        return self._indexers.for_group(group, device, self._tie_break(backend))


class DeepseekV4Indexer(PooledIndexer):
    """Writes the cache slots of the selected pooled keys into the step's metadata."""

    _capturer = engine_attribute(
        "sglang.srt.state_capturer.indexer_topk:get_global_indexer_capturer"
    )

    def keys_selected(self, layer: Any) -> int:
        return int(layer.index_topk)

    def forward(
        self,
        theirs: Function,
        backend: Any,
        x: Tensor,
        q_lora: Tensor,
        c4_indexer: Any,
        forward_batch: Any,
        alt_streams: Any = None,
        enable_multi_stream: bool = False,
        q_lora_ready: Any = None,
        skip_compressor: bool = False,
        q_lora_quant: Any = None,
    ) -> None:
        layer, batch = c4_indexer, forward_batch
        if (
            batch.forward_mode.is_idle()
            or self.why_untrusted
            or self.why_engine_scores(layer, x.device)
        ):
            options = alt_streams, enable_multi_stream, q_lora_ready, skip_compressor, q_lora_quant
            given = backend, x, q_lora, layer, batch, *options
            self._monitor.engine_scores(layer.layer_id, theirs, *given)
            return
        positions = backend.forward_metadata.core_metadata.positions
        rows = min(x.shape[0], q_lora.shape[0], positions.shape[0])
        inputs = x[:rows], q_lora[:rows], layer, positions[:rows], batch
        if enable_multi_stream:
            made = backend._forward_prepare_multi_stream(*inputs, alt_streams, q_lora_ready)
        else:
            quantised = q_lora_quant if rows == q_lora.shape[0] else None
            made = backend._forward_prepare_normal(*inputs, skip_compressor, quantised)

        def sglangs() -> Tensor:
            """For a comparison. The keys are stored already, and our positions must stay."""
            core = backend.forward_metadata.core_metadata
            positions = core.c4_sparse_raw_indices
            ours = None if positions is None else positions.clone()
            theirs(backend, x, q_lora, layer, batch, None, False, None, True, q_lora_quant)
            if ours is not None:
                positions.copy_(ours)
            return cast(Tensor, core.c4_sparse_page_indices)

        self._scored(layer, lambda: self._select(backend, layer, batch, *made), sglangs)

    @between_graphs
    def _select(
        self, backend: Any, layer: Any, batch: Any, queries: Tensor, weights: Tensor
    ) -> Tensor:
        pool, core = backend.token_to_kv_pool, backend.forward_metadata.core_metadata
        step, slots = backend.forward_metadata.indexer_metadata, core.c4_sparse_page_indices
        rows = min(queries.shape[0], slots.shape[0], step.compressed_seq_lens.shape[0])
        windows, capturer = _v4_windows(backend.forward_metadata, batch, rows), self._capturer()
        entries = core.c4_sparse_raw_indices
        observer = self._indexers.observer
        if entries is None and (capturer is not None or observer is not None):
            entries = slots.new_full((queries.shape[0], slots.shape[1]), -1)
        self._indexers.select(
            self._indexer(slots.device, backend.dsa_topk_backend),
            queries[:rows],
            weights[:rows, :, 0],
            PagedKeyCache.wrap(pool.get_index_k_with_scale_buffer(layer_id=layer.layer_id)),
            windows,
            k=slots.shape[1],
            slots=entries is None,
            out=(slots if entries is None else entries)[:rows],
        )
        if entries is not None:
            if observer is not None:
                observer(layer.layer_id, entries[:rows], batch)
            mapped = slots[:rows].copy_(entries[:rows])
            map_positions(mapped, windows.mapping, self._indexers.config.kernels)
        if capturer is not None:
            capturer.capture(pool.layer_mapping[layer.layer_id].compress_layer_id, entries)
        return cast(Tensor, slots)


def _v4_windows(metadata: Any, batch: Any, rows: int) -> Windows:
    """SGLang repeats a request's page table for each of its rows.

    In an eager prefill we keep one for each request, so that its rows share the reading of its
    keys. A graph's requests change between replays, and a split or rewritten batch has other rows.
    """
    step = metadata.indexer_metadata
    windows = Windows(step.page_table[:rows], step.compressed_seq_lens.reshape(-1)[:rows])
    if (
        batch.forward_mode.name not in ("EXTEND", "MIXED")
        or step.use_prefill_cuda_graph
        or metadata.late_layer_tail is not None
        or batch._original_forward_mode is not None
        or batch.tbo_parent_token_range is not None
        or not 0 < sum(batch.extend_seq_lens_cpu) <= rows
    ):
        return windows
    known: dict[int, Windows] = vars(step).setdefault("dsa_runtime_windows", {})  # for all layers
    if rows not in known:
        ends = batch.extend_seq_lens.cumsum(0, dtype=torch.int32)
        owners = request_of_rows(ends, rows)
        known[rows] = Windows(windows.page_table[ends - 1], windows.lengths, owners)
    return known[rows]


class GlmFlashIndexer(PooledIndexer):
    """Returns the tokens of the selected pooled keys, and then the tokens not yet pooled."""

    _pool = engine_attribute("sglang.srt.model_executor.forward_context:get_token_to_kv_pool")
    _pooled_table = engine_attribute(
        "sglang.srt.layers.attention.dsa.kpool_fp8_index:build_pooled_page_table_64"
    )

    def keys_selected(self, layer: Any) -> int:
        return int(layer.index_topk // layer.index_kpool)

    @between_graphs
    def decode(
        self,
        theirs: Function,
        layer: Any,
        forward_batch: Any,
        layer_id: int,
        q_fp8: Tensor,
        weights: Tensor,
        metadata: Any,
    ) -> Tensor:
        """Decode, verify and draft steps. Each row has its own row of the page table."""
        call = layer, forward_batch, layer_id, q_fp8, weights, metadata
        return self._run(layer, q_fp8.device, lambda: self._decode(*call), lambda: theirs(*call))

    def _decode(
        self, layer: Any, batch: Any, layer_id: int, q_fp8: Tensor, weights: Tensor, metadata: Any
    ) -> Tensor:
        mode = batch.forward_mode
        drafts = mode.is_target_verify() or mode.is_draft_extend_v2()
        tokens = metadata.get_seqlens_expanded() if drafts else metadata.get_seqlens_int32()
        keys, _, table, *_ = layer._get_kpool_decode_metadata(
            metadata, metadata.get_page_table_64(), tokens, PAGE_TOKENS, False
        )
        windows = Windows(table[: tokens.shape[0]], keys)
        slots, offsets, _ = layer._kpool_fused_topk_mapping(metadata)
        mapping = IndexMap(slots, 1, None, offsets)
        return self._select(layer, layer_id, q_fp8, weights, metadata, windows, tokens, mapping)

    @between_graphs
    def prefill(
        self,
        theirs: Function,
        layer: Any,
        forward_batch: Any,
        layer_id: int,
        q_fp8: Tensor,
        weights: Tensor,
        metadata: Any,
    ) -> Tensor:
        call = layer, forward_batch, layer_id, q_fp8, weights, metadata
        return self._run(layer, q_fp8.device, lambda: self._prefill(*call), lambda: theirs(*call))

    def _prefill(
        self, layer: Any, batch: Any, layer_id: int, q_fp8: Tensor, weights: Tensor, metadata: Any
    ) -> Tensor:
        plan = metadata.attn_metadata.kpool_extend_plan
        table = self._pooled_table(metadata.attn_metadata.real_page_table, layer.index_kpool)
        windows = Windows(table, plan.pooled_seq_lens_expanded, metadata.get_token_to_batch_idx())
        slots, offsets, owners = layer._kpool_fused_topk_mapping(
            metadata, plan.ragged_paged_page_table, plan.ragged_paged_page_table_row_index
        )
        tokens, mapping = plan.seq_lens_expanded, IndexMap(slots, 1, owners, offsets)
        return self._select(layer, layer_id, q_fp8, weights, metadata, windows, tokens, mapping)

    def _select(
        self,
        layer: Any,
        layer_id: int,
        queries: Tensor,
        weights: Tensor,
        metadata: Any,
        windows: Windows,
        tokens: Tensor,
        mapping: IndexMap,
    ) -> Tensor:
        """`windows` count pooled keys, and `tokens` is each row's length in tokens."""
        rows = tokens.shape[0]
        keys = self._indexers.select(
            self._indexer(queries.device, metadata.topk_backend),
            queries[:rows],
            weights[:rows, :, 0],
            PagedKeyCache.wrap(layer._get_index_k_read_buffer(self._pool(), layer_id)),
            windows,
            k=self.keys_selected(layer),
        )
        if self._indexers.observer is not None:
            self._indexers.observer(layer_id, keys, metadata)
        given = keys, layer.index_kpool, tokens, mapping
        return tokens_of_keys(*given, queries.shape[0], self._indexers.config.kernels)
