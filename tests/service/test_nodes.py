"""Two torchruns as two nodes of one job, on loopback."""

from contextlib import contextmanager

import pytest
import torch

from dsa_runtime import ServiceError
from dsa_runtime.reference import reference_topk
from tests.service.cases import selections
from tests.service.job import Job, free_port
from tests.service.tokens import Tokens


@contextmanager
def two_nodes(first_flags, second_flags):
    meeting = f"--nnodes=2 --master-addr=127.0.0.1 --master-port={free_port()} --node-rank="
    with (
        Job(1, first_flags, rendezvous=meeting + "0") as first,
        Job(1, second_flags, rendezvous=meeting + "1") as second,
    ):
        yield first, second


def test_a_sharded_group_spans_nodes_and_sigterm_on_the_second_ends_both():
    flags = "--tp 2 --sync sharded --prefill-dsa-topk-backend torch"
    with two_nodes(flags, flags) as (first, second):
        client = first.wait_ready().client
        for case in selections():
            assert torch.equal(client.topk(**case, verify=True), reference_topk(**case))

        tokens = Tokens(1100)
        with client.sequence(8) as sequence:
            # Rows that go to a rank whole; then keys that are divided, for each collective.
            for span in [(0, 520), (520, 1050), (1050, 1099), (1099, 1100)]:
                answer = sequence.step(*tokens.step(*span), verify=True)
                assert torch.equal(answer, tokens.expected(*span, 8))

        case = selections()[0]
        theirs = client.topk(**case, phase="prefill", verify=True)
        assert torch.equal(theirs.sort().values, reference_topk(**case))
        with pytest.raises(ServiceError, match="backend 'torch' cannot honour") as caught:
            client.topk(**case, phase="prefill", tie_break="large")
        assert caught.value.status == 400

        second.process.terminate()
        second.wait_ended(25)
        assert "shutting down" in first.log
        assert " ERROR " not in first.log + second.log


def test_nodes_with_different_flags_are_refused():
    with two_nodes("--tp 2", "--tp 2 --batch-rows 8") as jobs:
        for job in jobs:
            assert job.process.wait(100) != 0
        assert any("rank 1 has --batch-rows 8, but rank 0 has 64" in job.log for job in jobs)
