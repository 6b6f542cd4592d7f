"""What a rank does with selected keys once it has them: expands them, and maps them to slots."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from dsa_runtime.cache.grouping import Grouping
from dsa_runtime.cache.windows import Windows, check_windows
from dsa_runtime.config.settings import KernelConfig
from dsa_runtime.errors import ArgumentError
from dsa_runtime.kernels.expansion.launcher import (
    Expanding,
    ExpansionSettings,
    ExpansionTensors,
    launch_expansion,
)
from dsa_runtime.topk.mapping import map_positions
from dsa_runtime.topk.overlap import overlaps
from dsa_runtime.topk.request import (
    UNMAPPED,
    IndexMap,
    check_mapping,
    check_per_row,
    prepare_output,
)
from dsa_runtime.tracing import mark_written


class Finishing(NamedTuple):
    """The caller's arguments, unchecked. `Indexer.select` documents them."""

    grouping: Grouping
    tokens: Any
    """Each row's length in tokens."""
    out: Tensor | None
    windows: Windows | None = None
    """In keys."""
    slots: bool = False
    slot_table: Tensor | None = None
    slot_page_size: int = 64

    @property
    def changes_nothing(self) -> bool:
        maps = self.slots or self.slot_table is not None
        return self.out is None and not (self.grouping.expands or maps)

    def check(self, rows: int, k: int, device: torch.device) -> "CheckedFinishing":
        grouping, tokens = self.grouping, None
        if grouping.longest_tail:
            if self.tokens is None:
                raise ArgumentError("pass windows on every rank: a row's length gives its tail")
            tokens = check_per_row("lengths", self.tokens, rows, device)
        out = prepare_output(self.out, rows, grouping.result_width(k), device)
        mapping = self._mapping(rows, device)
        if self.out is not None:
            mapping = mapping.apart_from(out)
            tokens = tokens.clone() if tokens is not None and overlaps(out, [tokens]) else tokens
        return CheckedFinishing(grouping, tokens, mapping, out)

    def _mapping(self, rows: int, device: torch.device) -> IndexMap:
        if not self.slots:
            if self.slot_table is not None:
                raise ArgumentError("slot_table is given, but slots is False")
            return UNMAPPED
        own = check_windows(self.windows, rows, device, None).mapping
        if self.slot_table is None:
            if self.grouping.expands and self.grouping.tokens_per_key > 1:
                raise ArgumentError(
                    "the windows' page table holds groups, and the result lists tokens; "
                    "with slots=True, pass the attention's page table as slot_table"
                )
            return own
        try:
            other = IndexMap(self.slot_table, self.slot_page_size, own.table_rows)
            return check_mapping(other, rows, device)
        except ArgumentError as error:
            raise ArgumentError(f"slot_table and slot_page_size: {error}") from None


class CheckedFinishing(NamedTuple):
    grouping: Grouping
    tokens: Tensor | None
    mapping: IndexMap
    out: Tensor

    def for_kernels(self, config: KernelConfig) -> Expanding:
        grouping, (table, page_size, table_rows, offsets) = self.grouping, self.mapping
        size = grouping.tokens_per_key if grouping.expands else 1
        tensors = ExpansionTensors(self.out, table, table_rows, offsets, self.tokens)
        return tensors, ExpansionSettings(size, grouping.sees_own_group, page_size, config)

    def write(self, entries: Tensor, config: KernelConfig) -> Tensor:
        """From int32 `[rows, k]` keys, in one launch."""
        grouping, tokens, mapping, out = self
        if not len(out):
            return out
        if out.is_cuda:
            tensors, settings = self.for_kernels(config)
            launch_expansion((*tensors, entries.contiguous()), settings)
            mark_written(out)
            return out
        out.copy_(grouping.expand(entries, tokens) if grouping.expands else entries)
        map_positions(out, mapping, config)
        return out
