"""Selections that travel over real NCCL, eagerly and in CUDA graphs.

Each rank has a GPU of its own where there are enough, and otherwise they share.
"""

import importlib.util
import os
import subprocess
import sys
import time

import pytest
import torch
import torch.distributed as dist

from dsa_comm import Broadcaster
from dsa_runtime import DivergenceError, DSAError, RuntimeConfig, TopKRuntime, select_topk
from tests.comm.engine import PyNccl, coordinator, engine_group
from tests.ranks import run_ranks
from tests.sync.inputs import assert_reference, batch, page_table

pytestmark = pytest.mark.gpu
ROWS, COLS, K = 5, 8192, 2048
CODED_ROWS = 257  # enough to be sent in the Elias-Fano code


def capture(step, mode="global"):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode=mode):
        result = step()
    return graph, result


def replay_selections(runtime, replays=4, rows=ROWS):
    """Capture before any eager collective, then replay with new scores, lengths and tables."""
    scores, lengths = batch(0, rows, COLS, runtime.device)
    table = page_table(0, rows, COLS, device=runtime.device)
    given = scores if runtime.needs_scores else None
    strided = torch.empty(K, rows, dtype=torch.int32, device=runtime.device).t()

    def step():
        runtime.select(given, lengths, K, out=strided)
        return runtime.select(given, lengths, K, page_table=table)

    select_topk(scores, lengths, K)  # loads the kernel
    graph, paged = capture(step)
    for replay in range(1, replays + 1):
        fresh = batch(100 * runtime.group.ranks[0] + replay, rows, COLS)
        scores.copy_(fresh[0])
        lengths.copy_(fresh[1])
        table.copy_(page_table(runtime.rank + 10 * replay, rows, COLS))
        graph.replay()
        assert_reference(strided, *fresh, K)
        assert_reference(paged, *fresh, K, page_table=table)
    assert_reference(step(), *fresh, K, page_table=table)
    runtime.check()
    return graph


def _plain_tensors(rank, transport):
    with TopKRuntime(RuntimeConfig(tp=4, dp=2, transport=transport)) as runtime:
        group, leader = runtime.group, runtime.group.ranks[0]
        data = torch.zeros(1000, dtype=torch.int32, device=runtime.device)
        graph, gathered = capture(lambda: (group.all_gather(data), group.broadcast(data))[0])
        for replay in range(10):
            data.fill_(100 * replay + rank)
            graph.replay()
            assert gathered[:, -1].tolist() == [100 * replay + each for each in group.ranks]
            assert data.unique().tolist() == [100 * replay + leader]
        on_host = torch.tensor([rank])
        assert group.broadcast(on_host).item() == leader
        del graph
        started = time.monotonic()
    return runtime.describe(), time.monotonic() - started


@pytest.mark.parametrize(
    ("transport", "described"),
    [
        ("auto", "transport process-group when eager, cupy in a CUDA graph"),
        ("process-group", "transport process-group (as configured)"),
    ],
)
def test_collectives_replay_with_fresh_data(transport, described):
    for description, closing in run_ranks(4, _plain_tensors, transport):
        print(description, f"closed in {closing:.2f} s")
        assert described in description
        assert ("shared between ranks" in description) == (torch.cuda.device_count() < 4)


def _every_mode(rank, transport):
    with TopKRuntime(RuntimeConfig(tp=4, dp=2, transport=transport)) as first:
        replay_selections(first, replays=10)
        replay_selections(first, replays=2, rows=CODED_ROWS)
        for sync in ("sharded", "replicated"):
            with TopKRuntime(RuntimeConfig(sync=sync), first.group) as runtime:
                replay_selections(runtime)
                replay_selections(runtime, replays=2, rows=CODED_ROWS)
        scores, lengths = batch(first.group_index, ROWS, COLS, first.device)
        mine = scores[:, first.rank_in_group :: 2].contiguous()
        options = {"keep_first": 16, "keep_last": 100}
        graph, merged = capture(
            lambda: first.select_context_parallel(mine, lengths, K, interleave=1, **options)
        )
        scores.neg_(), mine.neg_(), graph.replay()
        assert_reference(merged, scores, lengths, K, **options)
        return first.group.transport(capturing=True), first.device.index


@pytest.mark.parametrize("transport", ["cupy", "process-group"])
def test_captured_selection_in_every_mode(transport):
    gpus = torch.cuda.device_count()
    assert run_ranks(4, _every_mode, transport) == [(transport, r % gpus) for r in range(4)]


def _engine_groups(rank):
    group = engine_group(rank, "nccl")
    used = []
    for pynccl in (PyNccl(group), PyNccl(group, available=rank % 2 == 0), None):
        with TopKRuntime(RuntimeConfig(), coordinator(group, pynccl)) as runtime:
            warm_calls = pynccl.calls if pynccl else 0
            replay_selections(runtime, replays=2)
            used.append((runtime.group.transport(True), pynccl.calls - warm_calls if pynccl else 0))
    still_works = torch.ones(1, device="cuda")
    dist.all_reduce(still_works, group=group)
    total = still_works.item()
    dist.barrier()  # a rank that exits at once can cut off what NCCL still has to send its peer
    return used, total


