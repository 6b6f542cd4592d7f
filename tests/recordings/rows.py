"""Seeded rows for the tests of recordings: what rollouts select, and what nothing would."""

import numpy as np
import torch

from dsa_runtime import select_topk
from tests.indexer.cases import normal


def causal(seed, tokens, k, tokens_a_key=1):
    """A layer's `[tokens, k]` selections from random scores, which pack worst."""
    lengths = torch.arange(1, tokens + 1) // tokens_a_key
    return select_topk(normal(seed, tokens, tokens, dtype=torch.float32), lengths, k)


def any_row(random, k):
    row, count = np.full(k, -1), random.choice([k, random.integers(k + 1)])
    span = k + int(2 ** random.uniform(0, 31)) - 1 if random.random() < 0.8 else count
    row[:count] = np.sort(random.choice(min(span, 2**31), count, replace=False))
    if k and random.random() < 0.3:
        odd = [-1, -2, 0, row[0], -(2**31), 2**31 - 1, 2**24 - 1, 2**24]
        row[random.integers(k)] = random.choice(odd)
    return random.permutation(row) if random.random() < 0.1 else row


def any_indices(seed):
    """Every kind of row, in layers that may repeat any earlier one."""
    random = np.random.default_rng(seed)
    tokens, k = random.choice([0, 1, 9, 40]), random.choice([0, 1, 2, 3, 8, 13, 64])
    distinct = np.array([any_row(random, k) for _ in range(tokens * 3)], np.int32)
    layers = random.integers(3, size=random.integers(6))
    return torch.from_numpy(distinct.reshape(tokens, 3, k))[:, layers]
