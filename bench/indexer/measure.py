"""Times one case, checks its answer, and measures scratch memory."""

import statistics
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from bench.graph_timing import replay_microseconds
from bench.indexer.cases import Case, Inputs, make_inputs
from bench.indexer.peers import deep_gemm_scores, score_and_select
from dsa_runtime import Indexer, Windows
from dsa_runtime.cache.key_format import PAGE_TOKENS
from dsa_runtime.indexer.scorers.base import Scoring
from dsa_runtime.indexer.scorers.native import NativeScorer
from dsa_runtime.reference import reference_topk

_CHECKED_ROWS = 4
_Contender = Callable[[Inputs], Callable[[], object]]


def our_selection(indexer: Indexer, inputs: Inputs, fp8: bool = True) -> Callable[[], object]:
    given = (inputs.fp8_queries, inputs.fp8_weights) if fp8 else (inputs.queries, inputs.weights)
    keys = inputs.cache, inputs.windows
    return partial(indexer.select, *given, *keys, slots=inputs.slots, out=inputs.out)


def our_scores(indexer: Indexer, case: Case, inputs: Inputs) -> Callable[[], object]:
    """Return a call that runs only the scoring kernel, in one launch."""
    given = inputs.fp8_queries, inputs.fp8_weights, inputs.cache
    table, *others = inputs.windows
    windows = Windows(table[:, : case.keys // PAGE_TOKENS], *others)
    scorer = NativeScorer(inputs.cache.device, indexer.runtime.config.kernels)
    request = Scoring(*given, windows, 0, case.batch.rows_each)
    return lambda: scorer(request, torch.empty(case.batch.rows, case.keys, device="cuda"))


def measure_case(indexer: Indexer, case: Case, selectors: Sequence[str]) -> dict[str, Any]:
    """Time each contender in microseconds, and compare our answer with the references."""
    rotation = make_inputs(case)
    contenders: dict[str, _Contender] = {
        "ours": partial(our_selection, indexer),
        **{name: partial(score_and_select, name, case) for name in selectors},
        "ours from bf16": partial(our_selection, indexer, fp8=False),
        "our scores": partial(our_scores, indexer, case),
        "DeepGEMM scores": partial(deep_gemm_scores, case),
    }
    means = time_in_both_orders(case, contenders, rotation)
    peers = {name: means.pop(name) for name in selectors}
    checked = {
        "exact": is_exact(indexer, case, rotation[0]),
        "difference": _difference(indexer, case, rotation[0]),
    }
    return {"case": case.name, "group": case.group, "peers": peers, **means, **checked}


def time_in_both_orders(
    case: Case, contenders: Mapping[str, _Contender], rotation: list[Inputs]
) -> dict[str, float]:
    """Return each contender's mean time in microseconds, over one run in each order.

    Prefill reaches the GPU's power limit, so a single order would favour the first contender.
    """
    calls = {name: list(map(make, rotation)) for name, make in contenders.items()}
    times: dict[str, list[float]] = {name: [] for name in calls}
    for name in [*calls, *reversed(calls)]:
        times[name].append(replay_microseconds(calls[name], 3 if case.batch.is_prefill else 15))
    return {name: round(statistics.mean(both), 1) for name, both in times.items()}


def our_microseconds(indexer: Indexer, case: Case, only_scores: bool = False) -> float:
    calls = [
        our_scores(indexer, case, inputs) if only_scores else our_selection(indexer, inputs)
        for inputs in make_inputs(case)
    ]
    return round(replay_microseconds(calls, 3 if case.batch.is_prefill else 15), 1)


def scratch_bytes(indexer: Indexer, case: Case) -> int:
    """Return the peak memory of one call from bf16 queries, beyond its inputs and output."""
    call = our_selection(indexer, make_inputs(case)[0], fp8=False)
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return torch.cuda.max_memory_allocated() - before


def is_exact(indexer: Indexer, case: Case, inputs: Inputs) -> bool:
    rows, scores = _some_scores(indexer, case, inputs)
    our_selection(indexer, inputs)()
    table, lengths, table_rows, _ = inputs.windows.take(rows)
    pages, owners = (table, table_rows) if case.slots else (None, None)
    expected = reference_topk(scores, lengths, case.k, page_table=pages, table_rows=owners)
    return torch.equal(inputs.out[rows].cpu(), expected)


def _difference(indexer: Indexer, case: Case, inputs: Inputs) -> float:
    """Return how far our scores are from DeepGEMM's, relative to the largest score."""
    rows, ours = _some_scores(indexer, case, inputs)
    theirs, inside = deep_gemm_scores(case, inputs)()[rows, : case.keys], ours.isfinite()
    return float((ours - theirs)[inside].abs().max() / ours[inside].abs().max())


def _some_scores(indexer: Indexer, case: Case, inputs: Inputs) -> tuple[slice, Tensor]:
    rows = slice(0, None, max(1, case.batch.rows // _CHECKED_ROWS))
    windows = inputs.windows.take(rows)._replace(max_length=case.keys)
    given = inputs.fp8_queries[rows], inputs.fp8_weights[rows], inputs.cache, windows
    return rows, indexer.scores(*given)
