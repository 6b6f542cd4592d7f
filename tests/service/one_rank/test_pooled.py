"""The `indexer` model with keys that stand for several tokens."""

import random

import pytest
import torch

from dsa_runtime import DSAError, Grouping, ServiceError
from tests.indexer.cases import make_indexer
from tests.indexer.test_pooled import WITH_TAIL, each_grouping
from tests.models.configs import random_front_end, tokens
from tests.service.job import INDEXER
from tests.service.one_rank.steps import END, START, post_step
from tests.service.one_rank.test_same_bytes import UnreliableClient
from tests.service.tokens import PooledTokens

pytestmark = pytest.mark.xdist_group("service-one-rank")

K = 5
POOLED = {"tokens_per_key": 4, "expansion": "groups and tail"}
TOKENS = PooledTokens(40, WITH_TAIL)


@each_grouping
def test_any_steps_with_lost_answers_give_the_librarys_prefill(job, grouping):
    given, chance = PooledTokens(420, grouping), random.Random(grouping.tokens_per_key)
    expected = given.expected(K)
    with UnreliableClient(job.url) as client, client.sequence(K, grouping=grouping) as sequence:

        def call(method, *arguments, **options):
            if chance.random() < 0.3:
                client.loses_an_answer = True
                with pytest.raises(ServiceError, match="lost"):
                    method(*arguments, **options)
            return method(*arguments, **options)

        for end in range(1, 7):  # the first rows see no key
            assert torch.equal(call(sequence.step, *given.step(end - 1, end)), expected[[end - 1]])
        while (first := sequence.length()) < 380:
            end, action = first + chance.choice([1, 1, 2, 7, 40]), chance.random()
            if action < 0.6:
                assert torch.equal(
                    call(sequence.step, *given.step(first, end)), expected[first:end]
                )
            elif action < 0.8:
                call(sequence.append, given.step(first, end)[0], tokens=end - first)
            else:  # a rejected draft
                call(sequence.append, -given.step(first, end)[0], tokens=end - first)
                call(sequence.truncate, first)
        pages = -(-(first // grouping.tokens_per_key) // 64)
        assert job.metric("dsa_cache_pages", state="used") == pages


@pytest.mark.parametrize(("kind", "earlier"), [("deepseek_v4", 1), ("glm5_next", 0)])
def test_a_front_ends_keys_pooled_step_by_step(job, kind, earlier):
    front = random_front_end(kind)
    queries, rows, weights = front(*tokens(kind, 60))
    cache = front.new_cache(1, scale_format="float32")  # as a server without --arithmetic
    indexer = front.new_indexer(make_indexer("cpu").runtime)
    expected = indexer.select(queries, weights, cache, cache.append(0, rows))
    size = indexer.grouping.tokens_per_key
    with job.client.sequence(front.k, grouping=indexer.grouping) as sequence:
        sequence.append(front.pool(rows[:50]), tokens=50)
        for at in range(50, 60):
            keys = front.pool(rows[(at // size - earlier) * size : at + 1])[earlier:]
            assert torch.equal(sequence.step(keys, queries[at], weights[at])[0], expected[at])


def post(job, first, end, keys=None, **parameters):
    step = TOKENS.step(first, end)
    named = zip(("keys", "queries", "weights"), step, strict=True)
    named = {**dict(named), **({} if keys is None else {"keys": keys})}
    inputs = [{"name": name, "data": values.tolist()} for name, values in named.items()]
    own = {"sequence_id": "s", "k": K, "tokens_per_key": 4, "expansion": "groups and tail"}
    return job.request(INDEXER, {"inputs": inputs, "parameters": {**own, **parameters}})


REFUSED = {
    "keys has 0 rows, but 3 tokens from position 29 finish 1 groups of 4": {"keys": torch.ones(0)},
    "keys has 3 rows": {"keys": torch.ones(3, 128)},
    "keys must have shape [groups, 128]": {"keys": torch.ones(1, 64)},
    "keys[0, 0] is nan": {"keys": torch.full((1, 128), torch.nan)},
    "tokens_per_key is 2, but layer 0 of sequence 's' has a key for every 4": {"tokens_per_key": 2},
    "tokens_per_key must be a whole number from 1 to 64": {"tokens_per_key": 65},
    "expansion must be 'none' or 'groups' or 'groups and tail'": {"expansion": "tail"},
    "sees_own_group must be": {"sees_own_group": "never"},
    "tokens is 4, but queries has 3 rows": {"tokens": 4},
    "holds 29 tokens, so its next step is at 29": {"position": 7},
}


@pytest.mark.parametrize("cause", REFUSED)
def test_a_refused_step_leaves_the_sequence_as_it_was(job, cause):
    assert post(job, 0, 29, sequence_start=True).status == 200
    reply = post(job, 29, 32, **REFUSED[cause])
    right = post(job, 29, 30, sequence_end=True, tokens_per_key="4", expansion=" Groups and Tail")
    assert reply.status == 400
    assert cause in reply.error
    assert right.indices == TOKENS.expected(K)[29].tolist()


def test_steps_without_keys_are_told_apart_by_their_tokens(job):
    def append(count, **parameters):
        own = {"sequence_id": "s", "tokens_per_key": 4, "tokens": count, "position": 0}
        return job.request(INDEXER, {"inputs": [], "parameters": {**own, **parameters}})

    assert [append(2, sequence_start=True).status, append(2).status] == [200, 200]
    assert "only the last step can be repeated" in append(3).error
    assert "truncate is a step of its own" in append(1, position=None, truncate=1).error
    assert post(job, 2, 40, sequence_end=True).indices == TOKENS.expected(K)[2:].flatten().tolist()


def test_the_limit_on_an_answer_counts_its_tokens(job):
    with job.client.sequence(8192, grouping=Grouping(64, "groups")) as sequence:
        with pytest.raises(ServiceError, match="--max-indices"):
            sequence.step(torch.ones(1, 128), torch.ones(65, 4, 128), torch.ones(65, 4))
        sequence.append(torch.ones(2, 128))
        assert sequence.length() == 128
    with pytest.raises(DSAError, match="grouping must be a Grouping"):
        job.client.sequence(grouping=4)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_steps_that_differ_only_in_their_queries_are_not_retries(job, name, dtype):
    given = PooledTokens(40, WITH_TAIL)
    given.weights, given.queries = torch.ones_like(given.weights), given.queries.to(dtype)
    own = {"tokens": given, "k": K, **POOLED}
    post_step(job, name, "one id", 0, 8, **own, **START)
    replies = [post_step(job, name, "one id", at, at + 1, **own) for at in (8, 9, 9, 10)]
    post_step(job, name, "one id", **END)
    assert [reply.indices for reply in replies] == given.expected(K)[[8, 9, 9, 10]].tolist()


@each_grouping
def test_an_empty_step_has_as_many_columns_as_any_other(job, grouping):
    given = PooledTokens(20, grouping)
    expected = given.expected(K)
    with job.client.sequence(K, grouping=grouping) as sequence:
        for first, end in [(0, 0), (0, 9), (9, 9), (9, 20)]:
            answer = sequence.step(*given.step(first, end))
            assert answer.shape == expected[first:end].shape
            assert torch.equal(answer, expected[first:end])


@pytest.mark.parametrize(
    ("inputs", "parameters", "columns"),
    [
        ({}, {**POOLED, **END}, 23),
        ({}, {**POOLED, "truncate": 0}, 23),
        ({}, {**POOLED, "tokens": 1}, 23),
        ({"keys": [[1] * 128]}, POOLED, 23),
        ({"keys": [], "queries": [], "weights": []}, POOLED, 23),
        ({"keys": [], "queries": [], "weights": []}, {}, K),
        ({"keys": []}, {}, K),
    ],
)
def test_every_step_without_rows_has_the_usual_response(job, name, inputs, parameters, columns):
    post_step(job, name, None, **START)
    inputs = [{"name": each, "data": data} for each, data in inputs.items()]
    parameters = {"sequence_id": name, "k": K, "verify": True, **parameters}
    reply = job.request(INDEXER, {"inputs": inputs, "parameters": parameters})
    post_step(job, name, None, **END)
    assert reply.status == 200, reply.error
    assert reply.json["outputs"][0]["shape"] == [0, columns]
    assert reply.json["parameters"]["ranks_agree"] is True
    assert reply.json["parameters"].get("position") == (None if "truncate" in parameters else 0)
