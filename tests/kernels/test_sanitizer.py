"""compute-sanitizer finds no bad access and no race in any kernel."""

import re

import pytest
import torch

from dsa_runtime import Indexer, RuntimeConfig, TopKRuntime, Windows
from dsa_runtime.config import KernelConfig
from dsa_runtime.kernels.common.sources import SOURCES
from dsa_runtime.reference import reference_topk
from dsa_runtime.topk.backends.native import NativeBackend
from tests.adapters.recording import test_ring
from tests.cache.formats import FORMATS
from tests.indexer import test_formats, test_pooled
from tests.indexer.cases import filled_cache, make_indexer, queries_and_weights
from tests.kernels.sanitizing import assert_clean, each_tool, kernel_names
from tests.kernels.test_engine_tables import random_cache
from tests.kernels.test_threshold_bin import crowded_row
from tests.kernels.test_topk import rows_for_every_path
from tests.selection_checks import assert_matches, ints, noise

WORKS = "topk", "indexer", "formats", "skewed", "shared", "compacted", "compacted_decode"
WORKS += "recording", "pooled_keys"


def test_every_kernel_is_watched():
    sources = "".join(path.read_text(encoding="utf-8") for path in SOURCES.rglob("*.cu"))
    entries = re.findall(r"__global__[^{;]*?(\w+)\(\s*const __grid_constant__", sources)
    assert len(entries) == sources.count("__global__")
    assert sorted(set(entries)) == kernel_names()


@pytest.mark.gpu
@each_tool
@pytest.mark.parametrize("work", WORKS)
def test_clean(tool, work):
    assert_clean(tool, __name__, f"run_{work}")


def run_topk():
    scores, lengths = rows_for_every_path()
    for portable in (False, True):
        backend = NativeBackend(RuntimeConfig(kernels=KernelConfig(portable=portable)))
        assert_matches("cuda", scores, lengths, 512 if portable else 2048, backend)
    for width in (8000, 30_000):  # a threshold bin whose list is shortened, or is tried in vain
        rows = [crowded_row(width, 600, 300, n, 1, torch.manual_seed(n)) for n in (1, 1000)]
        assert_matches("cuda", torch.stack(rows), None, 1024)
    table = torch.arange(2 * 313, dtype=torch.int32).view(2, 313)
    assert_matches("cuda", noise(2, 20001), None, 2048, row_starts=ints(1, 2), page_table=table)
    assert_matches("cuda", noise(2, 5001), None, 2048)
    for width in (3001, 9001):
        assert_matches("cuda", noise(1, width).expand(270, -1), ints(width, *[9] * 269), 64)
    assert_matches("cuda", noise(1, 420_001).expand(2, -1), ints(420_001, 300_000), 2048)


def run_indexer():
    """Storing, quantising, each kind of scorer launch, and mapping in a kernel of its own."""
    for portable in (False, True):
        kernels = KernelConfig(portable=portable)
        runtime = TopKRuntime(RuntimeConfig(device="cuda", fuse_topk=portable, kernels=kernels))
        indexer = Indexer(runtime, 64)
        cache = filled_cache([2100, 70], "cuda", hadamard=True, kernels=kernels)
        for heads, counts in (
            (64, {0: 1, 1: 1}),
            (32, {0: 2, 1: 2}),
            (64, {0: 3, 1: 3}),
            (16, {0: 40, 1: 3}),
        ):
            windows = cache.windows(counts)
            batch = *queries_and_weights(0, len(windows.lengths), heads, "cuda"), cache, windows
            mapping = windows.mapping._asdict()
            expected = reference_topk(indexer.scores(*batch), windows.lengths, 64, **mapping)
            assert torch.equal(indexer.select(*batch, slots=True).cpu(), expected)


def run_formats():
    for options, heads in zip(FORMATS.values(), (4, 32, 64, 8, 16), strict=True):
        batch = test_formats.inputs([700, 1, 97], [1, 1, 6], heads, "cuda", options)
        indexer = make_indexer("cuda")
        expected = reference_topk(indexer.scores(*batch), batch[-1].lengths, 64)
        assert torch.equal(indexer.select(*batch).cpu(), expected)


def run_pooled_keys():
    for options in ({}, {"memory_budget": 100_000}):
        test_pooled.check_fused(9000, 4, **options)


def run_recording():
    for k in (3, 2051):
        test_ring.test_the_kernel_writes_the_same_bytes(k, 2**15)


def run_skewed():
    for rows in (70, 120, 200):  # one launch, one whose blocks share multiprocessors, and two
        lengths = ints(*[3000, 5, 9, 0] * 2, 100_001, *[7] * (rows - 9))
        assert_matches("cuda", noise(1, 100_001).expand(rows, -1), lengths, 2048)


def run_shared():
    table = torch.randint(64, (1, 560), dtype=torch.int32, device="cuda").repeat(8, 1)
    table[1:, 550:], table[5, 7] = 3, 63 - table[5, 7]
    batch = *queries_and_weights(0, 8, 16, "cuda"), random_cache(64)
    scores = make_indexer("cuda").scores(*batch, Windows(table, ints(*[35_800] * 8).cuda()))
    assert scores[:, :35_800].isfinite().all()


def run_compacted(rows_each=12):
    table = torch.randint(64, (12 // rows_each, 560), dtype=torch.int32, device="cuda")
    windows = Windows.speculative(table, ints(*[9000] * len(table)).cuda(), rows_each)
    batch = *queries_and_weights(0, 12, 16, "cuda"), random_cache(64), windows
    expected = reference_topk(make_indexer("cuda").scores(*batch), windows.lengths, 64)
    assert torch.equal(make_indexer("cuda", memory_budget=220_000).select(*batch).cpu(), expected)


def run_compacted_decode():
    run_compacted(rows_each=1)
