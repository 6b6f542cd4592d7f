"""The service on a GPU: 4 ranks as [0,1] [2,3]."""

import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from dsa_runtime.reference import reference_topk
from tests.service.cases import selections
from tests.service.job import Job

pytestmark = [pytest.mark.gpu, pytest.mark.xdist_group("service-gpu")]


@pytest.fixture(scope="module")
def job():
    with Job(4, "--tp 4 --dp 2 --device auto") as job:
        yield job.wait_ready()


def test_it_says_where_it_runs(job):
    assert "device cuda" in job.log
    assert ("shared between ranks" in job.log) == (torch.cuda.device_count() < 4)


@pytest.mark.parametrize("group", [0, 1])
@pytest.mark.parametrize(("tie_break", "replays"), [(None, 1), ("large", 0)])
def test_every_rank_holds_the_reference_bytes(job, group, tie_break, replays):
    scores = torch.randn(64, 131072, generator=torch.Generator().manual_seed(group))
    before = job.metric("dsa_graph_replays_total")
    answer = job.client.topk(scores, None, 2048, tie_break=tie_break, group=group, verify=True)
    assert torch.equal(answer, reference_topk(scores, None, 2048, tie_break=tie_break))
    assert job.metric("dsa_graph_replays_total") - before == replays


@pytest.mark.parametrize("k", [None, 2048])
def test_every_kind_of_request_alone_and_in_batches(job, k):
    cases = [{**case, "k": k or case["k"]} for seed in range(3) for case in selections(seed)]
    for clients in (1, 16):
        with ThreadPoolExecutor(clients) as pool:
            answers = pool.map(lambda case: job.client.topk(**case, verify=True), cases)
            for case, answer in zip(cases, answers, strict=True):
                assert torch.equal(answer, reference_topk(**case))


def test_sigterm_leaves_no_process(job):
    job.process.send_signal(signal.SIGTERM)
    job.wait_ended(25)
    assert "ERROR" not in job.log
