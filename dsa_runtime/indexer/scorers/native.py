"""Our own scorer: the CUDA kernels on a GPU, plain torch on the CPU."""

import torch
from torch import Tensor

from dsa_runtime.cache.key_format import pages_for
from dsa_runtime.indexer.scorers.base import Scorer, Scoring
from dsa_runtime.kernels.common.chunk import UNPACKED
from dsa_runtime.kernels.scoring.launcher import (
    ScoringSettings,
    ScoringTensors,
    describe_cache,
    launch_scoring,
)

# The CPU takes this many keys and dot products at once: about 10 MB of float64.
_BLOCK_PAGES = 32
_BLOCK_PRODUCTS = 1 << 20


class NativeScorer(Scorer):
    """A score depends on its query, weights and key alone, never on the rest of the call."""

    name = "native"

    def __call__(self, request: Scoring, scratch: Tensor) -> Tensor:
        if scratch.is_cpu:
            _score_on_cpu(request, scratch)
            return scratch
        queries, weights, cache, (table, lengths, table_rows, _), skip_up_to, rows_each = request
        launch_scoring(
            ScoringTensors(queries, weights, scratch, table, lengths, table_rows),
            ScoringSettings(cache.key_format, skip_up_to, rows_each, self.config),
            (*UNPACKED, *describe_cache(cache.data, cache.key_format, self.config)),
        )
        return scratch


def torch_scores(queries: Tensor, weights: Tensor, keys: Tensor, scales: Tensor) -> Tensor:
    """float32 `[rows, tokens]` scores of FP8 queries against FP8 `[tokens, 128]` keys.

    A sum of 128 FP8 products is exact in float64, in whatever order the matrix product adds them.
    The heads are then added as a fixed tree, so no shape can change a bit.
    """
    terms = (queries.double() @ keys.double().T).float().relu_().mul_(weights[:, :, None])
    while terms.shape[1] > 1:
        terms = torch.add(*terms.chunk(2, 1))
    return terms[:, 0] * scales


def _score_on_cpu(request: Scoring, scores: Tensor) -> None:
    queries, weights, cache, (table, lengths, table_rows, _), skip_up_to, _ = request
    owners = torch.arange(len(lengths)) if table_rows is None else table_rows
    wanted = lengths > skip_up_to
    for owner in owners[wanted].unique().tolist():
        own = (wanted & (owners == owner)).nonzero()[:, 0]
        used = table[owner, : pages_for(int(lengths[own].max()))]
        first = 0
        for block in used.split(_BLOCK_PAGES):
            keys, scales = cache.key_format.split(cache.data[block])
            keys, scales = (
                keys.flatten(0, 1).view(queries.dtype).double(),
                scales.flatten(),
            )
            at_once = _BLOCK_PRODUCTS // (len(keys) * queries.shape[1])
            for rows in own[lengths[own] > first].split(at_once):
                part = (
                    queries.view(torch.uint8)[rows].view(queries.dtype),
                    weights[rows],
                    keys,
                    scales,
                )
                scores[rows, first : first + len(keys)] = torch_scores(*part)
            first += len(keys)
