"""Faults of the service on a GPU. Run as a module, this is a server with little GPU memory."""

import sys

import pytest
import torch

from dsa_runtime import ServiceError, serve
from dsa_runtime.reference import reference_topk
from dsa_runtime.service import server
from tests.service.job import Job

pytestmark = pytest.mark.gpu

SPARE_BYTES = 64 << 20


def test_running_out_of_memory_fails_one_request_and_a_killed_rank_ends_the_job():
    small = torch.randn(2, 5000, generator=torch.Generator().manual_seed(0))
    with Job(2, "--tp 2 --device cuda --cache-tokens 4096", module=__name__) as job:
        client = job.wait_ready().client
        with client.sequence(8192) as sequence:
            keys, queries = torch.ones(8192, 128).half(), torch.ones(4096, 64, 128)
            too_much = [
                lambda: client.topk(torch.zeros(100, 1 << 19), None, 2048),  # its scores
                lambda: client.topk(torch.zeros(4096, 1), None, 8192),  # its answer
                lambda: sequence.step(keys[:4096], queries, queries[:, :, 0]),
            ]
            for call in too_much:
                with pytest.raises(ServiceError, match="ran out of memory on cuda") as caught:
                    call()
                assert caught.value.status == 503
                answer = client.topk(small, None, 2048, verify=True)
                assert torch.equal(answer, reference_topk(small, None, 2048))
        assert job.metric("dsa_cache_pages", state="used") == 0

        job.ranks[1].kill()
        job.wait_ended(25)
        assert "rank 0 ERROR group 0 failed" in job.log


def _worker_with_little_memory(runtime, *arguments, worker=server.Worker):
    torch.cuda.empty_cache()
    total = torch.cuda.get_device_properties(runtime.device).total_memory
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + SPARE_BYTES) / total)
    return worker(runtime, *arguments)


if __name__ == "__main__":
    server.Worker = _worker_with_little_memory
    sys.exit(serve.main())
