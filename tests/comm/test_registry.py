"""A new transport is one file and one line of the registry."""

import pytest
import torch

from dsa_comm import Broadcaster, SetupError
from dsa_comm.transports import registry
from dsa_comm.transports.base import Transport
from dsa_launch import doctor
from tests.comm.engine import engine_group
from tests.comm.postal import PostalTransport
from tests.ranks import run_ranks


def _uses_the_new_transport(rank):
    registry._TRANSPORTS.append(PostalTransport)
    group = engine_group(rank, "gloo", [(0, 1)])
    with Broadcaster(group, "cpu", transport="postal") as broadcaster:
        before = PostalTransport.calls
        assert broadcaster.broadcast(torch.tensor([rank + 7]), src=1).tolist() == [8]
        assert broadcaster.all_gather(torch.tensor(rank)).tolist() == [0, 1]
        assert PostalTransport.calls == before + 2
        summed = torch.tensor([[rank + 1], [-(2**31) * rank]], dtype=torch.int32)
        assert broadcaster.all_reduce(summed).tolist() == [[3], [-(2**31)]]  # by its all-gather
        assert broadcaster.describe() == "postal (as configured)"
    with Broadcaster(group, "cpu") as broadcaster:
        assert broadcaster.transport() == "process-group"
        with torch.inference_mode():
            assert broadcaster.all_reduce(torch.tensor(rank + 4).int()).item() == 9
    PostalTransport.strike = "the post is on strike" if rank else None
    with pytest.raises(SetupError, match="'postal' cannot be used: on rank 1, the post is on"):
        Broadcaster(group, "cpu", transport="postal")


def test_a_group_uses_a_new_transport():
    run_ranks(2, _uses_the_new_transport)


class Minimal(Transport):
    name = "minimal"

    def broadcast(self, tensor, source): ...

    def all_gather(self, gathered, part): ...


def test_a_name_and_two_collectives_are_enough(monkeypatch):
    monkeypatch.setattr(registry, "_TRANSPORTS", [*registry._TRANSPORTS, Minimal])
    assert registry.transport_names() == ("pynccl", "cupy", "process-group", "minimal")
    assert [name for name in registry.transport_names() if not registry.needs_cuda(name)] == [
        "process-group"
    ]
    assert isinstance(Minimal.open(None), Minimal)
    assert (doctor._transports()["minimal"] == "usable") == torch.cuda.is_available()
