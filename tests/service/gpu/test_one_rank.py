"""The service on one GPU rank, where the event loop makes small launches itself."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from bench.distributions import DISTRIBUTIONS
from dsa_runtime import Grouping, Indexer, PagedKeyCache, RuntimeConfig, TopKRuntime
from dsa_runtime.reference import reference_topk
from tests.selection_checks import noise
from tests.service.cases import selections
from tests.service.job import Job
from tests.service.tokens import PooledTokens, Tokens

pytestmark = [pytest.mark.gpu, pytest.mark.xdist_group("service-gpu-one-rank")]


@pytest.fixture(scope="module")
def job():
    with Job(None, "--device cuda --cache-tokens 65536") as job:
        yield job.wait_ready()


def last_rows(case, rows):
    return {name: each[-rows:] if torch.is_tensor(each) else each for name, each in case.items()}


@pytest.mark.parametrize("k", [None, 2048])
def test_every_kind_of_request_alone_and_in_batches(job, k):
    cases = [{**case, "k": k or case["k"]} for seed in range(3) for case in selections(seed)]
    cases += [last_rows(case, 3) for case in cases if "table_rows" not in case]
    for clients in (1, 16):
        with ThreadPoolExecutor(clients) as pool:
            answers = pool.map(lambda case: job.client.topk(**case, verify=True), cases)
            for case, answer in zip(cases, answers, strict=True):
                assert torch.equal(answer, reference_topk(**case))


@pytest.mark.parametrize(("k", "replays"), [(2048, 1), (64, 0), (8192, 0)])
def test_no_answer_holds_anything_of_the_request_before(job, k, replays):
    shapes = [(4, 131072), (1, 131072), (3, 9000), (1, 100), (5, 9000), (1, 131073), (2, 0)]
    for seed, make in enumerate(DISTRIBUTIONS.values()):
        before = job.metric("dsa_graph_replays_total")
        for rows, columns in shapes:
            scores = make(noise(rows, columns + 1, seed))[:, :columns]
            assert torch.equal(job.client.topk(scores, None, k), reference_topk(scores, None, k))
        assert job.metric("dsa_graph_replays_total") - before == replays * len(shapes)


@pytest.mark.parametrize(("forced", "replays"), [({}, 1), ({"keep_first": 4, "keep_last": 9}, 0)])
@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.bfloat16, torch.half, torch.float32])
def test_a_step_gives_the_librarys_bytes_for_every_dtype(job, dtype, forced, replays):
    generator = torch.Generator().manual_seed(0)
    keys, queries, weights = (
        torch.randn(shape, generator=generator) for shape in [(9000, 128), (3, 32, 128), (3, 32)]
    )
    queries = queries.to(dtype)
    with TopKRuntime(RuntimeConfig(device="cuda")) as runtime:
        cache = PagedKeyCache(150, "cuda")
        cache.append(0, keys.cuda())
        tensors = queries.cuda(), weights.cuda(), cache, cache.windows({0: 3})
        local = Indexer(runtime, **forced).select(*tensors).cpu()
    before = job.metric("dsa_graph_replays_total")
    with job.client.sequence(**forced) as sequence:
        sequence.append(torch.cat([keys[:-3], -keys[:70]]))
        sequence.truncate(len(keys) - 3)
        assert torch.equal(sequence.step(keys[-3:], queries, weights), local)
    assert job.metric("dsa_graph_replays_total") - before == replays


def test_pooled_steps_replay_the_same_graphs(job):
    tokens = PooledTokens(4200, grouping := Grouping(2, "groups and tail"))
    expected, before = tokens.expected(2048), job.metric("dsa_graph_replays_total")
    with job.client.sequence(grouping=grouping) as sequence:
        for first, end in [(0, 1), (1, 4), (4, 4191), (4191, 4192), (4192, 4193), (4193, 4200)]:
            assert torch.equal(sequence.step(*tokens.step(first, end)), expected[first:end])
    assert job.metric("dsa_graph_replays_total") - before == 5


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_graphs_on_a_gpu_that_is_not_the_first():
    with Job(None, "--device cuda:1 --cache-tokens 4096") as job:
        client = job.wait_ready().client
        for seed in range(2):
            scores = noise(3, 9000, seed)
            assert torch.equal(client.topk(scores, None, 2048), reference_topk(scores, None, 2048))
        assert job.metric("dsa_graph_replays_total") == 2


def test_both_models_at_once(job):
    def run(seed):
        tokens, scores = Tokens(2220, 64, seed, torch.half), noise(1, 5000, seed)
        with job.client.sequence() as sequence:
            sequence.append(tokens.keys[:2200])
            for at in range(2200, 2220):
                answer = sequence.step(*tokens.step(at, at + 1))
                assert torch.equal(answer, tokens.expected(at, at + 1, 2048))
                answer = job.client.topk(scores, None, at)
                assert torch.equal(answer, reference_topk(scores, None, at))

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(run, range(8)))
