"""SGLang's `DSAIndexerMetadata`: one forward pass's tables, and the backend that selects for it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from dsa_runtime.adapters.sglang.topk import DSATopKBackend, TopkTransformMethod
from dsa_runtime.config.settings import RuntimeConfig


@dataclass(frozen=True)
class DSAIndexerMetadata:
    """`attn_metadata` is SGLang's `DSAMetadata`, or anything with the attributes that you use."""

    attn_metadata: Any
    topk_transform_method: TopkTransformMethod
    topk_backend: DSATopKBackend = DSATopKBackend.NATIVE
    paged_mqa_schedule_metadata: Tensor | None = None
    paged_mqa_ctx_lens_2d: Tensor | None = None
    force_unfused_topk: bool = False
    dcp_size: int = 1
    packed_extend_topk: bool = False
    indexer_page_table: Tensor | None = None
    config: RuntimeConfig | None = field(default=None, kw_only=True)

    def get_seqlens_int32(self) -> Any:
        """Each request's length in tokens."""
        return self.attn_metadata.cache_seqlens_int32

    def get_seqlens_expanded(self) -> Any:
        """Each row's window length."""
        return self.attn_metadata.dsa_seqlens_expanded

    def get_page_table_1(self) -> Any:
        """The cache slot of each request's every token."""
        return self.attn_metadata.page_table_1

    def get_page_table_64(self) -> Any:
        """The page table through which the indexer reads its keys."""
        own = self.indexer_page_table
        return self.attn_metadata.real_page_table if own is None else own

    def get_logical_page_table(self) -> Any:
        """The page table before the cache translates its pages."""
        table = getattr(self.attn_metadata, "indexer_logical_page_table", None)
        return table if table is not None else self.get_page_table_64()

    def get_indexer_kvcache_range(self) -> Any:
        """Each row's first key and end, among the batch's keys laid end to end."""
        return self.attn_metadata.indexer_k_start_end

    def get_indexer_kvcache_start_cpu(self) -> Any:
        """Each row's first key, on the host."""
        return self.attn_metadata.indexer_k_start_cpu

    def get_indexer_seq_len(self) -> Any:
        """The lengths of the requests that this rank scores."""
        return self.attn_metadata.indexer_seq_lens

    def get_indexer_seq_len_cpu(self) -> Any:
        """`get_indexer_seq_len()` on the host."""
        return self.attn_metadata.indexer_seq_lens_cpu

    def get_dsa_extend_len_cpu(self) -> Any:
        """How many rows each request has in this step, as a list."""
        return self.attn_metadata.dsa_extend_seq_lens_list

    def get_token_to_batch_idx(self) -> Any:
        """Each row's request."""
        return self.attn_metadata.token_to_batch_idx

    def topk_transform(
        self,
        logits: Tensor,
        topk: int,
        ks: Tensor | None = None,
        cu_seqlens_q: Tensor | None = None,
        ke_offset: Tensor | None = None,
        batch_idx_list: Sequence[int] | Tensor | None = None,
        topk_indices_offset_override: Tensor | None = None,
    ) -> Tensor:
        """Select for the whole forward pass or, with the optional arguments, for a chunk of it.

        Args:
            ks: `[rows]` first column of each window.
            cu_seqlens_q: the number of rows of each request. Despite its name, not cumulative.
            ke_offset: `[rows]` window lengths. None: `get_seqlens_expanded()`.
            batch_idx_list: the page table's row for each request.
            topk_indices_offset_override: `[rows]` RAGGED offsets.
        """
        bounds, offsets = None, topk_indices_offset_override
        if offsets is None and cu_seqlens_q is None:
            bounds = getattr(self.attn_metadata, "cu_seqlens_q", None)
            offsets = getattr(self.attn_metadata, "topk_indices_offset", None)
        elif offsets is None and cu_seqlens_q is not None:
            bounds = torch.nn.functional.pad(cu_seqlens_q.cumsum(0, dtype=torch.int32), (1, 0))
            offsets = bounds[:-1].repeat_interleave(cu_seqlens_q, output_size=len(logits))
        return self.topk_backend.topk_transform(
            logits=logits,
            lengths=self.get_seqlens_expanded() if ke_offset is None else ke_offset,
            topk=topk,
            topk_transform_method=self.topk_transform_method,
            attn_metadata=self.attn_metadata,
            cu_seqlens_q_topk=bounds,
            topk_indices_offset=offsets,
            row_starts=ks,
            batch_idx_list=batch_idx_list,
            force_unfused_topk=self.force_unfused_topk,
            packed_extend_topk=self.packed_extend_topk,
            **({} if self.config is None else {"config": self.config}),
        )
