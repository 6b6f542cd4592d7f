"""Batches for an engine's indexer, each with the reference's answer.

Queries, keys and weights are small integers, and scales are powers of two. So every scorer's
result is exact, ties are everywhere, and selections can be compared byte for byte.
"""

import copy

import torch

from dsa_runtime.reference import reference_topk
from tests.selection_checks import seeded
from tests.topk.backend_checks import on

K, HEADS, PAGES = 40, 32, 8
FP8 = torch.float8_e4m3fn


def small(seed, bound, *shape):
    return torch.randint(-bound, bound + 1, shape, generator=seeded(seed)).float()


class Requests:
    """Request i has `new[i]` rows, its last tokens of `lengths[i]`. A key stands for `ratio`."""

    def __init__(self, lengths, new, ratio=1, heads=HEADS):
        count = len(lengths)
        self.lengths, self.new = torch.tensor(lengths), torch.tensor(new)
        self.owners = torch.arange(count).repeat_interleave(self.new)
        ends = self.new.cumsum(0)
        positions = torch.arange(sum(new)) + (self.lengths - ends)[self.owners]
        self.ratio, self.tokens, self.windows = ratio, positions + 1, (positions + 1) // ratio
        self.table = (torch.randperm(count * PAGES, generator=seeded(1)) + 1).view(-1, PAGES).int()
        self.keys = small(2, 1, count * PAGES + 1, 64, 128)
        self.scales = small(3, 1, count * PAGES + 1, 64).exp2()
        parts = self.keys.to(FP8).flatten(1), self.scales
        self.pages = torch.cat([each.view(torch.uint8) for each in parts], 1)
        queries = small(4, 1, sum(new), heads, 128) * (small(5, 8, sum(new), heads, 128) == 0)
        self.queries, self.weights = queries.to(FP8), small(6, 1, sum(new), heads)

    def on(self, device):
        """For an engine. The reference's answers come from the original."""
        moved = copy.copy(self)
        vars(moved).update(on(device, vars(self)))
        return moved

    @property
    def device(self):
        return self.table.device

    @property
    def inputs(self):
        return self.queries, self.weights

    @property
    def token_slots(self):
        size = 64 * self.ratio
        return (
            (self.table[:, :, None] * size + torch.arange(size, device=self.device))
            .flatten(1)
            .int()
        )

    def expanded(self):
        """The selected keys' tokens, then the unfinished group's, then -1."""
        out = torch.full((len(self.tokens), (K + 1) * self.ratio - 1), -1, dtype=torch.int32)
        for row, groups, end in zip(out, self.positions(), self.tokens.tolist(), strict=True):
            kept = [*groups.tolist(), end // self.ratio]
            tokens = [token for token in range(end) if token // self.ratio in kept]
            row[: len(tokens)] = torch.tensor(tokens)
        return out

    def scores(self):
        keys, scales = (each[self.table].flatten(1, 2) for each in (self.keys, self.scales))
        products = torch.einsum("rhd,rsd->rhs", self.queries.float(), keys[self.owners]).relu()
        return (products * self.weights[:, :, None]).sum(1) * scales[self.owners]

    def positions(self, **options):
        return reference_topk(self.scores(), self.windows, K, **options)

    def slots(self, **options):
        return self.positions(page_table=self.table, table_rows=self.owners, **options)


def tied_scores(lengths, width=304, dtype=torch.float32):
    """Scores, their int32 lengths, and the reference's positions."""
    scores, lengths = small(7, 5, len(lengths), width).to(dtype), torch.tensor(lengths).int()
    return scores, lengths, reference_topk(scores, lengths, K)


def bare(kind, **attributes):
    """One of an engine's modules without its weights, which only CUDA kernels would read."""
    layer = kind.__new__(kind)
    torch.nn.Module.__init__(layer)
    vars(layer).update(attributes)
    return layer


def padded(rows, count, value=0):
    """With `count` more rows, as engines add for their graphs."""
    return torch.cat([rows, torch.full((count, *rows.shape[1:]), value).to(rows)])


class Scored:
    """Counts the pairs of a row and a key that our scorer is given."""

    def __init__(self, monkeypatch):
        from dsa_runtime.indexer.scorers.native import NativeScorer

        self.pairs, score = 0, NativeScorer.__call__

        def counting(scorer, request, scratch):
            # Start-up loads no kernel for other index tensors.
            assert {each.dtype for each in request.windows[:3] if each is not None} == {torch.int32}
            assert request.windows.page_table.stride(1) == 1
            self.pairs += int(request.windows.lengths.clamp(min=0).sum())
            return score(scorer, request, scratch)

        monkeypatch.setattr(NativeScorer, "__call__", counting)


class Seen(list):
    """An observer."""

    def __call__(self, layer, positions, step):
        self.append((layer, positions.tolist()))
