"""The `indexer` model, on 4 ranks as [0,1] [2,3] with a cache of 64 pages a group."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import pytest
import torch

from dsa_runtime import Grouping, ServiceError
from tests.service.job import INDEXER, Job, wait_until
from tests.service.tokens import PooledTokens, Tokens

pytestmark = pytest.mark.xdist_group("service-indexer")

K = 8
TOKENS = Tokens(200)


@pytest.fixture(scope="module")
def running():
    with Job(4, "--tp 4 --dp 2 --cache-tokens 4096 --max-sequences 12") as job:
        yield job.wait_ready()


@pytest.fixture
def job(running):
    yield running
    assert running.metric("dsa_sequences") == 0
    assert running.metric("dsa_cache_pages", state="used") == 0


def post(job, first, end, tokens=TOKENS, **parameters):
    named = zip(("keys", "queries", "weights"), tokens.step(first, end), strict=True)
    inputs = [{"name": name, "data": values.tolist()} for name, values in named if end > first]
    parameters = {"sequence_id": "s", "k": K, **parameters}
    return job.request(INDEXER, {"inputs": inputs, "parameters": parameters})


def right(first, end):
    return TOKENS.expected(first, end, K).flatten().tolist()


@pytest.mark.parametrize(
    ("group", "heads", "dtype"),
    [(0, 4, torch.float32), (1, 32, torch.bfloat16), (1, 64, torch.half)],
)
def test_prefill_then_decode_across_pages_in_two_layers(job, group, heads, dtype):
    layers = {layer: Tokens(140, heads, layer, dtype) for layer in (0, 5)}
    with job.client.sequence(K, group=group) as sequence:
        for first, end in [(0, 62), (62, 63), (63, 64), (64, 65), (65, 68), (68, 140)]:
            for layer, tokens in layers.items():
                answer = sequence.step(*tokens.step(first, end), layer=layer, verify=True)
                assert torch.equal(answer, tokens.expected(first, end, K))
        assert job.metric("dsa_cache_pages", state="used", group=group) == 6


def test_a_prompt_without_queries_then_a_single_fp8_token(job):
    with job.client.sequence(K) as sequence:
        sequence.append(TOKENS.keys[:150])
        key, query = (x[150].to(torch.float8_e4m3fn) for x in (TOKENS.keys, TOKENS.queries))
        assert sequence.step(key, query, TOKENS.weights[150]).flatten().tolist() == right(150, 151)
        assert sequence.length() == 151


def test_a_long_step_is_cut_into_launches(job):
    tokens, launches = Tokens(1100, 64), job.metric("dsa_batch_size_count")
    with job.client.sequence(K) as sequence:
        answer = sequence.step(*tokens.step(0, 1100), verify=True)
    assert torch.equal(
        answer[::100], torch.cat([tokens.expected(t, t + 1, K) for t in range(0, 1100, 100)])
    )
    assert job.metric("dsa_batch_size_count") - launches == 2


def test_tritonclient_drives_a_sequence(triton, job):
    ml_dtypes = pytest.importorskip("ml_dtypes")
    with triton.InferenceServerClient(f"127.0.0.1:{job.port}") as client:
        assert client.get_model_metadata("indexer")["inputs"][0]["name"] == "keys"
        groups = set()
        for first, end in [(0, 70), (70, 71), (71, 72)]:
            keys, queries, weights = (values.numpy() for values in TOKENS.step(first, end))
            arrays = {"keys": ("BF16", keys.astype(ml_dtypes.bfloat16))}
            arrays |= {"queries": ("FP32", queries), "weights": ("FP32", weights)}
            inputs = [
                triton.InferInput(name, list(array.shape), datatype).set_data_from_numpy(array)
                for name, (datatype, array) in arrays.items()
            ]
            result = client.infer(
                "indexer",
                inputs,
                sequence_id=42,
                sequence_start=first == 0,
                sequence_end=end == 72,
                parameters={"k": K},
            )
            assert np.array_equal(result.as_numpy("indices"), TOKENS.expected(first, end, K))
            groups.add(result.get_response()["parameters"]["group"])
        assert len(groups) == 1


def test_a_retried_step_is_not_appended_twice(job):
    steps = [(0, 70, {"sequence_start": True}), (70, 71, {}), (71, 72, {"sequence_end": True})]
    for first, end, flags in steps:
        for _ in range(3):
            assert post(job, first, end, position=first, **flags).indices == right(first, end)
    late = post(job, 72, 73)
    assert late.status == 404
    assert "has ended" in late.error


def spoilt(name, change):
    tokens = Tokens(200)
    setattr(tokens, name, change(getattr(tokens, name)))
    return {"tokens": tokens}


REFUSED = {
    "position is 72, but layer 0 of sequence 's' holds 70 keys": {"position": 72},
    "only the last step can be repeated, with the same keys": {"position": 0},
    "end it first": {"sequence_start": True},
    "lives on group 0, not 1": {"group": 1},
    "k must be": {"k": 0, "sequence_end": True},
    "sequence_id must be": {"sequence_id": None},
    "keys must have shape [tokens, 128]": spoilt("keys", lambda keys: keys[:, :64]),
    "keys[0, 0] is inf": spoilt("keys", lambda keys: keys / 0),
    "heads, got 3": spoilt("queries", lambda queries: queries[:, :3]),
    "one row for each key": spoilt("queries", lambda queries: queries[:71]),
    "weights must have shape [70, 16]": spoilt("weights", lambda weights: weights[:, :3]),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_a_refused_step_leaves_the_sequence_as_it_was(job, cause):
    assert post(job, 0, 70, sequence_start=True, group=0).status == 200
    reply = post(job, 70, 140, **REFUSED[cause])
    assert reply.status == 400
    assert cause in reply.error
    assert post(job, 70, 71, sequence_end=True).indices == right(70, 71)


def test_a_refused_start_opens_nothing(job):
    assert post(job, 0, 1, sequence_start=True, **spoilt("keys", torch.log)).status == 400


def test_a_full_cache_refuses_the_step_until_there_is_room(job):
    with job.client.sequence(K, group=0) as ours:
        ours.append(TOKENS.keys[:64])
        with job.client.sequence(K, group=0) as other:
            with pytest.raises(ServiceError, match="--cache-tokens") as too_large:
                other.append(torch.ones(4097, 128))
            other.append(torch.ones(4096 - 64, 128))
            with pytest.raises(ServiceError, match="the key cache is full") as full:
                ours.step(*TOKENS.step(64, 65))
        assert (too_large.value.status, full.value.status) == (413, 503)
        assert ours.step(*TOKENS.step(64, 65)).flatten().tolist() == right(64, 65)


def test_sequences_spread_over_the_groups_up_to_the_limit(job):
    with ExitStack() as stack:
        for _ in range(12):
            stack.enter_context(job.client.sequence(K)).append(TOKENS.keys[:1])
        assert [job.metric("dsa_sequences", group=group) for group in (0, 1)] == [6, 6]
        reply = post(job, 0, 1, sequence_start=True)
        assert (reply.status, reply.headers["Retry-After"]) == (503, "1")
        assert "--max-sequences" in reply.error


def test_steps_of_one_sequence_run_in_order(job):
    assert post(job, 0, 60, sequence_start=True, group=1).status == 200
    with ThreadPoolExecutor(8) as pool:
        job.ranks[2].suspend()
        try:
            futures = []
            for first in range(60, 68):
                held = job.metric("dsa_queued_bytes")
                futures.append(pool.submit(post, job, first, first + 1, sequence_end=first == 67))
                # Its body alone is 13 kB; the rest is claimed once it has been parsed.
                wait_until(
                    lambda held=held: job.metric("dsa_queued_bytes") > held + 40_000, 20, "it"
                )
        finally:
            job.ranks[2].resume()
        assert [f.result().indices for f in futures] == [right(t, t + 1) for t in range(60, 68)]


def test_waiting_steps_share_a_launch_and_get_their_own_answers(job):
    with ExitStack() as stack, ThreadPoolExecutor(8) as pool:
        steps = []
        for seed in range(8):
            tokens, first = Tokens(300, seed=seed), 1 + 37 * seed
            sequence = stack.enter_context(job.client.sequence(K, group=1))
            sequence.append(tokens.keys[:first])
            steps.append((sequence, tokens, first, first + 1 + seed % 3))
        launches = job.metric("dsa_batch_size_count")
        job.ranks[3].suspend()
        try:
            futures = [pool.submit(s.step, *tokens.step(a, b)) for s, tokens, a, b in steps]
            job.wait_queued(8)
        finally:
            job.ranks[3].resume()
        for future, (_, tokens, first, end) in zip(futures, steps, strict=True):
            assert torch.equal(future.result(), tokens.expected(first, end, K))
        assert job.metric("dsa_batch_size_count") - launches <= 2


def test_pooled_steps_share_a_launch_whether_or_not_they_bring_a_key(job):
    grouping = Grouping(4, "groups and tail")
    with ExitStack() as stack, ThreadPoolExecutor(6) as pool:
        steps = []
        for seed, first in enumerate([0, 2, 3, 255, 256, 290]):
            tokens = PooledTokens(first + 4, grouping, seed=seed)
            sequence = stack.enter_context(job.client.sequence(K, group=1, grouping=grouping))
            sequence.append(tokens.step(0, first)[0], tokens=first)
            steps.append((sequence, tokens, first, first + 1 + seed % 2))
        launches = job.metric("dsa_batch_size_count")
        job.ranks[3].suspend()
        try:
            futures = [pool.submit(s.step, *t.step(a, b), verify=True) for s, t, a, b in steps]
            job.wait_queued(6)
        finally:
            job.ranks[3].resume()
        for future, (_, tokens, first, end) in zip(futures, steps, strict=True):
            assert torch.equal(future.result(), tokens.expected(K)[first:end])
        assert job.metric("dsa_batch_size_count") - launches <= 2


def test_a_token_that_is_not_finite_spares_its_batch(job):
    with ExitStack() as stack, ThreadPoolExecutor(6) as pool:
        sequences = [stack.enter_context(job.client.sequence(K, group=1)) for _ in range(6)]
        for sequence in sequences:
            sequence.append(TOKENS.keys[:64])
        steps = [[values.clone() for values in TOKENS.step(64, 65)] for _ in sequences]
        steps[3][1][0, 2, 5] = -torch.inf
        job.ranks[3].suspend()
        try:
            futures = []
            for sequence, step in zip(sequences, steps, strict=True):
                futures.append(pool.submit(sequence.step, *step))
                job.wait_queued(len(futures))
        finally:
            job.ranks[3].resume()
        with pytest.raises(ServiceError, match=r"queries\[0, 2, 5\] is -inf"):
            futures.pop(3).result()
        assert job.metric("dsa_cache_pages", state="used") <= 11
        futures.append(pool.submit(sequences[3].step, *TOKENS.step(64, 65)))
        assert [f.result().flatten().tolist() for f in futures] == [right(64, 65)] * 6
