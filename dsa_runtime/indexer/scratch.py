"""Divides the memory budget: how many rows are scored at once, and where their buffers lie."""

import math
from fractions import Fraction
from typing import NamedTuple

from torch import Tensor

from dsa_runtime.cache.key_format import PAGE_TOKENS, pages_for
from dsa_runtime.errors import ConfigError
from dsa_runtime.indexer.batch import Batch
from dsa_runtime.indexer.layout import BatchLayout, BlockLayout
from dsa_runtime.kernels.chunks.launcher import compaction_bytes

# Chunks are as large as the budget allows. On an H100, chunks that stay in L2 (a budget of 32 MB)
# are 8 to 21% slower, and selecting on a second stream gains nothing.
#
# The scratch comes in a few sizes, the budget divided by powers of this. Then torch's allocator
# reuses its blocks, and does not keep one for every length that it has seen.
_SIZE_STEP = 16
# If this many of the widest rows fit the scratch, the chunks that the host cuts are few and fill
# the GPU. They then beat compacted scores, whose later chunks select with one block on each SM.
_FULL_CHUNK_ROWS = 512
# Without a `max_length`, the page table may be far wider than any row. Chunks that are cut by its
# width then hold little work, and must have more rows to pay.
_FULL_CHUNK_ROWS_BY_TABLE = 2048


class Scratch(NamedTuple):
    """The layout of a call's one float32 scratch buffer. Sizes and places count its elements.

    In order, it holds one chunk's copied keys, scores, quantised queries and weights, and then the
    chunk table. A call has only the regions that its stages use.
    """

    size: int = 0
    chunk_rows: int = 1
    columns: int = 0
    """The scores in a row, rounded up to whole pages."""
    scores_at: int = 0
    queries_at: int = 0
    chunk_table_at: int | None = None
    """Set if scores are compacted: each row takes only its own length, and the GPU cuts the batch
    into chunks. To the host, the whole batch is then one chunk."""

    @property
    def compacted(self) -> bool:
        return self.chunk_table_at is not None

    def scores(self, buffer: Tensor, rows: int) -> Tensor:
        strides = 0 if self.compacted else self.columns, 1
        return buffer.as_strided((rows, self.columns), strides, self.scores_at)

    def with_queries(self, buffer: Tensor, batch: Batch) -> Batch:
        """Return `batch` with the scratch's room for quantised queries and their weights."""
        (rows, heads), keys = batch.weights.shape, batch.cache.key_format
        size, start = keys.head_size * keys.query_dtype.itemsize // 4, self.queries_at
        queries = buffer.as_strided((rows, heads, size), (heads * size, size, 1), start)
        weights = buffer.as_strided((rows, heads), (heads, 1), start + rows * heads * size)
        return Batch(queries.view(keys.query_dtype), weights, batch.cache, batch.windows)

    def chunk_table(self, buffer: Tensor) -> tuple[Tensor | None, Tensor | None]:
        """Return where the list of chunks and the rows' starts begin, as kernels take them."""
        if (start := self.chunk_table_at) is None:
            return None, None
        return buffer[start + compaction_bytes(self.chunk_rows)[0] // 4 :], buffer[start:]


def cut_on_host(
    budget: int,
    rows: int,
    batch: BatchLayout,
    copies_keys: bool = False,
    beside: Fraction = Fraction(),
) -> Scratch:
    """Cut `rows` rows into equal chunks, in which every row has room for the widest window.

    Args:
        copies_keys: each row also needs room for a copy of its keys.
        beside: the memory that the stages take outside the scratch, as a multiple of its size.
    """
    columns = pages_for(batch.width) * PAGE_TOKENS
    keys = pages_for(batch.width) * batch.key_format.page_bytes // 4 if copies_keys else 0
    row_size = max(keys + columns + _query_size(batch), 1)
    own_budget = int(budget / (1 + beside))
    if row_size > own_budget // 4:
        needed = math.ceil(4 * row_size * (1 + beside))
        what = "candidate keys" if copies_keys else "scores"
        remedy = "" if copies_keys else ", or set the windows' max_length"
        raise ConfigError(
            f"one row of {batch.width} {what} needs {needed} bytes, but "
            f"memory_budget is {budget}; raise it{remedy}"
        )
    size = _size_for(own_budget, rows * row_size)
    fitting, rows_each = size // row_size, batch.rows_each(rows)
    # A sequence's rows share the reading of its keys, so a chunk should not separate them.
    unit = rows_each if 0 < rows_each <= fitting // 2 else 1
    chunks = -(-rows // (fitting // unit * unit))
    chunk_rows = -(-rows // (chunks * unit)) * unit
    return Scratch(size, chunk_rows, columns, chunk_rows * keys, chunk_rows * (keys + columns))


def compact(budget: int, rows: int, batch: BatchLayout) -> Scratch | None:
    """Lay out compacted scores. Return None if they would not fit, or would not pay."""
    size, columns = budget // 4, pages_for(batch.width) * PAGE_TOKENS
    queries = rows * _query_size(batch)
    room = (size - queries - sum(compaction_bytes(rows)) // 4) // PAGE_TOKENS * PAGE_TOKENS
    enough_rows = _FULL_CHUNK_ROWS if batch.has_max_length else _FULL_CHUNK_ROWS_BY_TABLE
    needed = rows * columns + queries > size and room < enough_rows * columns
    if not needed or room < max(columns, size // 4):
        return None
    return Scratch(size, rows, columns, 0, room, room + queries)


def for_maxima(publish: BlockLayout) -> Fraction:
    """Return the `beside` of a call that publishes blocks: one maximum for each block of scores."""
    return Fraction(1, publish.size)


def for_picked_scores(within: BlockLayout) -> Fraction:
    """Return the `beside` of a call that copies its candidates' scores out of whole rows.

    A block also takes its number as an int64, and four more words while its keys are counted.
    """
    return 1 + Fraction(6, within.size)


def _query_size(batch: BatchLayout) -> int:
    """A row's quantised queries and weights. A scorer reads contiguous FP8 ones where they are."""
    if batch.quantised and batch.contiguous:
        return 0
    keys = batch.key_format
    return batch.heads * (keys.head_size * keys.query_dtype.itemsize // 4 + 1)


def _size_for(budget: int, wanted: int) -> int:
    """Return the smallest usual size that holds `wanted` elements, or else the whole budget."""
    size = budget // 4
    while size // _SIZE_STEP >= wanted:
        size //= _SIZE_STEP
    return size
