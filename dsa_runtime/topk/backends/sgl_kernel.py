"""sgl-kernel's top-k kernels. The only module that imports sgl_kernel.

They keep a fixed number of candidates from the bin that holds the k-th score and drop the rest,
so they are not exact when many scores lie close together.
"""

from typing import Any

import torch
from torch import Tensor

from dsa_runtime.config.capabilities import Capabilities
from dsa_runtime.topk.library import (
    LibraryBackend,
    LibraryCall,
    as_int32,
    table_owners,
    token_table,
)
from dsa_runtime.topk.optional import import_optional
from dsa_runtime.topk.request import IndexMap


class SglKernelBackend(LibraryBackend):
    name = "sgl-kernel"
    capabilities = Capabilities(
        devices=("cuda",), dtypes=(torch.float32,), k=range(2048, 2049), fused=True
    )

    @classmethod
    def load(cls) -> Any:
        needs = ("fast_topk_v2", "fast_topk_transform_fused", "fast_topk_transform_ragged_fused")
        return import_optional("sgl_kernel", "sglang-kernel", "0.3.21", needs)

    def positions(self, windows: LibraryCall) -> Tensor:
        scores, lengths, k, starts, _ = windows
        positions: Tensor = self._library.fast_topk_v2(scores, lengths, k, starts)
        return positions

    def mapped(self, windows: LibraryCall, mapping: IndexMap) -> Tensor | None:
        scores, lengths, k, starts, _ = windows
        table, page_size, _, offsets = mapping
        rows, cols = scores.shape
        indices: Tensor | None = None
        if offsets is not None:
            indices = self._library.fast_topk_transform_ragged_fused(
                scores, lengths, as_int32(offsets), k, windows.starts_or_zeros()
            )
        elif table is not None:
            # The kernel wants a slot for each token, and each table's rows next to each other.
            owners = table_owners(mapping)
            slots = token_table(table[:rows] if owners is None else table[owners], page_size, cols)
            one_row_each = torch.arange(rows + 1, dtype=torch.int32, device=scores.device)
            indices = self._library.fast_topk_transform_fused(
                scores, lengths, slots, one_row_each, k, starts
            )
        return indices
