"""Our own scorer: the CUDA kernels on a GPU, plain torch on the CPU."""

from torch import Tensor

from dsa_runtime.indexer.scorers.base import Scorer, Scoring
from dsa_runtime.indexer.scorers.cpu import score_on_cpu
from dsa_runtime.kernels.bf16_scoring.launcher import launch_bf16_scoring
from dsa_runtime.kernels.common.chunk import UNPACKED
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
        layout, pages = cache.key_format, cache.data
        tensors = ScoringTensors(queries, weights, scratch, table, lengths, table_rows)
        settings = ScoringSettings(layout, skip_up_to, rows_each, self.config)
        if queries.shape[1] in layout.head_counts:
            where = describe_cache(pages, layout, self.config)
            launch_scoring(tensors, settings, (*UNPACKED, *where))
        else:
            where = pages.data_ptr(), pages.shape[0], pages.stride(0)
            launch_bf16_scoring(tensors, settings, (*UNPACKED, *where))
        return scratch
