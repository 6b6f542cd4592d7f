"""The same random operations, through the library and through the service, give the same bytes."""

import random

import pytest
import torch

from dsa_runtime import (
    Client,
    Indexer,
    PagedKeyCache,
    RuntimeConfig,
    ServiceError,
    TopKRuntime,
    select_topk,
)

pytestmark = pytest.mark.xdist_group("service-one-rank")

FP8 = torch.float8_e4m3fn
FLOATS = (torch.float32, torch.float16, torch.bfloat16)
LAYERS = (0, 3)


class UnreliableClient(Client):
    """Can lose an answer, and send any request of its past again."""

    def __init__(self, url):
        super().__init__(url)
        self.past, self.loses_an_answer = [], False

    def _request(self, *request):
        answer = super()._request(*request)
        if self.loses_an_answer:
            self.loses_an_answer = False
            raise ServiceError("lost", None)
        self.past.append(request)
        return answer

    def send_again(self, request):
        try:
            super()._request(*request)
        except ServiceError as error:
            return error.status
        return 200


class Twins:
    """Two sequences, each in a library's cache and on the server."""

    def __init__(self, client, runtime, seed):
        self.client, self.runtime = client, runtime
        self.random, self.noise = random.Random(seed), torch.Generator().manual_seed(seed)
        self.cache = PagedKeyCache(256)
        self.remote = {name: client.sequence(16, sequence_id=name) for name in ("a", "b")}

    def values(self, dtypes, *shape):
        return (torch.randn(shape, generator=self.noise) * 3).to(self.random.choice(dtypes))

    def call(self, method, *arguments, **options):
        """Sometimes the first answer is lost, and the call is made again."""
        if self.random.random() < 0.2:
            self.client.loses_an_answer = True
            with pytest.raises(ServiceError, match="lost"):
                method(*arguments, **options)
        return method(*arguments, **options)

    def append(self, name, layer):
        keys = self.values(FLOATS, self.random.choice([1, 63, 64, 100]), 128)
        self.cache.append((name, layer), keys)
        self.call(self.remote[name].append, keys, layer)

    def select(self, name, layer):
        draw = self.random.choice
        count, heads = draw([1, 1, 2, 5]), draw([16, 32, 64])
        keys = self.values(FLOATS, count, 128)
        queries = self.values((*FLOATS, FP8), count, heads, 128)
        weights = self.values(FLOATS, count, heads)
        forced = {"keep_first": draw([0, 0, 4]), "keep_last": draw([0, 0, 7])}
        windows = self.cache.append((name, layer), keys)
        local = Indexer(self.runtime, 16, **forced).select(queries, weights, self.cache, windows)
        served = self.call(self.remote[name].step, keys, queries, weights, layer, **forced)
        assert served.numpy().tobytes() == local.numpy().tobytes()

    def truncate(self, name, layer):
        if held := self.cache.sequences.get((name, layer)):
            length = max(held - self.random.choice([0, 1, 3, 70]), 0)
            only = self.random.choice([layer, None])
            for each in LAYERS if only is None else [only]:
                if self.cache.sequences.get((name, each), 0) > length:
                    self.cache.truncate((name, each), length)
            self.call(self.remote[name].truncate, length, only)

    def end(self, name, _):
        """The next step uses the id again."""
        for each in self.cache.sequences:
            if each[0] == name:
                self.cache.free(each)
        self.remote[name].close()

    def retry(self, *_):
        for request in self.random.sample(self.client.past, min(len(self.client.past), 3)):
            assert self.client.send_again(request) in (200, 404, 409)

    def topk(self, *_):
        scores = self.values(FLOATS, 3, 90)
        lengths = torch.tensor([90, 5, 40], dtype=self.random.choice([torch.int32, torch.int64]))
        options = {"tie_break": self.random.choice([None, "large"]), "keep_last": 2}
        served = self.call(self.client.topk, scores, lengths, 16, **options)
        assert torch.equal(served, select_topk(scores, lengths, 16, **options))


@pytest.fixture(scope="module")
def runtime():
    with TopKRuntime(RuntimeConfig(device="cpu")) as runtime:
        yield runtime


@pytest.mark.parametrize("seed", range(3))
def test_random_operations(job, runtime, seed):
    with UnreliableClient(job.url) as client:
        twins = Twins(client, runtime, seed)
        shares = {"append": 4, "select": 9, "truncate": 3, "retry": 3, "end": 1, "topk": 1}
        with twins.remote["a"], twins.remote["b"]:
            for operation in twins.random.choices(list(shares), shares.values(), k=120):
                getattr(twins, operation)(twins.random.choice("ab"), twins.random.choice(LAYERS))
            assert job.metric("dsa_cache_pages", state="used") == 256 - twins.cache.free_pages


def test_fp8_queries_are_scored_as_they_are(job, runtime):
    noise = torch.Generator().manual_seed(0)
    shapes = [(500, 128), (32, 16, 128), (32, 16)]
    keys, queries, weights = (torch.randn(shape, generator=noise) for shape in shapes)
    cache, queries = PagedKeyCache(8), queries.to(FP8)
    cache.append(0, keys)
    local = Indexer(runtime, 64).select(queries, weights, cache, cache.windows({0: 32}))
    with job.client.sequence(64) as sequence:
        sequence.append(keys[:-32])
        assert torch.equal(sequence.step(keys[-32:], queries, weights), local)
        queries.view(torch.uint8)[1, 2, 3] = 0xFF
        with pytest.raises(ServiceError, match=r"queries\[1, 2, 3\] is nan"):
            sequence.step(keys[-32:], queries, weights)


def test_a_sequence_keeps_its_first_and_last_tokens(job):
    keys, queries = torch.ones(50, 128), torch.ones(1, 16, 128)
    keys[:2] = keys[-3:] = 0
    with job.client.sequence(6, keep_first=2, keep_last=3) as sequence:
        sequence.append(keys[:-1])
        answer = sequence.step(keys[-1:], queries, queries[..., 0])
    assert answer.tolist() == [[0, 1, 2, 47, 48, 49]]
