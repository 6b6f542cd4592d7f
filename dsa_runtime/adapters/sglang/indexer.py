"""Our indexer in place of the scoring and selecting methods of SGLang's `Indexer`.

SGLang projects, quantises and stores the keys as before. We read them in SGLang's own cache.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from dsa_runtime.adapters.engines.indexers import EngineIndexers, ScoringHooks
from dsa_runtime.adapters.engines.patches import Function, engine_attribute
from dsa_runtime.adapters.sglang.topk import TopkTransformMethod, page_table_of
from dsa_runtime.cache.key_format import PAGE_TOKENS
from dsa_runtime.cache.paged import PagedKeyCache
from dsa_runtime.cache.windows import Windows
from dsa_runtime.topk.mapping import map_positions
from dsa_runtime.topk.request import UNMAPPED, IndexMap
from dsa_runtime.tracing import between_graphs

_Call = tuple[Any, Any, int, Tensor, Tensor]
"""The layer, the forward batch, the layer's number, the queries and the weights."""


class SGLangIndexer(ScoringHooks):
    """`tie_break` gives the tie-break that goes with one of SGLang's top-k backends."""

    _settings = engine_attribute("sglang.srt.environ:envs")
    _parallel = engine_attribute("sglang.srt.runtime_context:get_parallel")
    _pool = engine_attribute("sglang.srt.model_executor.forward_context:get_token_to_kv_pool")
    _striped = engine_attribute("sglang.srt.layers.attention.kv_shard_hooks:get_kv_shard_pool")

    def __init__(self, indexers: EngineIndexers, tie_break: Callable[[Any], str | None]) -> None:
        super().__init__(indexers)
        self._tie_break = tie_break

    def why_engine_scores(self, layer: Any, pool: Any, device: torch.device) -> str | None:
        """Why SGLang scores in `layer`, or None if we score. A TP group's ranks all agree."""
        if why := self._indexers.why_engine_scores(device, layer.n_heads, layer.head_dim):
            return why
        if layer._INDEX_K_DTYPE != "fp8":
            return f"the keys are {layer._INDEX_K_DTYPE}"
        if layer.linear_gate is not None:
            return "a gate picks the heads"
        if self._parallel().attn_dcp_size > 1:
            return "decode context parallelism divides the keys"
        if layer.dsa_enable_prefill_cp:
            return "prefill context parallelism divides the rows"
        if layer.logits_with_pp_recv and self._indexers.config.scorer is None:
            return "a pipeline stage's receive occupies a multiprocessor that our scorer would need"
        if self._striped(pool) is not None:
            return "the cache's pages are spread over the ranks"
        if pool is not None and pool.index_page_size != PAGE_TOKENS:
            return f"a page holds {pool.index_page_size} keys"
        return None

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
        call = layer, forward_batch, layer_id, q_fp8, weights
        return self._run(theirs, call, metadata, (), self._decode_rows)

    def _decode_rows(self, call: _Call, metadata: Any) -> Tensor:
        rows, table = sum(metadata.get_dsa_extend_len_cpu()), metadata.get_page_table_64()
        sequences = metadata.get_seqlens_int32().shape[0]
        # A request's draft rows repeat its page table. If they share one, its keys are read once.
        even = 0 < sequences < rows == table.shape[0] and rows % sequences == 0
        each = rows // sequences if even else 1
        owners = self._indexers.owners(rows, each, table.device)
        windows = Windows(table[:rows:each], metadata.get_seqlens_expanded()[:rows], owners)
        return self._select(*call, metadata, windows, None, None)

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
        topk_result: Tensor | None = None,
        x: Tensor | None = None,
    ) -> Tensor:
        """Prefill and mixed steps. A prefill graph passes `topk_result`, filled with -1."""
        call = layer, forward_batch, layer_id, q_fp8, weights
        ours = functools.partial(self._prefill_rows, out=topk_result)
        return self._run(theirs, call, metadata, (topk_result, x), ours)

    def _prefill_rows(self, call: _Call, metadata: Any, out: Tensor | None) -> Tensor:
        layer, forward_batch, *_ = call
        lengths, owners = metadata.get_seqlens_expanded(), metadata.get_token_to_batch_idx()
        table = metadata.get_page_table_64()  # in a prefill, SGLang cuts it to the longest request
        windows = Windows(table, lengths, owners, table.shape[1] * PAGE_TOKENS)
        bounds = metadata.attn_metadata.shard_q_bounds
        split = layer._indexer_tp_split(forward_batch, lengths.shape[0], bounds)
        return self._select(*call, metadata, windows, split, out)

    def short_batch(
        self,
        theirs: Function,
        layer: Any,
        x: Tensor,
        positions: Tensor,
        forward_batch: Any,
        layer_id: int,
        act_quant: Any,
        metadata: Any,
        return_indices: bool = True,
        *,
        num_tokens: int | None = None,
        topk_result: Tensor | None = None,
    ) -> Tensor | None:
        """No sequence is longer than k, so nothing is scored. This hook only feeds the observer."""
        call = layer, x, positions, forward_batch, layer_id, act_quant
        asking = self._asking_for_positions(metadata)
        out: Tensor | None = theirs(
            *call, asking, return_indices, num_tokens=num_tokens, topk_result=topk_result
        )
        if return_indices and (filled := topk_result if out is None else out) is not None:
            self._observed(filled, layer_id, forward_batch, metadata)
        return out

    def _run(
        self,
        theirs: Function,
        call: _Call,
        metadata: Any,
        more: tuple[Any, ...],
        ours: Callable[[_Call, Any], Tensor],
    ) -> Tensor:
        """Let `ours` or SGLang score. SGLang's method takes `more` after the metadata."""
        layer, forward_batch, layer_id, queries, _ = call
        if self.why_untrusted or self.why_engine_scores(layer, self._pool(), queries.device):
            asking = self._asking_for_positions(metadata)
            out: Tensor = self._monitor.engine_scores(layer_id, theirs, *call, asking, *more)
            self._observed(out, layer_id, forward_batch, metadata)
        else:
            out = self._run_scorer(
                layer_id, lambda: ours(call, metadata), lambda: theirs(*call, metadata, *more)
            )
        if self._verifier.is_due() and self._is_on_every_rank(metadata):
            self._verifier.across_ranks(layer_id, out, self._parallel().attn_tp_group)
        return out

    def _is_on_every_rank(self, metadata: Any) -> bool:
        """Whether every rank of the TP group should hold the same result as a layer returns."""
        divided = metadata.attn_metadata.shard_q_bounds or self._parallel().attn_dcp_size > 1
        return not divided and self._indexers.sync != "broadcast"

    def _select(
        self,
        layer: Any,
        forward_batch: Any,
        layer_id: int,
        queries: Tensor,
        weights: Tensor,
        metadata: Any,
        windows: Windows,
        split: Any,
        out: Tensor | None,
    ) -> Tensor:
        """`queries` may end in padding rows. `split` says how SGLang divides rows among ranks."""
        rows, device, k = windows.lengths.shape[0], queries.device, layer.index_topk
        # Every rank asks for the keys, since SGLang may have to send them from another rank.
        cache = PagedKeyCache.wrap(layer._get_index_k_read_buffer(self._pool(), layer_id))
        if out is None:
            out = torch.empty(queries.shape[0], k, dtype=torch.int32, device=device)
            if split is not None:
                out.fill_(-1)
            elif rows < out.shape[0]:
                out[rows:] = -1
        group, sync = self._parallel().attn_tp_group, self._indexers.sync
        if not rows or (split is None and sync == "broadcast" and group.rank_in_group):
            return out  # SGLang broadcasts whatever a layer returns

        mapping = self._mapping(metadata, rows)
        slots = (
            self._indexers.observer is None
            and mapping.page_size == PAGE_TOKENS
            and mapping.page_table is metadata.get_page_table_64()
        )
        own = slice(0, rows) if split is None else slice(split.row_lo, split.row_hi)
        gathers = split is not None and split.gather
        together = group if split is None and sync != "broadcast" else None
        part = self._indexers.select(
            self._indexers.for_group(together, device, self._tie_break(metadata.topk_backend)),
            queries[own],
            weights[own, :, 0],
            cache,
            windows if split is None else windows.take(own),
            first_row=own.start,
            k=k,
            slots=slots,
            out=None if gathers else out[own],
            keep_first=layer.num_init_tokens,
            keep_last=layer.num_local_tokens,
        )
        if gathers:
            split.group.all_gatherv(part, sizes=split.rows_per_rank, output=out[:rows])
        if self._indexers.observer is not None:
            self._indexers.observer(layer_id, out[:rows], forward_batch)
        if not slots:
            map_positions(out[:rows], mapping, self._indexers.config.kernels)
        return out

    def _asking_for_positions(self, metadata: Any) -> Any:
        if self._indexers.observer is None:
            return metadata
        return dataclasses.replace(metadata, force_unfused_topk=True)

    def _observed(self, out: Tensor, layer_id: int, forward_batch: Any, metadata: Any) -> None:
        """Show the observer the positions that SGLang returned, and map them for its attention."""
        if self._indexers.observer is not None:
            rows = min(out.shape[0], metadata.get_seqlens_expanded().shape[0])
            self._indexers.observer(layer_id, out[:rows], forward_batch)
            map_positions(out[:rows], self._mapping(metadata, rows), self._indexers.config.kernels)

    def _mapping(self, metadata: Any, rows: int) -> IndexMap:
        """The mapping that SGLang's `topk_transform` would apply to positions in this step."""
        if metadata.force_unfused_topk or not self._settings.SGLANG_DSA_FUSE_TOPK.get():
            return UNMAPPED
        if metadata.topk_transform_method == TopkTransformMethod.RAGGED:
            return IndexMap(offsets=metadata.attn_metadata.topk_indices_offset[:rows])
        table, page_size = page_table_of(metadata.attn_metadata)
        owners = metadata.get_token_to_batch_idx()
        return IndexMap(table, page_size, None if owners is None else owners[:rows])