def test_an_engines_pynccl_is_used_only_if_every_rank_has_it():
    expected = ([("pynccl", 2), ("cupy", 0), ("cupy", 0)], 2)
    assert run_ranks(4, _engine_groups) == [expected] * 4


def _sglang_pynccl(rank):
    from sglang.srt.distributed.device_communicators.pynccl import PyNcclCommunicator

    group = engine_group(rank, "nccl", [(0, 1)])
    pynccl = PyNcclCommunicator(dist.group.WORLD, torch.cuda.current_device())
    for sync in ("broadcast", "sharded"):
        with TopKRuntime(RuntimeConfig(sync=sync), coordinator(group, pynccl)) as runtime:
            replay_selections(runtime, replays=3)
    return runtime.group.transport(capturing=True)


@pytest.mark.skipif(importlib.util.find_spec("sglang") is None, reason="needs SGLang")
def test_sglangs_own_pynccl():
    assert run_ranks(2, _sglang_pynccl) == ["pynccl"] * 2


def _cupy_on_one_rank(rank):
    if rank == 1:
        sys.modules["cupy.cuda"] = None
    with TopKRuntime(RuntimeConfig(tp=2)) as runtime:
        data = torch.zeros(8, dtype=torch.int32, device=runtime.device)
        graph, _ = capture(lambda: runtime.broadcast(data))
        data.fill_(rank + 7)
        graph.replay()
        return data[0].item(), runtime.group.describe()


def test_cupy_on_some_ranks_only_makes_all_fall_back():
    for value, description in run_ranks(2, _cupy_on_one_rank):
        assert value == 7
        assert description.startswith("process-group (")
        assert "on rank 1, CuPy's NCCL does not load" in description


@pytest.mark.parametrize("imports", ["cupy.cuda.nccl, torch", "torch, cupy.cuda.nccl"])
def test_one_nccl_library_in_either_import_order(imports):
    probe = (
        f"import {imports}; from dsa_comm.transports import cupy_nccl as c; "
        "print(len(c.loaded_libraries()), c.why_no_cupy())"
    )
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    output = subprocess.check_output([sys.executable, "-c", probe], env=environment, text=True)
    assert output.strip() == "1 None" or "more than one NCCL" in output


def _gloo_under_capture(rank):
    with TopKRuntime(RuntimeConfig(), engine_group(rank, "gloo", [(0, 1)])) as runtime:
        data = torch.full((8,), rank + 7, dtype=torch.int32, device=runtime.device)
        with pytest.raises(DSAError, match="a gloo group cannot be captured"):
            capture(lambda: runtime.broadcast(data.add_(0)))
        with pytest.raises(Exception, match="before a capture"):
            capture(lambda: (data.add_(0), Broadcaster(dist.group.WORLD, "cuda")))
        return runtime.broadcast(data)[0].item()


def test_a_gloo_group_refuses_capture_and_works_eagerly():
    assert run_ranks(2, _gloo_under_capture) == [7, 7]


def _busy_streams(rank):
    with TopKRuntime(RuntimeConfig(tp=2)) as runtime:
        data = torch.full((8,), rank, dtype=torch.int32, device=runtime.device)

        def slow_step():  # long enough for our watchdog and NCCL's to poll the eager call
            runtime.broadcast(data)
            time.sleep(0.7)

        for mode in ("global", "thread_local"):
            runtime.broadcast(data)
            graph, _ = capture(slow_step, mode)
            data.fill_(rank + 5)
            graph.replay()
            assert data[0].item() == 5
        copies = []
        with torch.cuda.stream(torch.cuda.Stream()):
            for step in range(20):  # each tensor is freed at once, and its memory is reused
                sent = torch.full((1 << 16,), step + 50 * rank, dtype=torch.int32, device="cuda")
                copies.append(runtime.broadcast(sent).max())
                del sent
                torch.full((1 << 16,), 999, dtype=torch.int32, device="cuda")
            runtime.check()
            return torch.stack(copies).tolist()


def test_watchdogs_poll_during_capture_and_freed_tensors_arrive():
    assert run_ranks(2, _busy_streams) == [list(range(20))] * 2


def _audited_replays(rank):
    with TopKRuntime(RuntimeConfig(tp=2, sync="replicated", audit=True)) as runtime:
        scores, lengths = batch(0, ROWS, COLS, runtime.device)
        graph, _ = capture(lambda: runtime.select(scores, lengths, K))
        for _ in range(3):
            graph.replay()
        counted = runtime.audit()
        scores[0].mul_(1 - 2 * rank)
        graph.replay()
        with pytest.raises(DivergenceError) as caught:
            runtime.audit()
        return counted, caught.value.ranks


def test_the_audit_counts_replays_and_sees_them_diverge():
    assert run_ranks(2, _audited_replays) == [(3, (1,))] * 2
