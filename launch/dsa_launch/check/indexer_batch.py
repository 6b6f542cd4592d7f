"""The keys and queries on which the indexer is checked or timed."""

import torch
from torch import Tensor

from dsa_launch.check.plan import IndexerLoad
from dsa_launch.check.score_batch import PAGE_SIZE, ShuffledPages
from dsa_runtime import PagedKeyCache, TopKRuntime, Windows

_HEAD_SIZE = 128


class IndexerBatch:
    """The same keys and queries on each rank of a process group, with the keys in other pages.

    The keys repeat after `distinct_pages` pages.
    """

    def __init__(self, runtime: TopKRuntime, load: IndexerLoad, distinct_pages: int) -> None:
        device, kernels = runtime.device, runtime.config.kernels
        shared = torch.Generator().manual_seed(runtime.group.ranks[0])

        def normal(*shape: int) -> Tensor:
            return torch.randn(shape, generator=shared, dtype=torch.bfloat16).to(device)

        self.pages = ShuffledPages(load.batch, load.context, runtime.rank)
        table = self.pages.table
        distinct = PagedKeyCache(min(table.numel(), distinct_pages), device, kernels=kernels)
        slots = torch.arange(distinct.pages * PAGE_SIZE, device=device)
        distinct.store(normal(len(slots), _HEAD_SIZE), slots)
        data = distinct.data[(table.flatten().argsort() % distinct.pages).to(device)]
        self.cache = PagedKeyCache.wrap(data, kernels=kernels)
        self.queries = normal(load.rows, load.heads, _HEAD_SIZE)
        self.weights = normal(load.rows, load.heads).float()
        ends = torch.full((load.batch,), load.context, dtype=torch.int32, device=device)
        self.windows = Windows(table.to(device), ends)
        if load.query_rows > 1:
            self.windows = Windows.speculative(table.to(device), ends, load.query_rows)
