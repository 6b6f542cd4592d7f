"""`TokenWriter`: expands selected keys to the tokens that they stand for, and maps those."""

from typing import NamedTuple

from torch import Tensor

from dsa_runtime.cache.grouping import Grouping
from dsa_runtime.config.settings import KernelConfig
from dsa_runtime.kernels.expansion.launcher import (
    Expanding,
    ExpansionSettings,
    ExpansionTensors,
    launch_expansion,
)
from dsa_runtime.topk.mapping import map_positions
from dsa_runtime.topk.request import IndexMap


class TokenWriter(NamedTuple):
    """All fields have been checked, and `out` overlaps none of the other tensors."""

    grouping: Grouping
    tokens: Tensor | None
    """Each row's length in tokens. If None, the tokens after a row's last key are left out."""
    mapping: IndexMap
    out: Tensor
    config: KernelConfig

    def arguments(self) -> Expanding:
        """Return the expansion as the kernels take it."""
        grouping, (table, page_size, table_rows, offsets) = self.grouping, self.mapping
        size = grouping.tokens_per_key if grouping.expands else 1
        tensors = ExpansionTensors(self.out, table, table_rows, offsets, self.tokens)
        return tensors, ExpansionSettings(size, grouping.sees_own_group, page_size, self.config)

    def write(self, positions: Tensor) -> None:
        """Fill `out` from the keys' int32 `[rows, k]` positions. On a GPU it is one launch."""
        grouping, tokens, mapping, out, config = self
        if out.is_cpu:
            out.copy_(grouping.expand(positions, tokens) if grouping.expands else positions)
            map_positions(out, mapping, config)
        elif len(out):
            tensors, settings = self.arguments()
            launch_expansion((*tensors, positions.contiguous()), settings)
