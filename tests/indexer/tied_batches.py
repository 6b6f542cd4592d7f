"""Seeded batches whose scores tie everywhere, with the same keys in other pages for each rank."""

import random

import torch

from dsa_runtime import PagedKeyCache, Windows
from dsa_runtime.cache.key_format import PAGE_TOKENS
from tests.indexer.cases import normal, queries_and_weights

PAGES = 48


class TiedBatch:
    """Sequence i has `sequences[i] = (length, rows)`. Keys are drawn from `distinct` vectors."""

    def __init__(self, seed, sequences, device, width=None, distinct=7, heads=16):
        self.generator, self.device = torch.Generator().manual_seed(seed), device
        picks = torch.randint(distinct, (PAGES, PAGE_TOKENS), generator=self.generator)
        self.keys = normal(seed, distinct, 128)[picks]
        ends, counts = torch.tensor(sequences).T
        self.owners = torch.arange(len(ends)).repeat_interleave(counts).int()
        back = counts.cumsum(0)[self.owners] - 1 - torch.arange(len(self.owners))
        self.lengths = (ends[self.owners] - back).int()
        pages = -(-(width or max(int(ends.max()), 1)) // PAGE_TOKENS)
        self.table = torch.randint(PAGES, (len(ends), pages), generator=self.generator)
        self.queries, self.weights = queries_and_weights(seed, len(self.owners), heads, device)

    def on_rank(self, rank):
        """The arguments of `Indexer.select`."""
        moved = torch.randperm(PAGES, generator=torch.Generator().manual_seed(rank))
        cache = PagedKeyCache(PAGES, self.device)
        slots = moved[:, None] * PAGE_TOKENS + torch.arange(PAGE_TOKENS)
        cache.store(self.keys.flatten(0, 1).to(self.device), slots.flatten().to(self.device))
        table, lengths, owners = (
            each.to(self.device) for each in (moved[self.table].int(), self.lengths, self.owners)
        )
        one_each = len(self.owners) == len(self.table)
        return (
            self.queries,
            self.weights,
            cache,
            Windows(table, lengths, None if one_each else owners),
        )

    def slice_of(self, rank, ranks, interleave):
        """The arguments of `Indexer.select_context_parallel`, but for `interleave`."""
        keys = self.keys.to(self.device)[self.table].flatten(1, 2)
        held = torch.arange(keys.shape[1]) // interleave % ranks == rank
        pages = -(-int(held.sum()) // PAGE_TOKENS)
        cache = PagedKeyCache(max(len(keys) * pages, 1), self.device)
        table = torch.arange(len(keys) * pages).flip(0).view(len(keys), pages)
        own = torch.arange(int(held.sum()))
        slots = table[:, own // PAGE_TOKENS] * PAGE_TOKENS + own % PAGE_TOKENS
        cache.store(keys[:, held].flatten(0, 1), slots.flatten().to(self.device))
        before = torch.cat([torch.zeros(1, dtype=torch.int64), held.cumsum(0)])
        tensors = table, before[self.lengths.clamp(min=0)], self.owners
        windows = Windows(*(each.to(self.device) for each in tensors))
        return self.queries, self.weights, cache, windows, self.lengths.to(self.device)


def draw_case(seed, device, scale=1):
    """A batch and the rules of a selection. `scale` multiplies the lengths and k."""
    dice = random.Random(seed)
    k = dice.choice((1, 7, 64, 128)) * dice.choice((1, scale))
    longest, drafts = dice.choice((200, 900, 2500)) * scale, dice.choice((1, 1, 2, 4, 11, None))

    def length():
        kinds = (-1, 0, k, k + 1, dice.randint(0, longest // 8), dice.randint(0, longest), longest)
        return min(dice.choice(kinds), longest)

    sequences = [(length(), drafts or dice.randint(1, 5)) for _ in range(dice.choice((0, 1, 3, 9)))]
    sequences.insert(dice.randint(0, len(sequences)), (longest - seed % 3, drafts or 1))
    first = dice.choice((0, 0, 1, dice.randint(0, k)))
    last = dice.choice((0, 0, dice.randint(0, k - first), k - first if seed % 5 == 0 else 0))
    rules = {"k": k, "tie_break": dice.choice((None, "large"))}
    width, distinct = dice.choice((None, 2 * longest)), dice.choice((1, 7, 3000))
    batch = TiedBatch(seed, sequences, device, width, distinct)
    return batch, rules | {"keep_first": first, "keep_last": last}
