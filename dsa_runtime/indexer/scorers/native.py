"""What a scorer is asked, and our own: the CUDA kernels on a GPU, plain torch on the CPU."""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from dsa_runtime.cache.fp8 import FP8_KEYS
from dsa_runtime.cache.key_format import pages_for
from dsa_runtime.cache.windows import Windows
from dsa_runtime.kernels.scoring.launcher import launch_scoring
from dsa_runtime.settings.config import KernelConfig

# The CPU takes this many keys and dot products at once: about 10 MB of float64.
_BLOCK_PAGES = 32
_BLOCK_PRODUCTS = 1 << 20


class Scoring(NamedTuple):
    """`score[r, s] = key_scale[s] * sum(weights[r, h] * relu(queries[r, h] . key[s]))`."""

    queries: Tensor
    """FP8 `[rows, heads, 128]`, contiguous."""
    weights: Tensor
    """float32 `[rows, heads]`, contiguous, with the queries' scales in them."""
    pages: Tensor
    """uint8 `[pages, 8448]`."""
    windows: Windows
    skip_up_to: int
    """Nobody reads the scores of a window that is no longer than this."""
    rows_each: int
    """A guess at how many neighbouring rows share a sequence. It affects only speed."""


class Scorer(Protocol):
    def __call__(self, request: Scoring, scratch: Tensor) -> Tensor:
        """Return float32 scores, at least `windows.width` wide; past a window, anything.

        They may be written to `scratch`, which is that wide, rounded up to whole pages.
        """


class NativeScorer:
    """A score depends on its query, weights and key alone, never on the rest of the call."""

    def __init__(self, config: KernelConfig) -> None:
        self._config = config

    def __call__(self, request: Scoring, scratch: Tensor) -> Tensor:
        if scratch.is_cuda:
            launch_scoring(request, scratch, self._config)
        else:
            _score_on_cpu(request, scratch)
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
    queries, weights, pages, (table, lengths, table_rows, _), skip_up_to, _ = request
    owners = torch.arange(len(lengths)) if table_rows is None else table_rows
    wanted = lengths > skip_up_to
    for owner in owners[wanted].unique().tolist():
        own = (wanted & (owners == owner)).nonzero()[:, 0]
        used = table[owner, : pages_for(int(lengths[own].max()))]
        first = 0
        for block in used.split(_BLOCK_PAGES):
            keys, scales = FP8_KEYS.split(pages[block])
            keys, scales = (
                keys.reshape(-1, FP8_KEYS.head_size).view(FP8_KEYS.query_dtype).double(),
                scales.flatten(),
            )
            at_once = _BLOCK_PRODUCTS // (len(keys) * queries.shape[1])
            for rows in own[lengths[own] > first].split(at_once):
                part = (
                    queries.view(torch.uint8)[rows].view(FP8_KEYS.query_dtype),
                    weights[rows],
                    keys,
                    scales,
                )
                scores[rows, first : first + len(keys)] = torch_scores(*part)
            first += len(keys)
