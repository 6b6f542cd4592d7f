"""The service on a GPU: 4 ranks as [0,1] [2,3]."""

import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from dsa_runtime import Indexer, PagedKeyCache, RuntimeConfig, TopKRuntime
from dsa_runtime.reference import reference_topk
from tests.service.cases import selections
from tests.service.job import Job
from tests.service.tokens import Tokens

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


@pytest.mark.parametrize(("k", "replays"), [(2048, 3), (100, 0)])
def test_indexer_steps_alone_and_in_batches(job, k, replays):
    def run(seed):
        tokens = Tokens(2300, (16, 32, 64)[seed % 3], seed, torch.bfloat16)
        with job.client.sequence(k) as sequence:
            sequence.append(tokens.keys[:2100])
            for span in [(2100, 2101), (2101, 2104), (2104, 2290), (2290, 2291)]:
                answer = sequence.step(*tokens.step(*span), verify=True)
                assert torch.equal(answer, tokens.expected(*span, k))

    before = job.metric("dsa_graph_replays_total", model="indexer")
    run(0)
    assert job.metric("dsa_graph_replays_total", model="indexer") - before == replays
    with ThreadPoolExecutor(12) as pool:
        list(pool.map(run, range(12)))


def test_a_replayed_step_gives_the_bytes_of_a_local_indexer(job):
    generator = torch.Generator().manual_seed(0)
    keys, queries, weights = (
        torch.randn(shape, generator=generator).bfloat16()
        for shape in [(30_000, 128), (4, 64, 128), (4, 64)]
    )
    with TopKRuntime(RuntimeConfig(device="cuda")) as runtime:
        cache = PagedKeyCache(500, "cuda")
        cache.append(0, keys.cuda())
        local = Indexer(runtime).select(
            queries.cuda(), weights.cuda(), cache, cache.windows({0: 4})
        )
    with job.client.sequence() as sequence:
        sequence.append(keys[:-4])
        assert torch.equal(sequence.step(keys[-4:], queries, weights, verify=True), local.cpu())


def test_sigterm_leaves_no_process(job):
    job.process.send_signal(signal.SIGTERM)
    job.wait_ended(25)
    assert "ERROR" not in job.log
