"""The service on a GPU under `--sync sharded`: two ranks divide each sequence's keys."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.service.job import Job
from tests.service.tokens import Tokens

pytestmark = pytest.mark.gpu


def test_divided_steps_replayed_and_eager_alone_and_in_batches():
    def run(seed):
        tokens = Tokens(9700, 16, seed, torch.bfloat16)
        with job.client.sequence(2048) as sequence:
            sequence.append(tokens.keys[:9000])
            for span in [(9000, 9001), (9001, 9004), (9004, 9044), (9044, 9600), (9600, 9700)]:
                answer = sequence.step(*tokens.step(*span), verify=True)
                assert torch.equal(answer, tokens.expected(*span, 2048))

    with Job(2, "--tp 2 --sync sharded --device auto") as job:
        job.wait_ready()
        run(0)
        assert job.metric("dsa_graph_replays_total", model="indexer") == 3
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(run, range(4)))
