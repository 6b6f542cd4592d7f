"""Inside an engine: its groups are used, and left as they were."""

import pytest
import torch
import torch.distributed as dist

from dsa_comm import Broadcaster, SetupError
from dsa_launch.testing import Plan, assert_group
from dsa_runtime import DSAError, RuntimeConfig, TopKRuntime
from tests.comm.engine import PyNccl, coordinator, engine_group
from tests.ranks import run_ranks
from tests.sync.inputs import assert_reference, batch

CPU = RuntimeConfig(device="cpu")


def _embedded(rank):
    group = engine_group(rank, "gloo", [(0, 2), (1, 3)])
    scores, lengths = batch(rank % 2, 5, 200)
    pynccl = PyNccl(group)
    handles = [group, coordinator(group), coordinator(group, pynccl)]
    for handle in handles[: 3 - rank % 2]:  # the groups make different numbers of runtimes
        with TopKRuntime(CPU, handle) as runtime:
            result = runtime.select(scores if runtime.is_leader else None, lengths, 16)
            assert_reference(result, scores, lengths, 16)
    assert pynccl.calls == 0  # it is for captured CUDA tensors only
    with Broadcaster(group) as broadcaster:
        assert broadcaster.broadcast(torch.tensor(rank), src=1).item() == 2 + rank % 2
        with pytest.raises(SetupError, match="src is a rank within the group, 0 to 1, got 2"):
            broadcaster.broadcast(torch.tensor(rank), src=2)
    report = assert_group(group, CPU, Plan(backends=("native",), cols=256, k=32, repeats=1))
    total = torch.tensor(rank)
    dist.all_reduce(total, group=group)
    dist.barrier()
    return runtime.rank, runtime.describe().split("; ")[1], len(report.outcomes), total.item()


def test_a_process_group_or_a_coordinator_is_used_and_outlives_the_runtime():
    expected = [(0, "groups [0,2]", 5, 2), (1, "groups [1,3]", 5, 4)]
    expected += [(2, "groups [0,2]", 5, 2), (3, "groups [1,3]", 5, 4)]
    assert run_ranks(4, _embedded) == expected


def _lifetimes(rank):
    scores, lengths = batch(0, 5, 200)
    first = TopKRuntime(RuntimeConfig(tp=2, device="cpu"))
    second = TopKRuntime(RuntimeConfig(tp=2, sync="sharded", device="cpu"))
    first.close(), first.close()
    dist.barrier()
    assert_reference(second.select(scores, lengths, 16), scores, lengths, 16)
    second.close()
    assert not dist.is_initialized()
    with TopKRuntime(RuntimeConfig(tp=2, device="cpu")) as again:  # the store holds old keys
        assert_reference(again.select(scores, lengths, 16), scores, lengths, 16)
    dist.init_process_group("gloo")
    TopKRuntime(RuntimeConfig(tp=2, device="cpu")).close()
    dist.barrier()


def test_torch_distributed_is_shut_down_only_by_whoever_started_it():
    run_ranks(2, _lifetimes)


def _refusals(rank):
    messages = []
    for settings in (
        {"tp": 4, "dp": 2},
        {"tp": 2, "device": "cuda:99" if rank else "cpu"},
        {"tp": 2, "device": "cpu", "sync": "sharded" if rank else "broadcast"},
    ):
        with pytest.raises(DSAError) as caught:
            TopKRuntime(RuntimeConfig(**settings))
        messages.append(str(caught.value))
        assert not dist.is_initialized()
    dist.init_process_group("gloo")
    outside = [dist.new_group([each]) for each in range(2)][1 - rank]
    for wrong, message in ((outside, "not a member"), ("tp", "got str")):
        with pytest.raises(DSAError, match=message):
            TopKRuntime(CPU, wrong)
    with pytest.raises(DSAError, match="timeout must be a positive"):
        TopKRuntime(RuntimeConfig(device="cpu", timeout="soon" if rank else 5), dist.group.WORLD)
    dist.barrier()
    return messages


def test_what_stops_one_rank_at_start_up_stops_all():
    for size, device, settings in run_ranks(2, _refusals):
        assert "start 4 or 8 ranks" in size
        assert "cuda:99" in device
        assert "same sync, but it is 'broadcast' on rank 0; 'sharded' on rank 1" in settings
