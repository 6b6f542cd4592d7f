"""A rank that is short of memory, has a full queue, or is compiling."""

import gzip
import json
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch

from dsa_runtime import Client, ServiceError
from tests.service.job import TOPK, wait_until
from tests.service.one_rank import hooked
from tests.service.tokens import Tokens

pytestmark = pytest.mark.xdist_group("service-one-rank")

MIB = 1 << 20


def test_health_checks_are_answered_while_a_new_shape_compiles(job, holding):
    for _ in range(30):  # it is quick, so that the event loop comes to launch it itself
        job.client.topk(torch.zeros(1, 200), None, hooked.COMPILES)
    with ThreadPoolExecutor() as pool, Client(job.url, timeout=5) as probe:
        with holding():
            compiling = pool.submit(job.client.topk, torch.zeros(1, 201), None, hooked.COMPILES)
            for _ in range(50):
                assert probe.ready()
            job.wait_queued(1)
        assert compiling.result().shape == (1, hooked.COMPILES)


def resident_bytes(job):
    return psutil.Process(job.process.pid).memory_info().rss


def long_json():
    inputs = [{"name": "scores", "data": [1 / 3] * 200_000}]
    return json.dumps({"inputs": inputs, "parameters": {"k": hooked.HELD}}).encode()


@pytest.mark.parametrize("compressed", [False, True])
def test_the_limit_bounds_what_queued_bodies_hold(job, holding, compressed):
    body, headers = long_json(), {}
    if compressed:
        body, headers = gzip.compress(body, 1), {"Content-Encoding": "gzip"}
    before, replies = resident_bytes(job), []

    def all_are_queued_or_refused():
        return job.metric("dsa_queued_requests") == sum(not each.done() for each in replies)

    with ThreadPoolExecutor(24) as pool:
        with holding():
            for _ in range(24):
                replies.append(pool.submit(job.request, TOPK, body, headers))
            wait_until(all_are_queued_or_refused, 60, "the requests")
            held = resident_bytes(job) - before
        assert {reply.result().status for reply in replies} == {200, 503}
    assert held <= 128 * MIB


def test_the_cpu_allocators_error_fails_that_request_only(job):
    wide = torch.rand(1, hooked.NO_MEMORY_TO_SORT, dtype=torch.float64)
    with job.client.sequence(hooked.NO_MEMORY) as sequence:
        for call in [
            lambda: job.client.topk([1.0], None, hooked.NO_MEMORY),
            lambda: job.client.topk(wide, None, 1),
            lambda: sequence.step(*Tokens(2).step(0, 2)),
        ]:
            with pytest.raises(ServiceError, match="rank 0 ran out of memory") as caught:
                call()
            assert (caught.value.status, caught.value.retry_after) == (503, 1)
            assert job.client.topk([1.0, 2.0], None, 1).tolist() == [[1]]
