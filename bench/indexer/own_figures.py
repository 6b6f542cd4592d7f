"""Measures what has no peer: shared prefixes, the portable scorer, CPU time and scratch."""

from dataclasses import replace

from bench.batches import K, M, Sequences
from bench.host_timing import eager_microseconds
from bench.indexer.cases import TOP_K, Case, make_inputs
from bench.indexer.measure import our_microseconds, our_selection, scratch_bytes
from dsa_runtime import Indexer, TopKRuntime
from dsa_runtime.config import KernelConfig


def own_figures(indexer: Indexer) -> dict[str, float]:
    figures = {}
    portable_config = replace(indexer.runtime.config, kernels=KernelConfig(portable=True))
    with TopKRuntime(portable_config) as runtime:
        portable = Indexer(runtime, TOP_K)
        for heads in (64, 32):
            shared = Case("", heads, Sequences(64, 128 * K), shared=126 * K)
            for case in (shared, Case("", heads, Sequences(1, 128 * K, 64))):
                figures[f"{case.name}: scores, us"] = our_microseconds(indexer, case, True)
                figures[f"{case.name}: selection too, us"] = our_microseconds(indexer, case)
            for batch in (Sequences(1, 32 * K, 4096), Sequences(16, 128 * K)):
                case = Case("", heads, batch)
                figures[f"{case.name}: scores, us"] = our_microseconds(indexer, case, True)
                figures[f"{case.name}: portable, us"] = our_microseconds(portable, case, True)
    inputs = make_inputs(Case("", 64, Sequences(16, 8 * K)))[0]
    for name, fp8 in (("FP8", True), ("bf16", False)):
        call = our_selection(indexer, inputs, fp8)
        figures[f"host time of an eager call from {name}, us"] = eager_microseconds(call)
    for length in (128 * K, M):
        case = Case("", 64, Sequences(1, length, 4096))
        figures[f"{case.name}: scratch, bytes"] = scratch_bytes(indexer, case)
    return figures
