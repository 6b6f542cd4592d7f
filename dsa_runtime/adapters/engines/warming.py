"""Compiles and loads every kernel that a model can need, before its engine captures or serves."""

import itertools
import logging
import os
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch

from dsa_runtime.adapters.engines.coverage import Reach, Verdict, Verdicts
from dsa_runtime.adapters.engines.group_indexer import GroupIndexer
from dsa_runtime.cache.fp8 import FP8_KEYS
from dsa_runtime.jit.gpu import Gpu, describe_gpu
from dsa_runtime.jit.loader import KernelSource
from dsa_runtime.kernels.chunks.launcher import LATER_CHUNKS, PLAN_CHUNKS, later_defines
from dsa_runtime.kernels.division import launcher as division
from dsa_runtime.kernels.expansion.launcher import EXPAND_GROUPS
from dsa_runtime.kernels.mapping.launcher import MAP_POSITIONS, mapping_defines
from dsa_runtime.kernels.merge.launcher import MERGE_CANDIDATES, merge_defines
from dsa_runtime.kernels.scoring import launcher as scoring
from dsa_runtime.kernels.scoring.plan import MOST_SHARING_ROWS, ScorerVariant, choose_variant
from dsa_runtime.kernels.topk.plan import SELECT_TOPK, VARIANTS, Form

_MOST_THREADS = 16
_log = logging.getLogger(__name__)


class Build(NamedTuple):
    source: KernelSource
    gpu: Gpu
    defines: tuple[tuple[str, int], ...]


def warm_up(verdicts: Verdicts, ranks: GroupIndexer, group: Any, device: torch.device) -> None:
    """Load our kernels, and open `group` if a layer will use it. Then it is a collective."""
    if device.type == "cuda":
        gpu = describe_gpu(device.index, ranks.config.kernels)
        _load(builds_for(verdicts, gpu, ranks.sync == "sharded" and group.world_size > 1))
    scores = any(verdict.reach is Reach.SCORES for _, verdict in verdicts)
    if scores or (ranks.sync == "broadcast" and any(each.broadcasts for _, each in verdicts)):
        ranks.on(group, device)


def _load(builds: list[Build]) -> None:
    began = time.monotonic()
    with ThreadPoolExecutor(min(_MOST_THREADS, len(os.sched_getaffinity(0)))) as pool:
        list(pool.map(lambda each: each.source.load(each.gpu, dict(each.defines)), builds))
    _log.info("dsa-runtime loaded %d kernels in %.1f s", len(builds), time.monotonic() - began)


def builds_for(verdicts: Verdicts, gpu: Gpu, sharded: bool) -> list[Build]:
    """A launch depends on the batch's shape, so these are the kernels for every shape."""
    builds: list[Build] = []
    for verdict in dict.fromkeys(verdict for _, verdict in verdicts):
        if verdict.reach is Reach.NOTHING:
            continue
        forms = [Form(torch.float32, False)]  # short batches come this way, whoever scores
        if verdict.reach is Reach.SCORES:
            packings = (False, True) if scoring.has_wgmma(gpu) else (False,)
            forms += (Form(torch.float32, verdict.forces_tokens, each) for each in packings)
            builds += _scorers(gpu, verdict.heads)
            builds += _for_dividing(gpu, verdict) if sharded else ()
        else:
            forms.append(Form(torch.bfloat16, False))
        builds.append(_build(EXPAND_GROUPS, gpu, {}))
        builds += (_build(MAP_POSITIONS, gpu, mapping_defines(each)) for each in (False, True))
        builds += (
            _build(SELECT_TOPK, gpu, variant.defines(form, gpu.hopper))
            for form, variant in itertools.product(forms, VARIANTS)
            if gpu.hopper or not variant.role  # two launches need clusters
        )
    return list(dict.fromkeys(builds))


def _scorers(gpu: Gpu, heads: int) -> Iterator[Build]:
    if not scoring.has_wgmma(gpu):
        for one_row in (False, True):
            defines = scoring.portable_defines(FP8_KEYS, heads, one_row)
            yield _build(scoring.PORTABLE_SCORER, gpu, defines)
        return
    yield _build(PLAN_CHUNKS, gpu, scoring.portable_defines(FP8_KEYS, 0))
    hopper = scoring.with_wgmma(gpu)
    for variant, packed in itertools.product(_hopper_variants(heads), (False, True)):
        yield _build(scoring.HOPPER_SCORER, hopper, variant.defines(packed))
    for rows_each in range(MOST_SHARING_ROWS):
        variant = choose_variant(FP8_KEYS, heads, rows_each)._replace(warpgroups=4)
        yield _build(LATER_CHUNKS, hopper, later_defines(variant))


def _for_dividing(gpu: Gpu, verdict: Verdict) -> Iterator[Build]:
    defines = division.selector_defines(division.selector_for(verdict.k), gpu.hopper)
    yield _build(division.SELECT_PIECES, gpu, defines)
    for int64 in (False, True):
        yield _build(MERGE_CANDIDATES, gpu, merge_defines(verdict.k, int64))
        for planner in (division.DIVIDE_KEYS, division.DEAL_ROWS):
            yield _build(planner, gpu, division.planner_defines(FP8_KEYS.page_tokens, int64))
        for variant in _hopper_variants(verdict.heads) if scoring.has_wgmma(gpu) else ():
            defines = division.scorer_defines(variant, int64)
            yield _build(division.SCORE_PIECES, scoring.with_wgmma(gpu), defines)


def _hopper_variants(heads: int) -> Iterator[ScorerVariant]:
    for rows_each, may_share in itertools.product(range(MOST_SHARING_ROWS), (False, True)):
        yield choose_variant(FP8_KEYS, heads, rows_each, may_share)


def _build(source: KernelSource, gpu: Gpu, defines: dict[str, int]) -> Build:
    return Build(source, gpu, tuple(defines.items()))
