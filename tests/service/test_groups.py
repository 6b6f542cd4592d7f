"""The `topk` model on 4 ranks as [0,1] [2,3] and on 8 as [0..3] [4..7]."""

import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import torch

from dsa_runtime import ServiceError
from dsa_runtime.reference import reference_topk
from tests.service.cases import selections
from tests.service.job import TOPK, Job, wait_until

pytestmark = pytest.mark.xdist_group("service-groups")


@pytest.fixture(scope="module")
def job():
    with Job(4, "--tp 4 --dp 2") as job:
        yield job.wait_ready()


def assert_every_group_answers_as_the_reference(job):
    for group in (0, 1):
        for case in selections(group):
            answer = job.client.topk(**case, group=group, verify=True)
            assert answer.dtype == torch.int32
            assert torch.equal(answer, reference_topk(**case))


def test_four_ranks_answer_as_the_reference(job):
    assert "[0,1] [2,3]" in job.log
    assert_every_group_answers_as_the_reference(job)
    assert (
        job.metric("dsa_broadcasts_total", transport="process-group") >= 2 * len(selections()) - 2
    )
    assert job.metric("dsa_disagreements_total") == 0


def test_a_ranks_gloo_groups_share_one_port_and_so_one_thread(job):
    for rank in job.ranks.values():
        ports = {s.laddr.port for s in rank.net_connections() if s.status == psutil.CONN_LISTEN}
        assert len(ports - {job.port}) == 1


def test_idle_groups_take_turns(job):
    request = {"inputs": [{"name": "scores", "data": [1, 2]}], "parameters": {"k": 1}}
    assert {job.request(TOPK, request).json["parameters"]["group"] for _ in range(2)} == {0, 1}


@pytest.mark.parametrize("binary", [True, False])
@pytest.mark.parametrize("compression", [None, "gzip", "deflate"])
def test_tritonclient_gets_the_same_answers(triton, job, binary, compression):
    scores, lengths = torch.randn(3, 500), torch.tensor([500, 3, 77], dtype=torch.int32)
    inputs = [
        triton.InferInput("scores", [3, 500], "FP32").set_data_from_numpy(scores.numpy(), binary),
        triton.InferInput("lengths", [3], "INT32").set_data_from_numpy(lengths.numpy(), binary),
    ]
    with triton.InferenceServerClient(f"127.0.0.1:{job.port}") as client:
        for group in (0, 1):
            result = client.infer(
                "topk",
                inputs,
                outputs=None if binary else [triton.InferRequestedOutput("indices", False)],
                request_id="r1",
                request_compression_algorithm=compression,
                parameters={"k": 8, "group": group, "verify": True},
            )
            assert np.array_equal(result.as_numpy("indices"), reference_topk(scores, lengths, 8))
            assert result.get_response()["parameters"] == {"group": group, "ranks_agree": True}
            assert result.get_response()["id"] == "r1"


def test_tritonclient_reads_health_metadata_and_errors(triton, job):
    with triton.InferenceServerClient(f"127.0.0.1:{job.port}") as client:
        assert client.is_server_live()
        assert client.is_server_ready()
        assert client.is_model_ready("topk", "1")
        assert not client.is_model_ready("other")
        assert "binary_tensor_data" in client.get_server_metadata()["extensions"]
        assert client.get_model_metadata("topk")["outputs"][0]["name"] == "indices"
        with pytest.raises(triton.InferenceServerException, match="needs the input 'scores'"):
            client.infer("topk", [], parameters={"k": 1})


@pytest.mark.parametrize(("paused_rank", "busy"), [(1, 0), (2, 1)])
def test_one_group_answers_while_the_other_is_busy_and_what_waits_is_batched(
    job, paused_rank, busy
):
    cases = [*selections(1), *selections(2)]
    launches = job.metric("dsa_batch_size_count")
    with ThreadPoolExecutor(len(cases)) as pool:
        job.ranks[paused_rank].suspend()
        try:
            waiting = [pool.submit(job.client.topk, **c, group=busy, verify=True) for c in cases]
            job.wait_queued(len(cases))
            for group in (1 - busy, None, None):
                answer = job.client.topk(**cases[0], group=group)
                assert torch.equal(answer, reference_topk(**cases[0]))
            assert not any(future.done() for future in waiting)
        finally:
            job.ranks[paused_rank].resume()
        for case, future in zip(cases, waiting, strict=True):
            assert torch.equal(future.result(), reference_topk(**case))
    assert job.metric("dsa_batch_size_count") - launches <= len(cases) // 2


@pytest.mark.skipif(sys.platform != "linux", reason="limits another process's memory")
def test_a_rank_with_no_memory_to_receive_a_request_fails_that_request_only(job):
    leader, scores = job.ranks[2], torch.zeros(8, 1 << 22)
    limits = leader.rlimit(psutil.RLIMIT_AS)
    leader.rlimit(psutil.RLIMIT_AS, (leader.memory_info().vms + scores.nbytes // 4, limits[1]))
    try:
        with pytest.raises(ServiceError, match="rank 2 ran out of memory") as caught:
            job.client.topk(scores, None, 1, group=1)
    finally:
        leader.rlimit(psutil.RLIMIT_AS, limits)
    assert caught.value.status == 503
    wide = job.client.topk(scores[:, :40_000], None, 1, group=1, verify=True)
    assert wide.tolist() == [[0]] * 8
    long = job.client.topk(scores[:1].expand(40, -1)[:, :1], None, 8192, group=1)
    assert long.sum(1).tolist() == [-8191] * 40


def test_not_ready_while_a_group_does_not_answer(job):
    job.ranks[3].suspend()
    try:
        wait_until(lambda: not job.client.ready(), 20, "readiness to fail")
        assert job.request("/v2/health/live").status == 200
    finally:
        job.ranks[3].resume()
    wait_until(job.client.ready, 20, "readiness to return")


def test_eight_ranks_answer_as_the_reference_and_ctrl_c_leaves_no_process():
    with Job(8, "--tp 4 --dp 2") as job:
        job.wait_ready()
        assert "[0..3] [4..7]" in job.log
        assert_every_group_answers_as_the_reference(job)
        job.process.send_signal(signal.SIGINT)
        job.wait_ended(25)
        assert "ERROR" not in job.log


def test_a_world_size_that_does_not_fit_stops_every_rank():
    with Job(2, "--tp 4 --dp 2") as job:
        assert job.process.wait(100) != 0
        assert "start 4 or 8 ranks" in job.log
