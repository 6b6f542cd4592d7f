"""What our indexer is compared with: DeepGEMM's scorer, followed by another library's top-k.

What an engine does once a step is not timed: both kernels' plans, and for prefill the gathering of
the pages into the contiguous keys that DeepGEMM needs. Where a case asks for slots, only v2 maps
its positions; the other top-k kernels are spared that work.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from bench.indexer.cases import Case, Inputs
from dsa_runtime.cache.fp8 import FP8_KEYS
from dsa_runtime.cache.key_format import PAGE_TOKENS
from dsa_runtime.indexer.scorers.deep_gemm import import_deep_gemm

Call = Callable[[], Tensor]
Select = Callable[[Tensor], object]


def deep_gemm_scores(case: Case, inputs: Inputs) -> Call:
    library = import_deep_gemm()
    queries, weights, (table, lengths, _, _) = (
        inputs.fp8_queries,
        inputs.fp8_weights,
        inputs.windows,
    )
    if case.batch.is_prefill:
        keys, scales = FP8_KEYS.split(inputs.cache.data[table[0, : case.keys // PAGE_TOKENS]])
        gathered = keys.flatten(0, 1).view(FP8_KEYS.query_dtype), scales.flatten()
        starts = torch.zeros_like(lengths)
        return lambda: library.fp8_mqa_logits(queries, gathered, weights, starts, lengths)
    # On Hopper, DeepGEMM takes one or two rows a sequence. For more, engines repeat the table.
    together = 2 - case.batch.rows_each % 2
    queries, lengths = queries.unflatten(0, (-1, together)), lengths.view(-1, together)
    table = table.repeat_interleave(case.batch.rows_each // together, 0)
    cache = inputs.cache.data.view(inputs.cache.pages, PAGE_TOKENS, 1, -1)
    plan = library.get_paged_mqa_logits_metadata(lengths, PAGE_TOKENS, library.get_num_sms())
    arguments = queries, cache, weights, lengths, table, plan, case.width
    return lambda: library.fp8_paged_mqa_logits(*arguments)


def _sglang_v2(case: Case, inputs: Inputs) -> Select:
    from sglang.kernels.ops.attention.dsv4 import topk

    (table, lengths, _, _), out = inputs.windows, inputs.out
    if case.batch.is_prefill:
        zeros = torch.zeros_like(lengths)
        return lambda scores: topk.topk_transform_ragged_v2(
            scores, lengths, out_offsets=zeros, out_indices=out
        )
    plan = topk.plan_topk_v2(lengths)
    pages = table.repeat_interleave(case.batch.rows_each, 0) if case.slots else None
    return lambda scores: topk.topk_transform_paged_v2(
        scores, lengths, pages, out, PAGE_TOKENS, plan
    )


def _flashinfer(case: Case, inputs: Inputs) -> Select:
    import flashinfer

    lengths = inputs.windows.lengths
    zeros = torch.zeros_like(lengths)
    # FlashInfer takes only a contiguous tensor, so it gets DeepGEMM's rows with their padding. A
    # prefill's last row has none, so it is spared that row.
    rows = len(lengths) - case.batch.is_prefill

    def select(scores: Tensor) -> object:
        padded = scores.as_strided((rows, scores.stride(0)), scores.stride())
        return flashinfer.top_k_ragged_transform(
            padded, zeros[:rows], lengths[:rows], case.k, dsa_graph_safe=True
        )

    return select


def _sgl_kernel(case: Case, inputs: Inputs) -> Select:
    import sgl_kernel

    return lambda scores: sgl_kernel.fast_topk_v2(scores, inputs.windows.lengths, case.k, None)


SELECTORS = {"v2": _sglang_v2, "flashinfer": _flashinfer, "sgl-kernel": _sgl_kernel}


def score_and_select(name: str, case: Case, inputs: Inputs) -> Callable[[], object]:
    scores = deep_gemm_scores(case, inputs)
    select = SELECTORS[name](case, inputs)
    return lambda: select(scores())
