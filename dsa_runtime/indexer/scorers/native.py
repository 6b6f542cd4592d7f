"""Our own scorer: the CUDA kernels on a GPU, plain torch on the CPU."""

from collections.abc import Sequence

from torch import Tensor

from dsa_runtime.cache.key_format import KeyFormat
from dsa_runtime.cache.paged import PagedKeyCache
from dsa_runtime.config.settings import KernelConfig
from dsa_runtime.indexer.scorers.base import Scorer, Scoring
from dsa_runtime.indexer.scorers.cpu import score_on_cpu
from dsa_runtime.jit.launch import BoundLaunch
from dsa_runtime.kernels.bf16_scoring.launcher import launch_bf16_scoring
from dsa_runtime.kernels.scoring.launcher import (
    ScoringSettings,
    ScoringTensors,
    describe_cache,
    launch_scoring,
)


class NativeScorer(Scorer):
    """A score depends on its query, weights and key alone, never on the rest of the call."""

    name = "native"

    def __call__(self, request: Scoring, scratch: Tensor) -> Tensor:
        if scratch.is_cpu:
            score_on_cpu(request, scratch)
            return scratch
        queries, weights, cache, (table, lengths, table_rows, _), skip_up_to, rows_each = request
        tensors = ScoringTensors(queries, weights, scratch, table, lengths, table_rows)
        settings = ScoringSettings(cache.key_format, skip_up_to, rows_each, self.config)
        bind_scoring(tensors, settings, cache).run()
        return scratch


def bind_scoring(
    tensors: ScoringTensors, settings: ScoringSettings, cache: PagedKeyCache
) -> BoundLaunch:
    """Bind the FP8 kernel if it takes these keys and heads, and otherwise the bfloat16 kernel."""
    keys, heads = cache.key_format, tensors.queries.shape[1]
    launcher = launch_scoring if heads in keys.head_counts else launch_bf16_scoring
    cache_words = locate_cache(cache.data, keys, heads, settings.config)
    return BoundLaunch(launcher.prepared(tensors, settings), tensors, cache_words)


def locate_cache(pages: Tensor, keys: KeyFormat, heads: int, config: KernelConfig) -> Sequence[int]:
    """Return the words by which the kernel of `bind_scoring` finds a cache's pages."""
    if heads in keys.head_counts:
        return describe_cache(pages, keys, config)
    return pages.data_ptr(), pages.shape[0], pages.stride(0)
