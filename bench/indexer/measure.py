"""Times one case, checks its answer, and measures scratch memory."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from bench.graph_timing import replay_microseconds
from bench.indexer.cases import TOP_K, Case, Inputs, make_inputs
from bench.indexer.peers import deep_gemm_scores, score_and_select
from dsa_runtime import Indexer
from dsa_runtime.indexer.scorer import NativeScorer, Scoring
from dsa_runtime.reference import reference_topk

_CHECKED_ROWS = 4


def our_selection(indexer: Indexer, inputs: Inputs, fp8: bool = True) -> Callable[[], object]:
    given = (inputs.fp8_queries, inputs.fp8_weights) if fp8 else (inputs.queries, inputs.weights)
    return partial(indexer.select, *given, inputs.cache, inputs.windows, out=inputs.out)


def our_scores(indexer: Indexer, case: Case, inputs: Inputs) -> Callable[[], object]:
    """The scoring kernel alone, in one launch."""
    rows_each = 1 if case.phase == "decode" else case.rows
    given = inputs.fp8_queries, inputs.fp8_weights, inputs.cache.data, inputs.windows
    scorer, request = NativeScorer(indexer.runtime.config.kernels), Scoring(*given, 0, rows_each)
    return lambda: scorer(request, torch.empty(case.rows, case.length, device="cuda"))


def measure_case(indexer: Indexer, case: Case, selectors: Sequence[str]) -> dict[str, Any]:
    """Microseconds for each contender, and how far our answer is from the references."""
    rotation = make_inputs(case)

    def time(make: Callable[[Inputs], Callable[[], object]]) -> float:
        replays = 15 if case.phase == "decode" else 5
        return round(replay_microseconds([make(inputs) for inputs in rotation], replays), 1)

    result: dict[str, Any] = {
        "case": case.name,
        "phase": case.phase,
        "ours": time(partial(our_selection, indexer)),
        "peers": {name: time(partial(score_and_select, name, case)) for name in selectors},
        "ours from bf16": time(partial(our_selection, indexer, fp8=False)),
        "our scores": time(partial(our_scores, indexer, case)),
        "DeepGEMM scores": time(partial(deep_gemm_scores, case)),
    }
    return result | _check(indexer, case, rotation[0])


def scratch_bytes(indexer: Indexer, case: Case) -> int:
    """The most memory that one call from bf16 queries takes, beyond its inputs and output."""
    call = our_selection(indexer, make_inputs(case)[0], fp8=False)
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return torch.cuda.max_memory_allocated() - before


def _check(indexer: Indexer, case: Case, inputs: Inputs) -> dict[str, Any]:
    rows = slice(0, case.rows, max(1, case.rows // _CHECKED_ROWS))
    windows = inputs.windows.take(rows)
    ours = indexer.scores(inputs.fp8_queries[rows], inputs.fp8_weights[rows], inputs.cache, windows)
    theirs = deep_gemm_scores(case, inputs)()[rows, : case.length]
    inside = ours.isfinite()
    our_selection(indexer, inputs)()
    return {
        "exact": torch.equal(inputs.out[rows].cpu(), reference_topk(ours, windows.lengths, TOP_K)),
        "difference": float((ours - theirs)[inside].abs().max() / ours[inside].abs().max()),
    }
