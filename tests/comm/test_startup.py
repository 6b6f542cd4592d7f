"""Start-up says whom it waits for, ends with its torchrun, and is not misled by an earlier life."""

import functools
import logging
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist

from dsa_comm import Broadcaster, CommError
from dsa_comm.bootstrap import members, slow_waits
from dsa_comm.bootstrap.control import Control
from dsa_comm.bootstrap.job import Job
from dsa_comm.bootstrap.rendezvous import rendezvous
from dsa_runtime import DSAError, RuntimeConfig, TopKRuntime
from tests.ranks import run_ranks
from tests.service.job import free_port


@functools.cache
def _side_store():
    """A second client of the test's store, for the ranks to tell each other what they have seen."""
    return dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))


def _hold_back(rank, late, line, step):
    """Make `step`, on rank `late` only after every other rank has logged `line`."""
    store, size = _side_store(), int(os.environ["WORLD_SIZE"])
    slow_waits._FIRST_SECONDS = slow_waits._LATER_SECONDS = 0.05
    if rank == late:
        store.wait([f"{line}/{other}" for other in range(size) if other != late])

    class Listener(logging.Handler):
        def emit(self, record):
            if record.getMessage().startswith(f"rank {rank} has") and line in record.getMessage():
                store.set(f"{line}/{rank}", "")

    logging.getLogger("dsa_comm").addHandler(Listener(logging.WARNING))
    return step()


def _late_at_every_wait(rank):
    job = _hold_back(rank, 2, "for rank 2 to join", lambda: Job(30))
    control = _hold_back(rank, 0, "for rank 0 to join", lambda: Control(job.world, 30))
    line = "for a message from rank 1"
    assert _hold_back(rank, 1, line, lambda: control.exchange(rank, 30)) == [0, 1, 2]
    engines = dist.new_group()
    _hold_back(rank, 1, "for rank 1 to join", lambda: Broadcaster(engines)).close()


def test_each_wait_names_the_rank_that_it_is_for():
    run_ranks(3, _late_at_every_wait, seconds=60)


def _without_torchrun(rank, port, late, line):
    _side_store()  # before the port is changed
    del os.environ["TORCHELASTIC_USE_AGENT_STORE"]
    os.environ["MASTER_PORT"] = str(port)
    config = RuntimeConfig(tp=2, device="cpu")
    with _hold_back(rank, late, line, lambda: TopKRuntime(config)) as runtime:
        return runtime.group.exchange(rank)


@pytest.mark.parametrize(
    ("late", "line"), [(0, "for rank 0 to answer at 127.0.0.1:"), (1, "for rank 1 to join")]
)
def test_ranks_that_another_launcher_started_name_the_late_one(late, line):
    assert run_ranks(2, _without_torchrun, free_port(), late, line, seconds=60) == [[0, 1]] * 2


def _gives_up(rank):
    members._LEAST_STARTUP_SECONDS = 0
    if rank == 0:
        with pytest.raises(DSAError, match=r"gave up after 0\.2 s of waiting for ranks 1, 2 to"):
            TopKRuntime(RuntimeConfig(tp=3, device="cpu", timeout=0.2))


def test_the_timeout_names_the_ranks_that_never_joined():
    run_ranks(3, _gives_up, seconds=60)


def _orphan(rank, port):
    os.environ.update(MASTER_PORT=str(port), WORLD_SIZE="2")
    with pytest.raises(DSAError, match="the torchrun that started this job has ended"):
        TopKRuntime(RuntimeConfig(tp=2, device="cpu"))


def test_a_rank_whose_torchrun_has_ended_does_not_wait_for_it():
    run_ranks(1, _orphan, free_port(), seconds=30)


def _restarted(rank, counts):
    for count in counts[rank]:  # the store keeps the addresses of each life
        os.environ["TORCHELASTIC_RESTART_COUNT"] = str(count)
        with TopKRuntime(RuntimeConfig(tp=2, device="cpu")) as runtime:
            assert runtime.broadcast(torch.tensor(count)).item() in counts[0]


def test_nodes_may_count_restarts_differently():
    run_ranks(2, _restarted, [(0, 1, 1, 0), (0, 0, 2, 2)], seconds=30)


@pytest.mark.parametrize("earlier", [[0], [1], [0, 1], [0, 2], [1, 2]])
def test_a_life_that_ended_half_way_through_start_up_misleads_nobody(earlier):
    store, ranks = dist.HashStore(), (4, 5, 6)

    def life(places, seconds):
        with ThreadPoolExecutor(len(ranks)) as pool:
            return [pool.submit(rendezvous, store, ranks, place, seconds) for place in places]

    names = [{each.result() for each in life(range(3), 30)}]
    absent = sorted({0, 1, 2} - set(earlier))
    for places in (earlier, absent):  # together they are everyone, but never at the same time
        assert all(isinstance(each.exception(), CommError) for each in life(places[::-1], 0.03))
    names.append({each.result() for each in life(range(3), 30)})
    assert [len(each) for each in names] == [1, 1]
    assert names[0] != names[1]


def _named_like_nccl(rank):
    found = {}
    dist.init_process_group("gloo")
    for name in ("nccl2", "nccl-lazy", "nccl-legacy", "ucx"):
        dist.Backend.register_backend(name, dist.ProcessGroupGloo, devices=["cuda"])
        group = dist.new_group(backend=name)
        try:  # with no device given, a NCCL group is on the current GPU
            found[name] = Broadcaster(group).device.type
        except CommError as error:
            assert "cuda" in str(error)  # noqa: PT017
            found[name] = "cuda"
    return found


def test_every_nccl_backend_is_taken_for_one():
    (found,) = run_ranks(1, _named_like_nccl)
    assert found == {"nccl2": "cuda", "nccl-lazy": "cuda", "nccl-legacy": "cuda", "ucx": "cpu"}
