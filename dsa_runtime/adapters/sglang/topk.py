"""SGLang's top-k interface over our backends. It does not need SGLang."""

from collections.abc import Sequence
from enum import Enum, IntEnum
from typing import Any

import torch
from torch import Tensor

from dsa_runtime.adapters.engines.rows import request_of_rows
from dsa_runtime.config.rules import check_values
from dsa_runtime.config.settings import RuntimeConfig, process_config
from dsa_runtime.config.spelling import name_of, not_among
from dsa_runtime.errors import ArgumentError, ConfigError
from dsa_runtime.topk.base import Backend
from dsa_runtime.topk.registry import backend_classes, backends_of
from dsa_runtime.topk.request import UNMAPPED, IndexMap, Selection
from dsa_runtime.topk.run import run_selection
from dsa_runtime.tracing import between_graphs


class TopkTransformMethod(IntEnum):
    """How `topk_transform` maps the selected positions."""

    PAGED = 1
    """Positions become cache slots, through the page table."""
    RAGGED = 2
    """Positions become indices into the batch's keys, laid end to end."""


class DSATopKBackend(Enum):
    """SGLang's enum of the same name, with `NATIVE` added. No method is a collective.

    Each method also takes `config`. Without one, it follows the `SGLANG_DSA_*` variables as the
    process first read them.
    """

    NATIVE = "native"
    SGL_KERNEL = "sgl-kernel"
    TORCH = "torch"
    FLASHINFER = "flashinfer"

    @classmethod
    def _missing_(cls, value: object) -> "DSATopKBackend":
        members = {member.value: member for member in cls}
        if (name := name_of(value)) in members:
            return members[name]
        raise ConfigError(not_among("the top-k backend", value, members))

    def is_native(self) -> bool:
        """Whether this backend is our own top-k."""
        return self is DSATopKBackend.NATIVE

    def is_sgl_kernel(self) -> bool:
        """Whether this backend is sgl-kernel's top-k."""
        return self is DSATopKBackend.SGL_KERNEL

    def is_torch(self) -> bool:
        """Whether this backend is `torch.topk`."""
        return self is DSATopKBackend.TORCH

    def is_flashinfer(self) -> bool:
        """Whether this backend is FlashInfer's top-k."""
        return self is DSATopKBackend.FLASHINFER

    @between_graphs
    def topk_func(
        self,
        score: Tensor,
        lengths: Tensor,
        topk: int,
        row_starts: Tensor | None = None,
        *,
        config: RuntimeConfig | None = None,
    ) -> Tensor:
        """int32 `[rows, topk]` positions, counted from each window's start and padded with -1."""
        backend = self._backend(config)
        request = Selection(score, lengths, topk, row_starts, backend.config.tie_break)
        return run_selection(backend, request)

    @between_graphs
    def topk_transform(
        self,
        logits: Tensor,
        lengths: Tensor,
        topk: int,
        topk_transform_method: TopkTransformMethod,
        attn_metadata: Any,
        cu_seqlens_q_topk: Tensor | None = None,
        topk_indices_offset: Tensor | None = None,
        row_starts: Tensor | None = None,
        batch_idx_list: Sequence[int] | Tensor | None = None,
        force_unfused_topk: bool = False,
        packed_extend_topk: bool = False,
        *,
        config: RuntimeConfig | None = None,
    ) -> Tensor:
        """`topk_func`'s positions, mapped unless fusion is off or `force_unfused_topk` is set.

        Args:
            attn_metadata: for PAGED, has `real_page_table` and `page_size`, or `page_table_1`.
            cu_seqlens_q_topk: for PAGED, where each request's rows start, and the last one's end.
            topk_indices_offset: for RAGGED, `[rows]` to add to each row's positions.
            batch_idx_list: for PAGED, the page table's row for each request, or for each row.
            packed_extend_topk: trust `attn_metadata.token_to_batch_idx` in a context-parallel
                shard too.
        """
        backend = self._backend(config)
        mapping = UNMAPPED
        if backend.config.fuse_topk and not force_unfused_topk:
            tables = attn_metadata, cu_seqlens_q_topk, topk_indices_offset
            rows = row_starts, batch_idx_list, packed_extend_topk
            mapping = transform_mapping(logits, topk_transform_method, *tables, *rows)
        tie_break = backend.config.tie_break
        request = Selection(logits, lengths, topk, row_starts, tie_break, mapping=mapping)
        return run_selection(backend, request)

    def _backend(self, config: RuntimeConfig | None) -> Backend:
        config = process_config() if config is None else config
        try:
            return backends_of(config).named(self.value)
        except TypeError:  # the config cannot be hashed, so one of its values has the wrong type
            check_values(config, backend_classes())
            raise


def transform_mapping(
    logits: Tensor,
    method: TopkTransformMethod,
    metadata: Any,
    cu_seqlens: Tensor | None,
    offsets: Tensor | None,
    row_starts: Tensor | None,
    owners: Sequence[int] | Tensor | None,
    packed_extend: bool,
) -> IndexMap:
    """The mapping that the arguments of `DSATopKBackend.topk_transform` describe."""
    if method == TopkTransformMethod.RAGGED:
        if offsets is None:
            raise ArgumentError("a RAGGED transform needs topk_indices_offset, got None")
        return IndexMap(offsets=offsets)
    if method != TopkTransformMethod.PAGED:
        raise ArgumentError(f"topk_transform_method must be PAGED or RAGGED, got {method!r}")
    table, page_size = page_table_of(metadata)
    sharded = getattr(metadata, "prefill_cp_sharded", False) and not packed_extend
    if owners is None and row_starts is not None and not sharded:
        listed = getattr(metadata, "token_to_batch_idx", None)
        owners = listed if listed is not None and len(listed) == len(logits) else None
    decoding = owners is None and row_starts is None and len(table) == len(logits)
    return IndexMap(table, page_size, None if decoding else _table_rows(logits, owners, cu_seqlens))


def page_table_of(metadata: Any) -> tuple[Tensor, int]:
    """The page table and its page size. SGLang's decode graphs have no table of single slots."""
    compact = getattr(metadata, "real_page_table", None)
    if compact is not None and hasattr(metadata, "page_size"):
        return compact, metadata.page_size
    if (wide := getattr(metadata, "page_table_1", None)) is not None:
        return wide, 1
    raise ArgumentError(
        "a PAGED transform needs attn_metadata with real_page_table and page_size, or page_table_1"
    )


def _table_rows(
    logits: Tensor, owners: Sequence[int] | Tensor | None, cu_seqlens: Tensor | None
) -> Tensor | None:
    """The page table's row for each row of logits, or None if row r uses row r."""
    rows, device = len(logits), logits.device
    if owners is not None and not (isinstance(owners, Tensor) and owners.device == device):
        owners = torch.as_tensor(owners, dtype=torch.int32, device=device)
    if cu_seqlens is None or (owners is not None and len(owners) == rows):
        return owners
    requests = request_of_rows(cu_seqlens[1:], rows)
    if owners is None:
        return requests
    if len(owners) != len(cu_seqlens) - 1:
        raise ArgumentError(
            f"batch_idx_list has {len(owners)} entries, for {rows} rows "
            f"of {len(cu_seqlens) - 1} requests; give one for each row or for each request"
        )
    return owners[requests]
