"""What the planner knows: a call's sizes and kinds, and the means of running it. No tensors."""

from typing import NamedTuple

import torch

from dsa_runtime.cache.key_format import KeyFormat
from dsa_runtime.indexer.batch import Batch
from dsa_runtime.indexer.key_blocks import KeyBlocks
from dsa_runtime.indexer.request import OutputForm, Request
from dsa_runtime.jit.gpu import Gpu
from dsa_runtime.kernels.division.launcher import flat_table


class BatchLayout(NamedTuple):
    """The queries, keys and windows of a call."""

    key_format: KeyFormat
    heads: int
    query_dtype: torch.dtype
    width: int
    """The longest that a window can be, in keys."""
    sequences: int
    """The number of rows in the page table."""
    has_table_rows: bool = False
    """If False, each row has a sequence of its own."""
    contiguous: bool = True
    """Whether the queries and weights are contiguous, and aligned to 16 bytes."""
    flat_table: bool = True
    """Whether a kernel can start a window at any entry of the page table (see `flat_table`)."""
    has_max_length: bool = False
    """Whether the caller gave `width`. Otherwise it is only the page table's."""

    @classmethod
    def of(cls, batch: Batch) -> "BatchLayout":
        queries, weights, cache, windows = batch
        table, has_table_rows = windows.page_table, windows.table_rows is not None
        contiguous = all(t.is_contiguous() and t.data_ptr() % 16 == 0 for t in (queries, weights))
        sizes = queries.shape[1], queries.dtype, windows.width, len(table)
        flat = table.is_cuda and flat_table(table) is not None
        has_max_length = windows.max_length is not None
        return cls(cache.key_format, *sizes, has_table_rows, contiguous, flat, has_max_length)

    @property
    def quantised(self) -> bool:
        return self.query_dtype.itemsize == 1

    @property
    def has_fp8_kernel(self) -> bool:
        """Whether an FP8 kernel scores this batch on a GPU. Otherwise the bfloat16 kernel does."""
        return self.heads in self.key_format.head_counts

    def rows_each(self, rows: int) -> int:
        """Rows in each sequence, if the shapes suggest that all have as many; otherwise 0."""
        if not self.has_table_rows:
            return 1
        each, rest = divmod(rows, max(self.sequences, 1))
        return 0 if rest else each


class BlockLayout(NamedTuple):
    """Each row has `blocks` candidate blocks of `size` keys."""

    blocks: int
    size: int

    @classmethod
    def of(cls, given: KeyBlocks | None) -> "BlockLayout | None":
        return None if given is None else cls(given.blocks.shape[1], given.size)


class Layout(NamedTuple):
    """One call."""

    rows: int
    k: int
    batch: BatchLayout | None
    """None if this rank scores nothing."""
    form: OutputForm = OutputForm.POSITIONS
    forced: int = 0
    """How many of the k positions are forced, at the two ends of a window."""
    result_width: int | None = None
    """The result's columns, if expanding pooled keys makes them more than k."""
    publish: BlockLayout | None = None
    within: BlockLayout | None = None
    keeps_positions: bool = False
    has_out: bool = False
    out_overlaps: bool = False
    """Whether the caller's `out` may share memory with an input."""

    @classmethod
    def of(cls, request: Request, out_overlaps: bool) -> "Layout":
        """The layout of a checked request."""
        (rows, k), output = request.shape(), request.output
        return cls(
            rows=rows,
            k=k,
            batch=None if request.cache is None else BatchLayout.of(request.batch),
            form=output.form,
            forced=k - request.rules.free,
            result_width=request.grouping.result_width(k) if output.expands else None,
            publish=BlockLayout.of(request.publish),
            within=BlockLayout.of(request.within),
            keeps_positions=output.keeps_positions,
            has_out=output.out is not None,
            out_overlaps=out_overlaps,
        )

    @property
    def has_blocks(self) -> bool:
        return self.publish is not None or self.within is not None


class Setup(NamedTuple):
    """The device, the scorer, the top-k backend and the runtime's settings."""

    gpu: Gpu | None
    """None on the CPU."""
    memory_budget: int
    native_scorer: bool = True
    native_topk: bool = True
    """Whether the planner may launch our top-k kernel itself, without calling the backend."""
    skips_short_windows: bool = True
    """Whether the backend selects a window of at most k keys without reading its scores."""
    maps_while_selecting: bool = True
    audits: bool = False
