"""The tensors and the rules of one indexer call."""

from typing import NamedTuple

import torch
from torch import Tensor

from dsa_runtime.arguments import FLOAT_DTYPES, check_tensor
from dsa_runtime.cache.paged import PagedKeyCache
from dsa_runtime.cache.windows import Windows, check_windows
from dsa_runtime.errors import ArgumentError
from dsa_runtime.topk.request import Selection


class Rules(NamedTuple):
    """As `select_topk`'s arguments of the same names."""

    k: int
    tie_break: str | None
    keep_first: int
    keep_last: int

    def selection(self, scores: Tensor, windows: Windows, k: int, maps: bool) -> Selection:
        """The request for the best of `scores`: cache slots if it `maps`, otherwise positions."""
        request = Selection(scores, windows.lengths, k, None, *self[1:], windows.mapping)
        return request if maps else request.unmapped()


class Batch(NamedTuple):
    queries: Tensor
    weights: Tensor
    cache: PagedKeyCache
    windows: Windows

    @property
    def is_quantised(self) -> bool:
        return self.queries.dtype not in FLOAT_DTYPES

    @property
    def is_dense(self) -> bool:
        """Whether a scorer can read quantised queries and their weights where they are."""
        both = self.queries, self.weights
        aligned = all(each.is_contiguous() and each.data_ptr() % 16 == 0 for each in both)
        return aligned and self.weights.dtype == torch.float32

    @property
    def rows_each(self) -> int:
        """Rows a sequence, if the shapes suggest that all have the same; otherwise 0."""
        table, lengths, table_rows, _ = self.windows
        if table_rows is None:
            return 1
        each, rest = divmod(len(lengths), max(len(table), 1))
        return 0 if rest else each

    def take(self, rows: slice) -> "Batch":
        count = self.queries.shape[0]
        if len(range(count)[rows]) == count:
            return self
        return Batch(self.queries[rows], self.weights[rows], self.cache, self.windows.take(rows))

    def pick(self, rows: Tensor) -> "Batch":
        """A copy of the rows whose numbers are `rows`."""
        queries, weights, cache, windows = self
        if self.is_quantised:  # not every torch can index FP8
            queries = queries.detach().view(torch.uint8)[rows].view(queries.dtype)
        else:
            queries = queries[rows]
        windows = windows._replace(lengths=windows.lengths[rows], table_rows=windows.owners()[rows])
        return Batch(queries, weights[rows], cache, windows)

    def tensors(self) -> tuple[Tensor | None, ...]:
        return self.queries, self.weights, self.cache.data, *self.windows[:3]


def check_batch(
    queries: object, weights: object, cache: object, windows: object, device: torch.device
) -> Batch:
    if not isinstance(cache, PagedKeyCache):
        raise ArgumentError(
            f"cache must be a PagedKeyCache, got {type(cache).__name__}; "
            "PagedKeyCache.wrap takes an engine's tensor"
        )
    if cache.device != device:
        raise ArgumentError(
            f"the cache is on {cache.device}, but the indexer's runtime is on {device}"
        )
    keys = cache.key_format
    shape = "rows", "heads", keys.head_size
    queries = check_tensor("queries", queries, (*FLOAT_DTYPES, keys.query_dtype), shape, device)
    rows, heads, _ = queries.shape
    keys.check_heads(heads)
    if weights is None:
        weights = torch.ones(rows, heads, dtype=torch.float32, device=device)
    weights = check_tensor("weights", weights, FLOAT_DTYPES, [rows, heads], device)
    return Batch(queries, weights, cache, check_windows(windows, rows, device, cache.pages))
