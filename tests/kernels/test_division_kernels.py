"""The kernels that divide and merge compile without a GPU, and pass compute-sanitizer."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from dsa_runtime.cache.fp8 import FP8_KEYS
from dsa_runtime.kernels.division import launcher as division
from dsa_runtime.kernels.header.launcher import WRITE_HEADER
from dsa_runtime.kernels.mapping.launcher import MAP_POSITIONS, mapping_defines
from dsa_runtime.kernels.merge import launcher as merge
from dsa_runtime.kernels.scoring.plan import choose_variant
from tests.indexer.test_division import assert_undivided_bytes, check_mistaken_lengths
from tests.indexer.tied_batches import TiedBatch
from tests.jit.nvrtc import ELF, needs_nvrtc
from tests.kernels.sanitizing import assert_clean, each_tool
from tests.sync.test_merge import check_merge, check_noise


@needs_nvrtc
def test_the_kernels_compile(tmp_path):
    one_row = choose_variant(FP8_KEYS, 64, 1)
    jobs = [
        (
            division.SELECT_KEY_RANGES,
            "sm_90",
            division.selector_defines(division.selector_for(1), True),
        ),
        (division.SCORE_KEY_RANGES, "sm_90a", division.scorer_defines(one_row, False)),
        (division.DIVIDE_KEYS, "sm_90", division.planner_defines(64, False)),
        (division.ASSIGN_ROWS, "sm_80", division.planner_defines(64, True)),
        (merge.MERGE_CANDIDATES, "sm_80", merge.merge_defines(8192, True)),
        (WRITE_HEADER, "sm_80", {}),
        (MAP_POSITIONS, "sm_90", mapping_defines(False)),
        (merge.FIND_RANGES, "sm_100", merge.slice_defines(torch.float32)),
        (merge.PACK_CANDIDATES, "sm_90", merge.slice_defines(torch.float16)),
    ]

    def compile_one(source, arch, defines):
        return source.compile(arch, {**defines, "DSA_HOPPER": arch != "sm_80"}, tmp_path)

    with ThreadPoolExecutor(2) as pool:
        assert all(
            cubin.startswith(ELF) for cubin in pool.map(compile_one, *zip(*jobs, strict=True))
        )


@pytest.mark.gpu
@pytest.mark.timeout(900)  # racecheck takes seconds for each launch in clusters of 16
@each_tool
@pytest.mark.parametrize("work", ["run_division", "run_merge", "run_mistakes"])
def test_clean(tool, work):
    assert_clean(tool, __name__, work)


def run_division():
    """Subclusters of several sizes, more key ranges than blocks, each collective, whole rows."""
    for sequences, k in (
        ([(40_000, 2)], 2048),
        ([(70_000, 1), (9000, 3), (0, 2), (300, 20)], 64),
        ([(130, 1)] * 280, 64),
        ([(400, 330), (300, 190)], 64),
    ):
        batch = TiedBatch(0, sequences, "cuda", distinct=3000)
        rules = {"k": k, "keep_last": 5}
        assert_undivided_bytes([batch.on_rank(rank) for rank in range(2)], "cuda", rules)
    batch = TiedBatch(0, [(9000, 2), (3000, 1)], "cuda")  # in chunks, with a separate plan launch
    arguments = [batch.on_rank(rank) for rank in range(2)]
    assert_undivided_bytes(arguments, "cuda", {"k": 64}, memory_budget=90_000)


def run_merge():
    for seed, size in enumerate([(20_000, 2048), (9000, 2100), (700, 61)]):
        check_merge(seed, "cuda", [size])


def run_mistakes():
    for seed in (0, 1, 4):
        check_mistaken_lengths(seed, "cuda")
    for seed in (1, 4, 8):
        check_noise(seed, "cuda")
