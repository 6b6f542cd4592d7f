"""Our top-k in place of the kernels with which SGLang selects for models that pool their keys.

Each function has the parameters of the ones that it replaces. SGLang still scores.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from dsa_runtime.adapters.engines.attaching import check_unchanged, put_in_place, replace
from dsa_runtime.adapters.finding import find
from dsa_runtime.cache.grouping import Expansion, Grouping
from dsa_runtime.config.settings import KernelConfig
from dsa_runtime.indexer.token_writer import TokenWriter
from dsa_runtime.topk.mapping import map_positions
from dsa_runtime.topk.request import IndexMap
from dsa_runtime.topk.select import select_topk

_KERNELS = "sglang.kernels.ops.attention"
_LAYERS = "sglang.srt.layers.attention"
_V41 = f"{_LAYERS}.dsv4.v41_indexer.selector"
_KPOOL = f"{_LAYERS}.dsa.kpool_fp8_index"
_HY4 = "sglang.srt.models.hunyuan_v4_flash"
_HY4_SELECT = f"{_HY4}:FlashIndexPool._select"
_DIGESTS = {_HY4_SELECT: "3f8b50c16ec3"}


def attach_deepseek_v4(kernels: KernelConfig, flashinfer_tie_break: str | None) -> None:
    replace(_v4_kernels(kernels, flashinfer_tie_break))


def attach_deepseek_v41(kernels: KernelConfig, flashinfer_tie_break: str | None) -> None:
    within_blocks = functools.partial(_within_blocks, kernels=kernels)
    paged_bf16 = functools.partial(_paged_bf16, kernels=kernels)
    replace(
        {
            **_v4_kernels(kernels, flashinfer_tie_break),
            f"{_KERNELS}.dsv4.topk:topk_transform_ragged_v2": _ragged,
            f"{_KERNELS}.dsv4.topk:topk_transform_bf16_small": within_blocks,
            f"{_KERNELS}.deep_select:topk_page_transform": _as_deep_select,
            f"{_LAYERS}.dsv4.indexer:topk_transform_paged_bf16": paged_bf16,
            f"{_V41}:_sgl_kernel_ragged": _plus_offsets,
            f"{_V41}:TopKSelector.dense": _dense,
            f"{_V41}:TopKSelector.order_candidates": _ascending,
        }
    )


def attach_glm_flash(kernels: KernelConfig) -> None:
    ours = functools.partial(_groups_and_tail, kernels=kernels)
    replace({f"{_KPOOL}:topk_from_pooled_history_logits": ours})


def attach_qwen() -> None:
    replace(
        {
            f"{_LAYERS}.qsa.kernel:qsa_fast_topk": _between,
            f"{_KERNELS}.fast_topk:fast_topk": _in_windows,
        }
    )


def attach_hy4_flash() -> None:
    """Its decode calls FlashInfer directly, so there we call SGLang's two kernels ourselves."""
    check_unchanged(_DIGESTS)
    module, theirs = find(_HY4), find(_HY4_SELECT)
    kernels = module.indexpool_kernels
    if find(f"{_HY4}:_topk") is _values_and_places:
        return

    def select(self: Any, layout: Any, q_fp8: Tensor, weights: Tensor, decode: bool) -> Any:
        groups = layout.max_tokens // self.ratio if decode else 0
        if not (groups and self.group_budget):
            return theirs(self, layout, q_fp8, weights, decode)
        positions, pages = layout.positions, layout.metadata.get_page_table_64()
        owners = layout.row_to_batch.contiguous()
        lengths = torch.empty_like(positions, dtype=torch.int32)
        width = -(-groups // 128) * 128  # as SGLang's, whose kernel is compiled for it
        logits = kernels.indexpool_logits(
            q_fp8, weights, pages, owners, positions, *self._index_buffer(), width, lengths=lengths
        )
        picked = select_topk(logits, lengths, self.group_budget)
        offsets = module._ragged_offsets(layout)
        return kernels.indexpool_expand(
            picked, None, positions, pages, owners, offsets, self.index_topk
        )

    replace({f"{_HY4}:_topk": _values_and_places})
    put_in_place(_HY4_SELECT, functools.wraps(theirs)(select))


def _v4_kernels(
    kernels: KernelConfig, flashinfer_tie_break: str | None
) -> dict[str, Callable[..., Any]]:
    paged = functools.partial(_paged, kernels=kernels)
    as_flashinfer = functools.partial(paged, tie_break=flashinfer_tie_break)
    planned = functools.partial(_paged_v2, kernels=kernels)
    return {
        f"{_KERNELS}.dsv4.topk:topk_transform_paged": paged,
        f"{_KERNELS}.dsv4.topk:topk_transform_paged_v2": planned,
        f"{_LAYERS}.dsv4.indexer:topk_transform_pytorch_vectorized": paged,
        f"{_LAYERS}.dsv4.indexer:topk_transform_flashinfer_fused": as_flashinfer,
        f"{_LAYERS}.dsv4.indexer:topk_transform_flashinfer_unfused": as_flashinfer,
    }


def _paged(
    scores: Tensor,
    seq_lens: Tensor,
    page_tables: Tensor | None,
    out_page_indices: Tensor,
    page_size: int,
    out_raw_indices: Tensor | None = None,
    *,
    kernels: KernelConfig,
    tie_break: str | None = None,
) -> None:
    rows, k = scores.shape[0], out_page_indices.shape[1]
    window, out = (scores, seq_lens.reshape(-1)[:rows], k, None, tie_break), out_page_indices[:rows]
    if out_raw_indices is None:
        select_topk(*window, out=out, page_table=page_tables, page_size=page_size)
    else:
        out.copy_(select_topk(*window, out=out_raw_indices[:rows]))
        map_positions(out, IndexMap(page_tables, page_size), kernels)


def _paged_v2(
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
    kernels: KernelConfig,
) -> None:
    given = scores, seq_lens, page_tables, out_page_indices, page_size
    _paged(*given, out_raw_indices, kernels=kernels)


def _paged_bf16(
    logits: Tensor,
    seq_lens: Tensor,
    page_table: Tensor,
    out_page_indices: Tensor,
    page_size: int,
    *,
    kernels: KernelConfig,
) -> None:
    _paged(logits, seq_lens, page_table, out_page_indices, page_size, kernels=kernels)


def _within_blocks(
    scores: Tensor,
    seq_lens: Tensor,
    page_table: Tensor,
    out_page_indices: Tensor,
    page_size: int,
    *,
    kernels: KernelConfig,
) -> None:
    """The columns are the keys of the candidate blocks, which `page_table` lists."""
    _paged(scores, seq_lens, page_table, out_page_indices, page_size, kernels=kernels)


def _as_deep_select(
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
    out = select_topk(input, end, topk, out=out, page_table=page_table, page_size=page_size)
    return out if idx_oob_fill_value == -1 else out.masked_fill_(out < 0, idx_oob_fill_value)


def _ragged(
    scores: Tensor,
    seq_lens: Tensor,
    *,
    out_offsets: Tensor,
    out_indices: Tensor,
    row_starts: Tensor | None = None,
    deterministic: bool = False,
) -> None:
    k = out_indices.shape[1]
    select_topk(scores, seq_lens, k, row_starts, out=out_indices, offsets=out_offsets)


def _plus_offsets(
    scores: Tensor, lens: Tensor, *, out: Tensor, offsets: Tensor | None = None
) -> None:
    select_topk(scores, lens, out.shape[1], out=out, offsets=offsets)


def _values_and_places(logits: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """As an unsorted `torch.topk` along the last dimension."""
    k, rows = min(k, logits.shape[-1]), logits.flatten(0, -2).contiguous()
    places = select_topk(rows, None, k) if k else rows.new_empty((len(rows), 0))
    places = places.long().view(*logits.shape[:-1], k)
    return logits.gather(-1, places), places


def _dense(self: Any, scores: Tensor, k: int, *, sorted: bool = False) -> tuple[Tensor, Tensor]:
    values, places = _values_and_places(scores, k)
    if not sorted:
        return values, places
    values, order = values.sort(dim=-1, descending=True, stable=True)
    return values, places.gather(-1, order)


def _ascending(self: Any, blocks: Tensor) -> Tensor:
    """With -1 last. Later layers lay these out as columns, and ties go to the first column."""
    return blocks.gather(-1, blocks.remainder(torch.iinfo(blocks.dtype).max).argsort(dim=-1))


def _groups_and_tail(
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
    *,
    kernels: KernelConfig,
) -> Tensor:
    lengths, starts = group_lengths.int(), None if row_starts is None else row_starts.int()
    groups = select_topk(logits, lengths, topk // kpool, starts)
    mapping = IndexMap(page_table, 1, page_table_row_index, topk_offsets)
    return expand_groups(groups, kpool, seq_lens, mapping, out_rows or len(groups), kernels)


def expand_groups(
    groups: Tensor,
    size: int,
    tokens: Tensor | None,
    mapping: IndexMap,
    rows: int,
    kernels: KernelConfig,
) -> Tensor:
    """`rows` rows of mapped tokens: the groups', then the unfinished group's, then -1.

    Args:
        groups: those selected, each of `size` tokens.
        tokens: each row's length in tokens. None: the unfinished group is left out.
    """
    grouping = Grouping(size, Expansion.GROUPS if tokens is None else Expansion.GROUPS_AND_TAIL)
    (count, k), tokens = groups.shape, None if tokens is None else tokens[: len(groups)]
    if mapping.offsets is not None:
        mapping = mapping._replace(offsets=mapping.offsets.reshape(-1)[:count])
    out = groups.new_empty(rows, grouping.result_width(k))
    if rows > count:
        out[count:] = -1
    TokenWriter(grouping, tokens, mapping, out[:count], kernels).write(groups)
    return out


def _between(logits: Tensor, row_starts: Tensor, row_ends: Tensor, topk: int) -> Tensor:
    return select_topk(logits, (row_ends - row_starts).int(), topk, row_starts.int())


def _in_windows(
    score: Tensor, lengths: Tensor, topk: int, row_starts: Tensor | None = None
) -> Tensor:
    return select_topk(score, lengths, topk, row_starts)
