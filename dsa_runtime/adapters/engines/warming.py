"""Compiles and loads every kernel that a model can need, before its engine captures or serves."""

import logging
import os
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from dsa_runtime.adapters.engines.coverage import LayerCoverage, ModelCoverage, OurRole
from dsa_runtime.adapters.engines.indexers import SCRATCH_BYTES, EngineIndexers
from dsa_runtime.cache.fp8 import FP8_KEYS
from dsa_runtime.indexer.layout import BatchLayout, Layout, Setup
from dsa_runtime.indexer.plan import kernels_for
from dsa_runtime.jit.gpu import Gpu, describe_gpu
from dsa_runtime.jit.loader import Build
from dsa_runtime.kernels.expansion.launcher import EXPAND_POOLED_KEYS
from dsa_runtime.kernels.mapping.launcher import mapping_builds
from dsa_runtime.kernels.topk import plan as topk
from dsa_runtime.sync.modes import Replicated
from dsa_runtime.sync.step import MODES_BY_NAME

_MOST_THREADS = 16
_log = logging.getLogger(__name__)


def warm_up(
    coverage: ModelCoverage,
    indexers: EngineIndexers,
    group: Any,
    device: torch.device,
    context_tokens: int,
) -> None:
    """Load our kernels, and open `group` if a layer will use it, which makes this a collective."""
    if device.type == "cuda" and any(each.role is not OurRole.NOTHING for _, each in coverage):
        gpu = describe_gpu(device.index, indexers.config.kernels)
        _load(builds_for(coverage, gpu, indexers.sync if group.world_size > 1 else "replicated"))
    scores = any(layer.role is OurRole.SCORES for _, layer in coverage)
    if scores or (indexers.sync == "broadcast" and any(each.broadcasts for _, each in coverage)):
        indexers.open(group, device, context_tokens)


def _load(builds: list[Build]) -> None:
    began = time.monotonic()
    with ThreadPoolExecutor(min(_MOST_THREADS, len(os.sched_getaffinity(0)))) as pool:
        list(pool.map(Build.load, builds))
    _log.info("dsa-runtime loaded %d kernels in %.1f s", len(builds), time.monotonic() - began)


def builds_for(coverage: ModelCoverage, gpu: Gpu, sync: str) -> list[Build]:
    """List the kernels that a model's layers can launch, for batches of any shape."""
    builds: list[Build] = []
    for layer in dict.fromkeys(each for _, each in coverage if each.role is not OurRole.NOTHING):
        # Even where we score, the engine calls the top-k and the mapping alone for short batches.
        builds += topk.builds(gpu, topk.Form(torch.float32, any_arguments=False))
        builds += [*mapping_builds(gpu), EXPAND_POOLED_KEYS.build(gpu, {})]
        if layer.role is OurRole.SCORES:
            builds += _indexer_builds(layer, gpu, sync)
        else:
            builds += topk.builds(gpu, topk.Form(torch.bfloat16, any_arguments=False))
    return list(dict.fromkeys(builds))


def _indexer_builds(layer: LayerCoverage, gpu: Gpu, sync: str) -> Iterator[Build]:
    """Ask the planner. Engines pass FP8 queries, and some steps are not divided in any mode."""
    batch = BatchLayout(FP8_KEYS, layer.heads, FP8_KEYS.query_dtype, width=0, sequences=0)
    layout = Layout(rows=0, k=layer.k, batch=batch, forced=layer.forces_tokens)
    for mode in Replicated(1, 0), MODES_BY_NAME["sharded" if sync == "auto" else sync](2, 0):
        yield from kernels_for(layout, Setup(gpu, SCRATCH_BYTES), mode)
