"""Indexer inputs whose right answer does not depend on how scores are rounded."""

import torch

from dsa_runtime import PagedKeyCache, Windows
from dsa_runtime.reference import reference_topk
from tests.indexer.cases import make_indexer


class Tokens:
    """Whole numbers that FP8 holds exactly at a scale of 1, so every score is exact in FP32.

    Keys have their largest value, 448, in dimension 0 and queries in dimension 1. Each is zero
    where the other is large.
    """

    def __init__(self, count, heads=16, seed=0, dtype=torch.float32):
        generator = torch.Generator().manual_seed(seed)
        self.keys = torch.randint(-2, 3, (count, 128), generator=generator).to(dtype)
        self.queries = torch.randint(-2, 3, (count, heads, 128), generator=generator).to(dtype)
        self.weights = torch.randint(-3, 5, (count, heads), generator=generator).float()
        self.keys[:, :2] = torch.tensor([448, 0])
        self.queries[:, :, :2] = torch.tensor([0, 448])

    def step(self, first, end):
        return self.keys[first:end], self.queries[first:end], self.weights[first:end]

    def expected(self, first, end, k):
        products = torch.einsum(
            "thd,sd->ths", self.queries[first:end].float(), self.keys[:end].float()
        )
        scores = (products.relu() * self.weights[first:end, :, None]).sum(1)
        return reference_topk(scores, torch.arange(first, end) + 1, k)


class PooledTokens:
    """The same, with a key for each whole group."""

    def __init__(self, count, grouping, heads=16, seed=0):
        self.grouping, tokens = grouping, Tokens(count, heads, seed, torch.bfloat16)
        self.keys = tokens.keys[: count // grouping.tokens_per_key]
        self.queries, self.weights = tokens.queries, tokens.weights

    def step(self, first, end):
        size = self.grouping.tokens_per_key
        keys = self.keys[first // size : end // size]
        return keys, self.queries[first:end], self.weights[first:end]

    def expected(self, k):
        """The library's rows for one prefill."""
        cache, lengths = (
            PagedKeyCache(len(self.keys) // 64 + 1),
            torch.arange(len(self.queries)) + 1,
        )
        windows = Windows(cache.append(0, self.keys).page_table, lengths, 0 * lengths)
        indexer = make_indexer("cpu", k, grouping=self.grouping)
        return indexer.select(self.queries, self.weights, cache, windows)
