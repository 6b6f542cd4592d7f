"""After the plug-ins' warm-up, no batch that an engine sends has to compile a kernel."""

from functools import partial
from types import SimpleNamespace

import pytest
import torch

from bench.collectives.lone_rank import deliver, lone_ranks
from dsa_runtime import Indexer, RuntimeConfig, TopKRuntime
from dsa_runtime.adapters.engines.coverage import LayerCoverage, OurRole
from dsa_runtime.adapters.engines.warming import builds_for, warm_up
from dsa_runtime.config import KernelConfig
from dsa_runtime.jit.gpu import Gpu
from tests.indexer.cases import FP8
from tests.indexer.tied_batches import TiedBatch

HEADS, K = 64, 2048
COVERAGE = [("Indexer", LayerCoverage(OurRole.SCORES, heads=HEADS, k=K))]
BATCHES = (
    [(3000, 1)],
    [(70_000, 1)] * 2,
    [(200_000, 1)] + [(6000, 1)] * 63,
    [(40_000, 4)] * 16,
    [(9000, 500), (30_000, 200)],
)


@pytest.mark.parametrize(("arch", "hopper"), [("sm_80", False), ("sm_90", True), ("sm_100", True)])
def test_the_kernels_that_divide_are_loaded_only_under_sharded(arch, hopper, tmp_path):
    gpu = Gpu(0, arch, 132, 200_000, hopper, tmp_path, 0)
    alone, broadcast, sharded = (
        {build.source.name for build in builds_for(COVERAGE, gpu, sync)}
        for sync in ("replicated", "broadcast", "sharded")
    )
    assert broadcast - alone == {"encode_rows", "decode_rows"}
    dividing = {"divide_keys", "assign_rows", "select_key_ranges", "merge_candidates"}
    assert sharded - broadcast == dividing | ({"score_key_ranges"} if arch == "sm_90" else set())


@pytest.mark.gpu
def test_no_batch_compiles_after_the_warm_up(tmp_path):
    config = RuntimeConfig(device="cuda", kernels=KernelConfig(tmp_path))
    ranks = SimpleNamespace(config=config, sync="sharded", open=lambda *_: None)
    warm_up(COVERAGE, ranks, SimpleNamespace(world_size=2), torch.device("cuda", 0), 1 << 20)
    warmed = set(tmp_path.iterdir())
    assert warmed

    for sequences in BATCHES:
        queries, *rest = TiedBatch(0, sequences, "cuda", heads=HEADS).on_rank(0)
        runtimes = lone_ranks(2, config)
        alone, *divided = (
            partial(Indexer(runtime, K).select, queries.to(FP8), *rest, slots=True)
            for runtime in (TopKRuntime(config), *runtimes)
        )
        deliver(runtimes, divided)
        assert torch.equal(divided[0](), alone())
    assert set(tmp_path.iterdir()) == warmed
