"""`Client` across `fork`, after a timeout, and with NumPy's arguments."""

import multiprocessing
import pickle

import numpy as np
import pytest
import torch

from dsa_runtime import Client, ServiceError
from dsa_runtime.errors import ArgumentError, ConfigError
from tests.service.job import ROOT, wait_until
from tests.service.one_rank.hooked import HELD
from tests.service.tokens import Tokens

pytestmark = [
    pytest.mark.xdist_group("service-one-rank"),
    pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning"),
]

TOKENS = Tokens(80)
FORK = multiprocessing.get_context("fork")


def ask_for(client, position):
    scores = np.eye(8, dtype=np.float32)[position]
    assert all(client.topk(scores, None, 1).item() == position for _ in range(50))


def finish(children):
    for child in children:
        child.join(30)
        child.kill()
    assert [child.exitcode for child in children] == [0] * len(children)


def test_forked_workers_and_their_parent_each_get_their_own_answers(job):
    with Client(job.url, timeout=10) as client:
        ask_for(client, 0)
        children = [FORK.Process(target=ask_for, args=(client, place)) for place in (1, 2, 3, 4)]
        for child in children:
            child.start()
        try:
            ask_for(client, 0)
        finally:
            finish(children)


def test_a_used_client_can_be_pickled_for_a_spawned_worker(job):
    ask_for(job.client, 0)
    with pickle.loads(pickle.dumps(job.client)) as copy:
        ask_for(copy, 1)


def test_a_forked_child_that_leaves_the_block_does_not_end_its_parents_sequence(job):
    with job.client.sequence(8) as sequence:
        sequence.append(TOKENS.keys[:70])
        child = FORK.Process(target=sequence.__exit__, args=(None, None, None))
        child.start()
        finish([child])
        assert torch.equal(sequence.step(*TOKENS.step(70, 71)), TOKENS.expected(70, 71, 8))


def test_close_frees_a_sequence_whose_first_step_timed_out(job, holding):
    with Client(job.url, timeout=0.3) as impatient:
        sequence = impatient.sequence(HELD)
        with holding(), pytest.raises(ServiceError, match="timed out"):
            sequence.step(*TOKENS.step(0, 70))
        wait_until(lambda: job.metric("dsa_cache_pages", state="used") == 2, 20, "the step")
        impatient._timeout = 60
        sequence.close()
    assert job.metric("dsa_cache_pages", state="used") == 0


def test_the_program_in_the_docs(job):
    program = (ROOT / "docs/service-protocol.md").read_text().split("```py\n")[1].split("```")[0]
    address, names = '"http://127.0.0.1:8000"', {}
    assert address in program
    exec(program.replace(address, repr(job.url)), names)
    assert names["indices"].shape == (3, 2048)
    assert names["indices"][:, :4].tolist() == [[0, 1, 2, 3]] * 3


def test_a_view_that_torch_negates_lazily(job):
    scores = torch.tensor([[1j, 3j, 2j]]).conj().imag
    assert job.client.topk(scores, None, 1).tolist() == [[0]]


def test_numpy_stands_for_python_and_torch(job):
    scores = np.array([[1, 9, 3, 7]], ">f4")[:, ::-1]
    with Client(job.url, timeout=np.float32(60)) as client:
        answer = client.topk(scores, np.array([3], ">i8"), np.array(2), verify=np.True_)
        assert answer.tolist() == [[0, 2]]
        with client.sequence(np.int16(8), sequence_id=np.uint64(5)) as sequence:
            sequence.append(TOKENS.keys[:75].numpy(), layer=torch.tensor(3))
            sequence.truncate(np.int64(70), np.array(3))
            answer = sequence.step(*(each.numpy() for each in TOKENS.step(70, 71)), np.int8(3))
            assert torch.equal(answer, TOKENS.expected(70, 71, 8))
            assert sequence.length(torch.tensor(3)) == 71


def test_what_the_library_refuses_is_not_sent_as_something_else(job):
    with pytest.raises(ArgumentError, match=r"lengths has dtype torch\.float8"):
        job.client.topk(torch.zeros(1, 99), torch.ones(1).to(torch.float8_e4m3fn), 1)
    with pytest.raises(ArgumentError, match="scores must be a tensor, got MaskedArray"):
        job.client.topk(np.ma.array([[1.0, 2.0]], mask=[[0, 1]]), None, 1)
    with pytest.raises(ConfigError, match="timeout must be a positive number"):
        Client(job.url, timeout="3")
