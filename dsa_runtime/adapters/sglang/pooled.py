"""Our top-k in place of the kernels with which SGLang selects for models that pool their keys."""

from typing import Any

import torch
from torch import Tensor

from dsa_runtime.adapters.engines.indexers import EngineIndexers
from dsa_runtime.adapters.engines.patches import Function
from dsa_runtime.adapters.finding import find
from dsa_runtime.cache.grouping import Expansion, Grouping
from dsa_runtime.config.settings import KernelConfig
from dsa_runtime.indexer.token_writer import TokenWriter
from dsa_runtime.topk.mapping import map_positions
from dsa_runtime.topk.request import IndexMap

HY4 = "sglang.srt.models.hunyuan_v4_flash"


class PooledTopk:
    """Each method has the parameters of the SGLang function that it replaces. SGLang scores."""

    def __init__(self, indexers: EngineIndexers, flashinfer_tie_break: str | None) -> None:
        self._topk, self._kernels = indexers.topk, indexers.config.kernels
        self._flashinfer_tie_break = flashinfer_tie_break

    def paged(
        self,
        scores: Tensor,
        seq_lens: Tensor,
        page_tables: Tensor | None,
        out_page_indices: Tensor,
        page_size: int,
        out_raw_indices: Tensor | None = None,
        *,
        tie_break: str | None = None,
    ) -> None:
        """Write cache slots to `out_page_indices`, and positions to `out_raw_indices` if given."""
        rows, k = scores.shape[0], out_page_indices.shape[1]
        given = scores, seq_lens.reshape(-1)[:rows], k, None, tie_break
        out = out_page_indices[:rows]
        if out_raw_indices is None:
            self._topk(*given, out=out, page_table=page_tables, page_size=page_size)
        else:
            out.copy_(self._topk(*given, out=out_raw_indices[:rows]))
            map_positions(out, IndexMap(page_tables, page_size), self._kernels)

    def as_flashinfer(
        self,
        scores: Tensor,
        seq_lens: Tensor,
        page_tables: Tensor | None,
        out_page_indices: Tensor,
        page_size: int,
        out_raw_indices: Tensor | None = None,
    ) -> None:
        given = scores, seq_lens, page_tables, out_page_indices, page_size, out_raw_indices
        self.paged(*given, tie_break=self._flashinfer_tie_break)

    def paged_v2(
        self,
        scores: Tensor,
        seq_lens: Tensor,
        page_tables: Tensor | None,
        out_page_indices: Tensor,
        page_size: int,
        metadata: Tensor,
        out_raw_indices: Tensor | None = None,
        *,
        deterministic: bool = False,
        trigger_at_entry: bool = False,
    ) -> None:
        self.paged(scores, seq_lens, page_tables, out_page_indices, page_size, out_raw_indices)

    def paged_bf16(
        self,
        logits: Tensor,
        seq_lens: Tensor,
        page_table: Tensor,
        out_page_indices: Tensor,
        page_size: int,
    ) -> None:
        self.paged(logits, seq_lens, page_table, out_page_indices, page_size)

    def within_blocks(
        self,
        scores: Tensor,
        seq_lens: Tensor,
        page_table: Tensor,
        out_page_indices: Tensor,
        page_size: int,
    ) -> None:
        """The columns of `scores` are the keys of the candidate blocks that `page_table` lists."""
        self.paged(scores, seq_lens, page_table, out_page_indices, page_size)

    def as_deep_select(
        self,
        input: Tensor,
        topk: int,
        *,
        page_table: Tensor,
        page_size: int,
        end: Tensor | None = None,
        sorted_index: bool = False,
        output_idx: Tensor | None = None,
        idx_oob_fill_value: int = -1,
        abort_when_nan_found: bool = False,
    ) -> Tensor:
        out = None if output_idx is None else output_idx[:, :topk]
        out = self._topk(input, end, topk, out=out, page_table=page_table, page_size=page_size)
        return out if idx_oob_fill_value == -1 else out.masked_fill_(out < 0, idx_oob_fill_value)

    def ragged(
        self,
        scores: Tensor,
        seq_lens: Tensor,
        *,
        out_offsets: Tensor,
        out_indices: Tensor,
        row_starts: Tensor | None = None,
        deterministic: bool = False,
    ) -> None:
        k = out_indices.shape[1]
        self._topk(scores, seq_lens, k, row_starts, out=out_indices, offsets=out_offsets)

    def plus_offsets(
        self, scores: Tensor, lens: Tensor, *, out: Tensor, offsets: Tensor | None = None
    ) -> None:
        self._topk(scores, lens, out.shape[1], out=out, offsets=offsets)

    def values_and_indices(self, logits: Tensor, k: int) -> tuple[Tensor, Tensor]:
        """The result of an unsorted `torch.topk` along the last dimension."""
        k, rows = min(k, logits.shape[-1]), logits.flatten(0, -2).contiguous()
        indices = self._topk(rows, None, k) if k else rows.new_empty((len(rows), 0))
        indices = indices.long().view(*logits.shape[:-1], k)
        return logits.gather(-1, indices), indices

    def dense(
        self, selector: Any, scores: Tensor, k: int, *, sorted: bool = False
    ) -> tuple[Tensor, Tensor]:
        values, indices = self.values_and_indices(scores, k)
        if not sorted:
            return values, indices
        values, order = values.sort(dim=-1, descending=True, stable=True)
        return values, indices.gather(-1, order)

    def order_candidates(self, selector: Any, blocks: Tensor) -> Tensor:
        """Sort candidate blocks ascending, with -1 last.

        Later layers lay the blocks out as columns, and a tie goes to the first column.
        """
        return blocks.gather(-1, blocks.remainder(torch.iinfo(blocks.dtype).max).argsort(dim=-1))

    def expanded(
        self,
        logits: Tensor,
        group_lengths: Tensor,
        kpool: int,
        topk: int,
        page_table: Tensor | None = None,
        topk_offsets: Tensor | None = None,
        seq_lens: Tensor | None = None,
        row_starts: Tensor | None = None,
        out_rows: int | None = None,
        page_table_row_index: Tensor | None = None,
        topk_v2_plan: Tensor | None = None,
    ) -> Tensor:
        """Select pooled keys, and return their tokens."""
        lengths, starts = group_lengths.int(), None if row_starts is None else row_starts.int()
        keys = self._topk(logits, lengths, topk // kpool, starts)
        mapping = IndexMap(page_table, 1, page_table_row_index, topk_offsets)
        return tokens_of_keys(keys, kpool, seq_lens, mapping, out_rows or len(keys), self._kernels)

    def between(self, logits: Tensor, row_starts: Tensor, row_ends: Tensor, topk: int) -> Tensor:
        return self._topk(logits, (row_ends - row_starts).int(), topk, row_starts.int())

    def in_windows(
        self, score: Tensor, lengths: Tensor, topk: int, row_starts: Tensor | None = None
    ) -> Tensor:
        return self._topk(score, lengths, topk, row_starts)

    def hy4_select(
        self,
        theirs: Function,
        layer: Any,
        layout: Any,
        q_fp8: Tensor,
        weights: Tensor,
        decode: bool,
    ) -> Any:
        """HY4-Flash's decode calls FlashInfer directly, so we call the kernels around that call."""
        keys = layout.max_tokens // layer.ratio if decode else 0
        if not (keys and layer.group_budget):
            return theirs(layer, layout, q_fp8, weights, decode)
        module = find(HY4)
        positions, pages = layout.positions, layout.metadata.get_page_table_64()
        owners = layout.row_to_batch.contiguous()
        lengths = torch.empty_like(positions, dtype=torch.int32)
        width = -(-keys // 128) * 128  # SGLang's kernel is compiled for this width
        logits = module.indexpool_kernels.indexpool_logits(
            q_fp8, weights, pages, owners, positions, *layer._index_buffer(), width, lengths=lengths
        )
        picked = self._topk(logits, lengths, layer.group_budget)
        offsets = module._ragged_offsets(layout)
        return module.indexpool_kernels.indexpool_expand(
            picked, None, positions, pages, owners, offsets, layer.index_topk
        )


def tokens_of_keys(
    keys: Tensor,
    tokens_per_key: int,
    lengths: Tensor | None,
    mapping: IndexMap,
    rows: int,
    kernels: KernelConfig,
) -> Tensor:
    """The mapped tokens of the selected pooled `keys`, then the tokens not yet pooled, then -1.

    Args:
        lengths: each row's length in tokens. None leaves out the tokens that are not yet pooled.
        rows: how many rows to return. Those past the rows of `keys` are -1.
    """
    expansion = Expansion.GROUPS if lengths is None else Expansion.GROUPS_AND_TAIL
    grouping, (count, k) = Grouping(tokens_per_key, expansion), keys.shape
    lengths = None if lengths is None else lengths[:count]
    if mapping.offsets is not None:
        mapping = mapping._replace(offsets=mapping.offsets.reshape(-1)[:count])
    out = keys.new_empty(rows, grouping.result_width(k))
    if rows > count:
        out[count:] = -1
    TokenWriter(grouping, lengths, mapping, out[:count], kernels).write(keys)
    return out
