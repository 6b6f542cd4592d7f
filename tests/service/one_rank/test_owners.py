"""Two clients that give their sequences the same name."""

import pytest
import torch

from dsa_runtime import ServiceError
from tests.service.one_rank.steps import END, START, TOKENS, K, right

pytestmark = pytest.mark.xdist_group("service-one-rank")

PROMPT = TOKENS.keys[:20]


@pytest.mark.parametrize("layer", [0, 1], ids=["the same layer", "another layer"])
def test_the_second_client_is_refused_and_frees_nothing(job, name, layer):
    with job.client.sequence(K, sequence_id=name) as first:
        first.append(PROMPT)
        with job.client.sequence(K, sequence_id=name) as second:
            with pytest.raises(ServiceError, match="use another sequence_id"):
                second.append(PROMPT, layer)
            assert second.length(layer) == 0
        assert torch.equal(first.step(*TOKENS.step(20, 21)), TOKENS.expected(20, 21, K))


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({"request_id": None}, {"request_id": None}),
        ({"request_id": "a"}, {"request_id": "b"}),
        ({"request_id": "a", "position": 0}, {"request_id": "b", "position": 0}),
        ({"request_id": "a"}, {"request_id": "a", "layer": 1}),
        ({"request_id": None, "position": 0}, {"request_id": None, "position": 0, "k": 3}),
        ({"request_id": "a"}, {"request_id": "a", "sequence_owner": "second"}),
        ({"request_id": "a"}, {"request_id": "b", **END}),
    ],
    ids=str,
)
def test_a_second_start_over_plain_http_is_refused(post, first, second):
    assert post(first=0, end=20, **START, **first).status == 200
    reply = post(first=0, end=20, **START, **second)
    assert post("last", 20, 21, **END).indices == right(20, 21)
    assert reply.status == 400
    assert "use another sequence_id" in reply.error


@pytest.mark.parametrize("owner", [None, "second"])
@pytest.mark.parametrize(
    "step",
    [{"first": 0, "end": 20, **START}, {"first": 20, "end": 21}, {"truncate": 3}, END],
    ids=["start", "step", "truncate", "end"],
)
def test_only_its_owner_reaches_a_sequence(job, post, name, owner, step):
    with job.client.sequence(K, sequence_id=name) as first:
        first.append(PROMPT)
        reply = post(None, sequence_owner=owner, **step)
        assert torch.equal(first.step(*TOKENS.step(20, 21)), TOKENS.expected(20, 21, K))
    assert "belongs to another client" in reply.error


def test_an_owner_may_start_each_layer(post):
    for layer in (0, 1):
        assert post(None, 0, 20, layer=layer, sequence_owner="me", **START).indices == right(0, 20)
    assert post(None, 20, 21, layer=1, sequence_owner="me", **END).indices == right(20, 21)


def test_a_client_whose_sequence_is_gone_cannot_touch_the_next_of_that_name(job, post, name):
    former = job.client.sequence(K, sequence_id=name)
    former.append(PROMPT)
    post(None, sequence_owner=former._owner, **END)
    with job.client.sequence(K, sequence_id=name) as present:
        present.append(PROMPT)
        with pytest.raises(ServiceError, match="has ended"):
            former.append(TOKENS.keys[:1])
        former.close()
        assert present.step(*TOKENS.step(20, 21)).flatten().tolist() == right(20, 21)


def test_a_first_step_that_arrives_after_its_owners_close_opens_nothing(post):
    assert post(None, sequence_owner="me", **END).status == 404
    assert "has ended" in post(None, 0, 20, sequence_owner="me", **START).error
