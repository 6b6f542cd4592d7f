"""Faults, each against a real torchrun job."""

import signal
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil
import pytest
import torch

from dsa_runtime import ServiceError
from dsa_runtime.errors import GroupError
from dsa_runtime.reference import reference_topk
from tests.service import faulty
from tests.service.job import ONE_NODE, Job, free_port, is_running, wait_until

SCORES = torch.randn(2, 200, generator=torch.Generator().manual_seed(0))
EXPECTED = reference_topk(SCORES, None, 4)
shares_a_job = pytest.mark.xdist_group("service-faults")


def assert_unavailable(call, cause):
    with pytest.raises(ServiceError, match=cause) as caught:
        call()
    assert (caught.value.status, caught.value.retry_after) == (503, 1)


@pytest.fixture(scope="module")
def job():
    with Job(2, "--tp 2", module="tests.service.faulty") as job:
        yield job.wait_ready()


@shares_a_job
@pytest.mark.parametrize(
    ("k", "rank"), [(faulty.LEADER_OUT_OF_MEMORY, 0), (faulty.FOLLOWER_OUT_OF_MEMORY, 1)]
)
def test_a_rank_out_of_memory_fails_that_request_only(job, k, rank):
    assert_unavailable(lambda: job.client.topk(SCORES, None, k), f"rank {rank} ran out of memory")
    assert torch.equal(job.client.topk(SCORES, None, 4, verify=True), EXPECTED)
    assert f"rank {rank} WARNING out of memory" in job.log


@shares_a_job
def test_a_request_out_of_memory_spares_its_batch(job):
    k, wide = faulty.WIDE_OUT_OF_MEMORY, torch.zeros(1, faulty.WIDE)
    with ThreadPoolExecutor(4) as pool:
        job.ranks[1].suspend()
        futures = []
        for scores in (SCORES, SCORES, wide, SCORES):
            futures.append(pool.submit(job.client.topk, scores, None, k))
            job.wait_queued(len(futures))
        job.ranks[1].resume()
        assert_unavailable(futures.pop(2).result, "out of memory")
        for future in futures:
            assert torch.equal(future.result(), reference_topk(SCORES, None, k))


@shares_a_job
def test_verify_finds_a_rank_that_disagrees(job):
    with pytest.raises(GroupError, match="different indices"):
        job.client.topk(SCORES, None, faulty.DISAGREE, verify=True)
    assert job.metric("dsa_disagreements_total") == 1


@shares_a_job
def test_a_signal_that_a_library_handles_stops_nothing(job):
    job.ranks[0].send_signal(signal.SIGUSR1)
    wait_until(lambda: "handled" in job.log, 20, "the handler")
    time.sleep(0.5)  # the front end looks for signals five times a second
    assert job.client.ready()


@shares_a_job
def test_sigterm_finishes_accepted_requests_and_exits(job):
    with ThreadPoolExecutor(3) as pool:
        job.ranks[1].suspend()
        accepted = [pool.submit(job.client.topk, SCORES, None, 4) for _ in range(3)]
        job.wait_queued(3)
        job.process.send_signal(signal.SIGTERM)
        wait_until(lambda: "shutting down after 3" in job.log, 20, "the shutdown to begin")
        assert not job.client.ready()
        assert_unavailable(lambda: job.client.topk(SCORES, None, 4), "shutting down")
        job.ranks[1].resume()
        assert all(torch.equal(future.result(), EXPECTED) for future in accepted)
    job.wait_ended(20)
    assert "ERROR" not in job.log.partition("shutting down after")[2]


def test_a_killed_rank_fails_requests_the_job_restarts_and_ends_with_torchrun():
    restarting = f"{ONE_NODE} --max-restarts=1"
    flags = f"--tp 2 --dp 2 --port {free_port()}"
    with Job(2, flags, rendezvous=restarting) as job, ThreadPoolExecutor() as pool:
        first_ranks = job.wait_ready().ranks
        sequence = job.client.sequence(group=0)
        sequence.append(torch.ones(3, 128))
        job.ranks[1].suspend()
        waiting = pool.submit(job.client.topk, SCORES, None, 4, group=1)
        job.wait_queued(1)
        job.ranks[1].kill()
        assert_unavailable(waiting.result, "rank 1 is gone")

        job.wait_ready(times=2)
        assert not any(map(is_running, first_ranks.values()))
        assert torch.equal(job.client.topk(SCORES, None, 4, group=1), EXPECTED)
        with pytest.raises(ServiceError, match="is lost") as caught:
            sequence.append(torch.ones(1, 128))
        assert caught.value.status == 404

        job.process.kill()
        job.wait_ended(20)


@pytest.mark.skipif(
    sys.platform != "linux", reason="only Linux tells a process of its parent's end"
)
def test_a_rank_whose_torchrun_is_killed_during_its_imports_exits():
    with Job(1, fresh=True) as job:
        torchrun = psutil.Process(job.process.pid)

        def ranks():
            with suppress(psutil.Error):
                return [each for each in torchrun.children() if "LOCAL_RANK" in each.environ()]

        job.ranks = dict(enumerate(wait_until(ranks, 100, "the rank")))
        job.process.kill()
        job.wait_ended(60)
        assert "the torchrun that started this rank has ended" in job.log


@pytest.mark.parametrize("frozen", [0, 1])
def test_a_frozen_rank_ends_the_job(frozen):
    with Job(2, "--tp 2 --timeout 4") as job:
        job.wait_ready().ranks[frozen].suspend()
        since = time.monotonic()
        if frozen:
            assert_unavailable(lambda: job.client.topk(SCORES, None, 4), r"for 4(\.5)? s")
        job.wait_ended(25)
        assert time.monotonic() - since < 25  # torchrun alone would wait 30 s for a frozen rank
        assert job.process.returncode != 0
        assert f"rank {1 - frozen} ERROR" in job.log


def test_a_port_in_use_is_one_line():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with Job(2, f"--tp 2 --port {port}") as job:
            assert job.process.wait(100) != 0
            (line,) = (line for line in job.log.splitlines() if " ERROR " in line)
            assert f"cannot listen on 127.0.0.1:{port}: Address already in use" in line
            assert "dsa_runtime/service" not in job.log  # no traceback of ours
