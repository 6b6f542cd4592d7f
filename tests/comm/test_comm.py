"""The parts of dsa_comm that need no second process."""

import os
from types import SimpleNamespace

import pytest
import torch

from dsa_comm import Broadcaster, SetupError, Topology
from dsa_comm.agreement import Audit
from dsa_comm.bootstrap.job import allow_shared_gpus, keep_on_loopback
from dsa_comm.transports import cupy_nccl, pynccl
from dsa_comm.transports.choice import Offer, choose

ALONE = SimpleNamespace(world_size=1, ranks=[5])


@pytest.mark.parametrize(
    ("sizes", "groups"),
    [
        ((1, 1, 1), "[0]"),
        ((4, 4, 2), "[0,1] [2,3]"),
        ((8, 4, 2), "[0..3] [4..7]"),
        ((4, 4, 4), "[0] [1] [2] [3]"),
        ((6, 2, 3), "[0,1] [2,3] [4,5]"),
    ],
)
def test_groups_are_runs_of_neighbours(sizes, groups):
    topology = Topology(*sizes)
    assert topology.describe() == groups
    for index, ranks in enumerate(topology.groups):
        assert {topology.group_of(rank) for rank in ranks} == {index}


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Topology(6, 4, 2), "start 4 or 8 ranks"),
        (lambda: Topology(4, 4, 3), "dp=3 does not divide tp: start 12 ranks"),
        (lambda: Topology(4, 0, 1), "tp must be an int of at least 1, got 0"),
        (lambda: Topology(4, 4, 2.0), "dp must be an int"),
        (lambda: Topology(4, 4, 2).group_of(4), "rank must be from 0 to 3"),
        (lambda: Broadcaster(ALONE).broadcast([1]), "tensor must be a tensor, got list"),
        (lambda: Broadcaster(ALONE).all_gather(None), "part must be a tensor"),
        (lambda: Broadcaster(ALONE).all_reduce(torch.ones(2)), "int32, got torch.float32"),
        (lambda: Broadcaster(ALONE).exchange({1, 2}), "message must be a JSON value"),
        (lambda: Broadcaster(ALONE, transport="nccl"), "transport must be one of"),
        (lambda: Broadcaster(ALONE, timeout=float("nan")), "timeout must be a positive"),
    ],
)
def test_what_cannot_work_is_refused(make, message):
    with pytest.raises(SetupError, match=message):
        make()


def _offers(wanted="auto", engine=(None, None), cupy=(None, None)):
    pairs = zip(engine, cupy, strict=True)
    return [Offer(wanted, "cuda", {"pynccl": theirs, "cupy": ours}) for theirs, ours in pairs]


def _why_not_pynccl(communicator):
    members = SimpleNamespace(coordinator=SimpleNamespace(pynccl_comm=communicator))
    return pynccl.PyNcclTransport.why_unusable(SimpleNamespace(members=members))


ABSENT, UNAVAILABLE = map(_why_not_pynccl, [None, SimpleNamespace(available=False)])


@pytest.mark.parametrize(
    ("offers", "eager", "captured", "reason"),
    [
        (_offers(), "process-group", "pynccl", "every rank has pynccl"),
        (_offers(engine=(ABSENT, ABSENT)), "process-group", "cupy", "has no pynccl_comm"),
        (_offers(engine=(None, UNAVAILABLE)), "process-group", "cupy", "on rank 3, the group's"),
        (
            _offers(engine=(ABSENT, ABSENT), cupy=("no CuPy", None)),
            "process-group",
            "process-group",
            "on rank 2, no CuPy",
        ),
        (_offers("cupy"), "cupy", "cupy", "as configured"),
    ],
)
def test_the_transport_is_one_that_every_rank_has(offers, eager, captured, reason):
    choice = choose((2, 3), offers)
    assert (choice.eager, choice.captured) == (eager, captured)
    assert reason in choice.reason


def test_a_transport_asked_for_by_name_never_falls_back():
    with pytest.raises(SetupError, match="'cupy' cannot be used: on rank 3, no CuPy"):
        choose((2, 3), _offers("cupy", cupy=(None, "no CuPy")))
    with pytest.raises(SetupError, match="rank 2 has cupy, rank 3 has auto"):
        choose((2, 3), [_offers("cupy")[0], _offers()[1]])


def test_two_nccl_libraries_rule_cupy_out(monkeypatch):
    monkeypatch.setattr(cupy_nccl, "_load", lambda: None)
    monkeypatch.setattr(cupy_nccl, "loaded_libraries", lambda: ["/a/libnccl.so", "/b/libnccl.so"])
    assert "more than one NCCL library (/a/libnccl.so, /b/libnccl.so)" in cupy_nccl.why_no_cupy()


def test_only_ranks_that_share_a_gpu_change_nccls_settings(monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    assert not allow_shared_gpus(1, [("a", "gpu0"), ("a", "gpu1")])
    assert os.environ == {}
    assert allow_shared_gpus(1, [("a", "gpu0"), ("a", "gpu0"), ("b", "gpu1")])
    assert set(os.environ) == {"NCCL_HOSTID", "NCCL_IB_DISABLE"}  # loopback cannot reach b


@pytest.mark.parametrize(
    ("local_ranks", "named", "gloo", "nccl"),
    [("4", "", "lo", "lo"), ("4", "eth1", "eth1", "lo"), ("2", "", "", None)],
)
def test_a_job_on_one_machine_listens_on_loopback(local_ranks, named, gloo, nccl, monkeypatch):
    job = {"RANK": "0", "WORLD_SIZE": "4", "LOCAL_WORLD_SIZE": local_ranks}
    monkeypatch.setattr(os, "environ", {**job, "GLOO_SOCKET_IFNAME": named})
    keep_on_loopback()
    assert (os.environ["GLOO_SOCKET_IFNAME"], os.environ.get("NCCL_SOCKET_IFNAME")) == (gloo, nccl)


def test_the_digest_tells_order_values_and_call_order_apart():
    def digest(*results):
        audit = Audit(Broadcaster(ALONE))
        for result in results:
            audit.record(torch.tensor(result, dtype=torch.int32))
        return audit._state[0].item()

    histories = [([1, 4],), ([4, 1],), ([2, 3],), ([1, 4, -1],), ([1], [4]), ([4], [1])]
    assert len({digest(*history) for history in histories}) == len(histories)
    assert digest([1, 4]) == digest([[1], [4]])
