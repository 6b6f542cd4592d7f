"""Steps that come again, come late or come on two connections, and cutting a sequence back."""

import gzip
import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from dsa_runtime.errors import ArgumentError
from tests.service.job import INDEXER, wait_until
from tests.service.one_rank.steps import END, START, K, right
from tests.service.tokens import Tokens

pytestmark = pytest.mark.xdist_group("service-one-rank")


@pytest.mark.parametrize("span", [(20, 21), (0, 0)], ids=["with a token", "without"])
@pytest.mark.parametrize("openings", [("a", "b"), (None, None)])
def test_a_late_closing_step_gets_its_old_answer_and_spares_the_new_sequence(post, span, openings):
    post(openings[0], 0, 20, **START)
    old = post("close", *span, **END)
    post(openings[1], 0, 20, **START)
    assert post("close", *span, **END).body == old.body
    assert post("last", 20, 23, **END).indices == right(20, 23)


def test_a_late_step_of_a_former_sequence_is_not_appended_to_the_new_one(post):
    other = Tokens(40, seed=1)
    post("a", 0, 20, **START)
    post("old", 20, 21, other, position=20)
    post("close", **END)
    post("b", 0, 20, **START)
    late = post("old", 20, 21, other, position=20)
    assert post("last", 20, 21, **END).indices == right(20, 21)
    assert late.status == 409
    assert "id 'old' has run before" in late.error


def test_a_request_id_makes_a_retry_of_a_step_without_position(post):
    post("a", 0, 20, **START)
    replies = [post("b", 20, 21), post("b", 20, 21), post("c", 21, 22, **END)]
    assert [reply.json["parameters"]["position"] for reply in replies] == [20, 20, 21]
    assert [reply.indices for reply in replies] == [right(20, 21)] * 2 + [right(21, 22)]


@pytest.mark.parametrize("ids", ["abcd", "aaaa"])
def test_a_program_that_runs_again_with_the_same_ids_is_no_retry(job, post, ids):
    for _ in range(2):
        assert post(ids[0], 0, 20, **START).indices == right(0, 20)
        assert post(ids[1], 20, 21).indices == right(20, 21)
        assert post(ids[2], 21, 22).indices == right(21, 22)
        assert post(ids[3], **END).status == 200
        assert job.metric("dsa_sequences") == 0


def test_a_kept_answer_is_not_given_to_other_queries(post):
    other = Tokens(40)
    other.queries = -other.queries
    post(None, 0, 20, **START)
    post(None, 20, 21, position=20, **END)
    assert post(None, 20, 21, other, position=20, **END).status == 404


def test_a_step_after_a_truncation_with_an_old_id_and_other_queries_is_new(post):
    other = Tokens(40)
    other.queries = -other.queries
    post("a", 0, 20, **START)
    post("step 20", 20, 21, other, position=20)
    post("cut", truncate=20)
    reply = post("step 20", 20, 21, position=20)
    post("close", **END)
    assert (reply.status, reply.indices) == (200, right(20, 21))


def test_retries_around_a_truncation_change_nothing(post):
    drafts = Tokens(40, seed=1)
    post("a", 0, 20, **START)
    post("draft", 20, 24, drafts, position=20)
    assert [post("cut", truncate=20).status for _ in range(2)] == [200, 200]
    assert post("draft", 20, 24, drafts, position=20).status == 409
    assert post(None, 0, 20, position=0).status == 400
    assert post("b", 20, 21).indices == right(20, 21)
    assert post("cut", truncate=20).status == 409
    assert post("c", 21, 22, **END).indices == right(21, 22)


def test_truncating_frees_pages_in_one_layer_or_all(job):
    with job.client.sequence(K) as sequence:
        for layer, length in enumerate([200, 200, 10]):
            sequence.append(torch.ones(length, 128), layer)
        for cut, lengths, pages in [((128, 1), [200, 128, 10], 7), ((64,), [64, 64, 10], 3)]:
            sequence.truncate(*cut)
            assert [sequence.length(layer) for layer in range(3)] == lengths
            assert job.metric("dsa_cache_pages", state="used") == pages
        with pytest.raises(ArgumentError, match="length must be from 0 to 10, got 11"):
            sequence.truncate(11, layer=2)


@pytest.mark.parametrize(
    ("cause", "parameters"),
    [
        ("truncate is 21, but the longest layer", {"truncate": 21}),
        ("truncate is 1, but layer 3", {"truncate": 1, "layer": 3}),
        ("a step of its own", {"truncate": 1, "first": 20, "end": 21}),
        ("a step of its own", {"truncate": 1, **END}),
        ("count within k", {"keep_first": 5, "keep_last": 4, "first": 20, "end": 21}),
    ],
)
def test_a_refused_truncation_or_forced_count_changes_nothing(post, cause, parameters):
    post(None, 0, 20, **START)
    reply = post(None, **parameters)
    assert post(None, 20, 21, **END).indices == right(20, 21)
    assert reply.status == 400
    assert cause in reply.error


def long_start(name, tokens=3000):
    keys = {"name": "keys", "shape": [tokens, 128], "data": [0.5] * (tokens * 128)}
    return json.dumps({"inputs": [keys], "parameters": {"sequence_id": name, **START}})


FORMS = {
    "JSON": lambda text: (text.encode(), {}),
    "gzip": lambda text: (gzip.compress(text.encode(), 1), {"Content-Encoding": "gzip"}),
    "an escaped name": lambda text: (text.replace("sequence_id", "sequence\\u005fid").encode(), {}),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_short_step_does_not_overtake_a_long_one_on_another_connection(job, post, name, form):
    body, headers = FORMS[form](long_start(name))
    with ThreadPoolExecutor() as pool:
        long = pool.submit(job.request, INDEXER, body, headers)
        # Only parsing claims this much, so the body has arrived.
        wait_until(lambda: long.done() or job.metric("dsa_queued_bytes") > 10 << 20, 20, "it")
        short = post(None, 0, 1, **END)
        assert long.result().status == 200
    assert short.json.get("parameters") == {"group": 0, "position": 3000}
