"""NumPy's numbers are taken wherever Python's are, and a device may be spelt in any usual way."""

import json
from dataclasses import asdict
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from dsa_comm import Broadcaster, SetupError, Topology
from dsa_comm.devices import resolve_device
from dsa_comm.numbers import as_float, as_int
from dsa_launch.testing import Plan
from tests.comm.engine import engine_group
from tests.ranks import run_ranks

ALONE = SimpleNamespace(world_size=1)


@pytest.mark.parametrize("four", [4, np.int64(4), np.uint8(4), np.array(4), torch.tensor(4)])
def test_an_integer_of_any_kind_becomes_a_plain_one(four):
    assert (type(as_int(four)), type(as_float(four))) == (int, float)
    topology, plan = Topology(four, four, four), Plan(rows=four, k=four, repeats=four)
    assert json.dumps(asdict(topology)) == json.dumps(asdict(Topology(4, 4, 4)))
    assert json.dumps(asdict(plan)) == json.dumps(asdict(Plan(rows=4, k=4, repeats=4)))
    wide = Topology(1024, 1024, 8)  # its group size, 128, does not fit a signed byte
    assert json.dumps(wide.group_of(four)) == "0"


@pytest.mark.parametrize("value", [True, np.True_, torch.tensor(True), "1", None, np.ones(2, int)])
def test_what_is_no_number_is_refused(value):
    assert (as_int(value), as_float(value)) == (None, None)
    for make in (
        lambda: Topology(1, value),
        lambda: Topology(2, 2).group_of(value),
        lambda: Plan(rows=value),
        lambda: Broadcaster(ALONE, timeout=value),
        lambda: Broadcaster(ALONE).broadcast(torch.ones(1), value),
    ):
        with pytest.raises(SetupError, match="got "):
            make()


def test_a_float_is_a_number_but_no_integer():
    assert [(as_int(each), as_float(each)) for each in (2.0, np.float16(2))] == [(None, 2.0)] * 2


def _numpy_in_a_group(rank):
    group = engine_group(rank, "gloo", [(0, 1)])
    for timeout in (np.float32(30), np.int64(30)):
        with Broadcaster(group, " CPU ", timeout=timeout) as broadcaster:
            assert broadcaster.broadcast(torch.tensor(rank), np.uint8(1)).item() == 1
            messages = broadcaster.exchange([np.int64(rank), np.float32(0.5), np.True_])
            assert json.dumps(messages) == "[[0, 0.5, true], [1, 0.5, true]]"


def test_a_group_takes_numpy_numbers():
    run_ranks(2, _numpy_in_a_group)


@pytest.fixture
def two_gpus(monkeypatch):
    for name, answer in (("is_available", True), ("device_count", 2), ("current_device", 1)):
        monkeypatch.setattr(torch.cuda, name, lambda answer=answer: answer)


@pytest.mark.usefixtures("two_gpus")
def test_a_device_gets_its_index():
    spellings = {
        "cpu": [" CPU", "cpu:0", torch.device("cpu", 0)],
        "cuda:0": ["Cuda: 0 ", torch.device("cuda:0"), np.int32(0)],
        "cuda:1": ["cuda", torch.device("cuda"), 1],
    }
    for name, given in spellings.items():
        assert [resolve_device(each) for each in given] == [torch.device(name)] * 3


@pytest.mark.usefixtures("two_gpus")
@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("cuda:2", "'cuda:2', but torch .* finds 2 CUDA devices"),
        ("cuda:256", "finds 2 CUDA devices"),
        ("cuda:-1", "got 'cuda:-1'"),
        (torch.device("meta"), "got .*meta"),
        (None, "got None"),
    ],
)
def test_a_device_that_is_not_there_is_refused(given, message):
    with pytest.raises(SetupError, match=message):
        resolve_device(given)
