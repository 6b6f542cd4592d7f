"""A step reads only the keys of its own sequence and layer, whatever ran before it."""

import pytest
import torch

from tests.service.one_rank.hooked import NO_MEMORY
from tests.service.one_rank.steps import END, START, K
from tests.service.tokens import Tokens

pytestmark = pytest.mark.xdist_group("service-one-rank")


def test_interleaved_sequences_get_their_own_selections_in_every_layer(job):
    with job.client.sequence(K) as short, job.client.sequence(K) as long:
        for layer in range(3):
            for sequence, length in [(short, 100), (long, 900)]:
                tokens = Tokens(length, seed=length + layer)
                sequence.append(tokens.keys[:-4], layer)
                answer = sequence.step(*tokens.step(length - 4, length), layer)
                assert torch.equal(answer, tokens.expected(length - 4, length, K))


def test_a_failed_step_leaves_no_page_of_a_freed_sequence_to_be_read(job, post):
    ours = Tokens(140)
    with job.client.sequence(K) as former:
        former.append(Tokens(256, seed=1).keys * 8)  # these would win every selection
    post(None, 0, 60, ours, **START)
    assert post(None, 60, 139, ours, k=NO_MEMORY).status == 503
    assert post(None, 139, 140, ours, position=139).status == 400
    assert post(None, 60, 140, ours, **END).indices == ours.expected(60, 140, K).flatten().tolist()
