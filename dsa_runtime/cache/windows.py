"""`Windows`: which cached keys each query row may select from."""

from typing import NamedTuple

import torch
from torch import Tensor

from dsa_runtime.arguments import INDEX_DTYPES, check_integer, check_tensor
from dsa_runtime.cache.key_format import PAGE_TOKENS
from dsa_runtime.config.limits import MAX_COLUMNS
from dsa_runtime.errors import ArgumentError
from dsa_runtime.topk.host_checks import check_host_mapping, pages_in_windows
from dsa_runtime.topk.request import IndexMap, check_mapping, check_per_row


class Windows(NamedTuple):
    """Row r sees the first `lengths[r]` tokens of the sequence `page_table[table_rows[r]]`.

    The tensors are int32 or int64, on the cache's device. Keep a sequence's rows adjacent, so that
    the scorer reads the sequence's keys once for several rows.
    """

    page_table: Tensor
    """`[sequences, pages]`. Entries past a sequence's end may hold anything."""
    lengths: Tensor
    """`[rows]`. Zero or less is a padding row, whose indices are all -1."""
    table_rows: Tensor | None = None
    """`[rows]`. None: row r belongs to sequence r."""
    max_length: int | None = None
    """An upper bound on `lengths`, which sizes the scratch. None: all that `page_table` covers."""

    @classmethod
    def speculative(
        cls,
        page_table: Tensor,
        sequence_lengths: Tensor,
        rows_each: int,
        max_length: int | None = None,
    ) -> "Windows":
        """The causal windows of the last `rows_each` tokens of every sequence.

        `sequence_lengths` includes those tokens. Its values are not read on the host.
        """
        ends = check_tensor("sequence_lengths", sequence_lengths, INDEX_DTYPES, ["sequences"], None)
        rows_each = check_integer("rows_each", rows_each, 1, MAX_COLUMNS)
        count, device = ends.shape[0], ends.device
        back = torch.arange(1 - rows_each, 1, dtype=torch.int32, device=device)
        owners = torch.arange(count * rows_each, dtype=torch.int32, device=device) // rows_each
        lengths = (ends[:, None] + back).clamp_(min=0).flatten()
        return cls(page_table, lengths, owners, max_length)

    @property
    def width(self) -> int:
        """The longest that a window can be. A GPU cuts a longer window to this length."""
        covered = self.page_table.shape[1] * PAGE_TOKENS
        return covered if self.max_length is None else min(covered, self.max_length)

    @property
    def mapping(self) -> IndexMap:
        """The map from token positions to cache slots."""
        return IndexMap(self.page_table, PAGE_TOKENS, self.table_rows)

    def owners(self) -> Tensor:
        """`[rows]`: the sequence of each query row, as a row of `page_table`."""
        if self.table_rows is not None:
            return self.table_rows
        return torch.arange(len(self.lengths), device=self.lengths.device)

    def take(self, rows: slice) -> "Windows":
        """The windows of some rows, as views."""
        table, lengths, owners, longest = self
        if owners is None:
            return Windows(table[: len(lengths)][rows], lengths[rows], None, longest)
        return Windows(table, lengths[rows], owners[rows], longest)


def check_windows(windows: object, rows: int, device: torch.device, pages: int | None) -> Windows:
    """Check `windows` for `rows` rows and a cache of `pages` pages. Return them with tensors.

    Values are checked only on the CPU.
    """
    if not isinstance(windows, Windows):
        raise ArgumentError(f"windows must be a Windows, got {type(windows).__name__}")
    table, lengths, table_rows, longest = windows
    table = check_tensor("page_table", table, INDEX_DTYPES, ["sequences", "pages"], device)
    lengths = check_per_row("lengths", lengths, rows, device)
    table_rows = check_mapping(IndexMap(table, PAGE_TOKENS, table_rows), rows, device).table_rows
    if longest is not None:
        longest = check_integer("max_length", longest, 0, MAX_COLUMNS)
    windows = Windows(table, lengths, table_rows, longest)
    if windows.width > MAX_COLUMNS:
        raise ArgumentError(
            f"page_table has shape {list(windows.page_table.shape)}, which covers more than "
            f"{MAX_COLUMNS} tokens; pass max_length, and check that its pages hold 64 tokens"
        )
    if device.type == "cpu" and rows:
        _check_host_values(windows, pages)
    return windows


def _check_host_values(windows: Windows, pages: int | None) -> None:
    table, lengths, table_rows, max_length = windows
    check_host_mapping(windows.mapping, lengths)
    if max_length is not None and int(lengths[row := int(lengths.argmax())]) > max_length:
        raise ArgumentError(f"lengths[{row}] = {int(lengths[row])} is over max_length={max_length}")
    if pages is None:
        return
    used = pages_in_windows(table, PAGE_TOKENS, table_rows, lengths)
    outside = (table >= pages) & torch.from_numpy(used)
    if outside.any():
        owner, page = outside.nonzero()[0].tolist()
        raise ArgumentError(
            f"page_table[{owner}, {page}] = {int(table[owner, page])} lies inside a window, "
            f"but the cache has {pages} pages"
        )
