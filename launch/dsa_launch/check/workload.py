"""The keys and queries on which the indexer is checked or timed."""

import torch
from torch import Tensor

from dsa_launch.check.plan import IndexerLoad
from dsa_launch.check.problem import positions_of
from dsa_runtime import PagedKeyCache, TopKRuntime, Windows
from dsa_runtime.cache.fp8 import FP8_KEYS
from dsa_runtime.cache.key_format import PAGE_TOKENS, pages_for


class Workload:
    """A batch that every rank of a group has, each with the keys in other pages.

    The keys repeat after `distinct_pages`. The lengths start as `load` has them.
    """

    def __init__(self, runtime: TopKRuntime, load: IndexerLoad, distinct_pages: int) -> None:
        device, kernels = runtime.device, runtime.config.kernels
        shared = torch.Generator().manual_seed(runtime.group.ranks[0])

        def normal(*shape: int) -> Tensor:
            return torch.randn(shape, generator=shared, dtype=torch.bfloat16).to(device)

        pages = load.batch * pages_for(load.context)
        pool = PagedKeyCache(min(pages, distinct_pages), device, kernels=kernels)
        slots = torch.arange(pool.pages * PAGE_TOKENS, device=device)
        pool.store(normal(len(slots), FP8_KEYS.head_size), slots)
        table = torch.randperm(pages, generator=torch.Generator().manual_seed(runtime.rank))
        data = pool.data[(table.argsort() % pool.pages).to(device)]
        self.cache = PagedKeyCache.wrap(data, kernels=kernels)
        self.queries = normal(load.rows, load.heads, FP8_KEYS.head_size)
        self.weights = normal(load.rows, load.heads).float()
        ends = torch.full((load.batch,), load.context, dtype=torch.int32, device=device)
        table = table.view(load.batch, -1).int().to(device)
        self.windows = Windows(table, ends)
        if load.query_rows > 1:
            self.windows = Windows.speculative(table, ends, load.query_rows)

    @property
    def arguments(self) -> tuple[Tensor, Tensor, PagedKeyCache, Windows]:
        """For `Indexer.select`."""
        return self.queries, self.weights, self.cache, self.windows

    def positions_of(self, slots: Tensor) -> Tensor:
        """Undo the mapping, on the CPU."""
        return positions_of(slots.cpu(), self.windows.page_table.cpu(), self.windows.owners().cpu())
