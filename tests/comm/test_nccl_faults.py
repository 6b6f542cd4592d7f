"""On real NCCL, no failure is a hang, and neither is shutting down."""

import os
import subprocess
import sys
import time

import pytest
import torch

from dsa_runtime import DSAError, PeerError, RuntimeConfig, TopKRuntime
from dsa_runtime.errors import ArgumentError
from tests.comm.engine import engine_group
from tests.ranks import run_ranks
from tests.sync.inputs import assert_reference, batch
from tests.sync.test_nccl import capture

pytestmark = pytest.mark.gpu
TIMEOUT = 4


def _lost_leader(rank, transport, fault, captured):
    with TopKRuntime(RuntimeConfig(tp=2, transport=transport, timeout=TIMEOUT)) as runtime:
        data = torch.zeros(1024, dtype=torch.int32, device=runtime.device)
        if captured:
            graph, _ = capture(lambda: runtime.broadcast(data))
        runtime.group.exchange("ready")
        if rank == 0:
            time.sleep(0.5 if fault == "dies" else 600)
            os._exit(1)
        if captured:
            graph.replay()
            if fault == "stalls":  # a death is seen without it
                runtime.watch()
        else:
            runtime.broadcast(data)
        torch.cuda.synchronize()
        with pytest.raises(DSAError) as caught:
            runtime.broadcast(data)
        return str(caught.value)


@pytest.mark.parametrize("transport", ["cupy", "process-group"])
@pytest.mark.parametrize(
    ("fault", "captured", "message"),
    [
        ("dies", False, "rank 0 died"),
        ("dies", True, "rank 0 died"),
        ("stalls", False, "timeout of 4 s: rank 0 stalled"),
        ("stalls", True, "timeout of 4 s: a rank skipped a replay"),
    ],
)
def test_a_lost_leader_frees_the_gpu_and_raises(transport, fault, captured, message):
    assert message in run_ranks(2, _lost_leader, transport, fault, captured, lost=[0])[1]


def _stall_in_an_engine(rank):
    group = engine_group(rank, "nccl", [(0, 1)])
    with TopKRuntime(RuntimeConfig(timeout=TIMEOUT), group) as runtime:
        if rank == 0:
            time.sleep(600)
        runtime.broadcast(torch.zeros(1024, dtype=torch.int32, device=runtime.device))
        with pytest.raises(DSAError, match="rank 0 stalled"):
            runtime.synchronize()
    assert not torch.cuda.current_stream().query()  # the engine's group is not ours to abort
    group.abort()


def test_a_stall_on_an_engines_group_raises_and_leaves_the_group_alone():
    run_ranks(2, _stall_in_an_engine, lost=[0])


def _leader_error(rank):
    with TopKRuntime(RuntimeConfig(tp=2)) as runtime:
        scores, lengths = batch(0, 3, 4096, runtime.device)

        def spoilt_step():
            runtime.select(scores.double(), lengths, 64)
            runtime.synchronize()

        with pytest.raises(PeerError if rank else ArgumentError, match="float64"):
            spoilt_step()
        assert_reference(runtime.select(scores, lengths, 64), scores, lengths, 64)


def test_an_error_on_the_leader_reaches_the_follower():
    run_ranks(2, _leader_error)


_CLOSE_WITH_A_GRAPH = """
import torch
from dsa_runtime import RuntimeConfig, TopKRuntime

graphs = []
for transport in ("cupy", "process-group"):
    with TopKRuntime(RuntimeConfig(tp=2, transport=transport)) as runtime:
        data = torch.full((8,), runtime.rank + 1, dtype=torch.int32, device=runtime.device)
        graphs.append(torch.cuda.CUDAGraph())
        with torch.cuda.graph(graphs[-1]):
            runtime.broadcast(data)
        graphs[-1].replay()
    print(f"received {data[0].item()}")  # one write: the ranks share an unbuffered pipe
never_closed = TopKRuntime(RuntimeConfig(tp=2))
graphs.append(torch.cuda.CUDAGraph())
with torch.cuda.graph(graphs[-1]):
    never_closed.broadcast(data)
"""


def test_closing_with_a_graph_alive_exits(tmp_path):
    script = tmp_path / "close.py"
    script.write_text(_CLOSE_WITH_A_GRAPH)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    output = subprocess.check_output(
        [*torchrun, "--nproc-per-node=2", script], env=environment, text=True, timeout=120
    )
    assert output.count("received 1") == 4


def _freed_after_graphs_go(rank):
    import psutil

    threads = []
    for _ in range(3):
        with TopKRuntime(RuntimeConfig(tp=2)) as runtime:
            data = torch.zeros(8, dtype=torch.int32, device=runtime.device)
            graph, _ = capture(lambda: runtime.broadcast(data))  # noqa: B023
            graph.replay()
            del graph
        threads.append(psutil.Process().num_threads())
    return threads


def test_communicators_are_freed_once_their_graphs_are_gone():
    for first, _, last in run_ranks(2, _freed_after_graphs_go):
        assert last <= first + 1  # each communicator that is kept has several threads
