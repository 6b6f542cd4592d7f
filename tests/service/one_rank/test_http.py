"""Other clients of the protocol, and connections that stall before their request is whole."""

import json
import select
import socket
from contextlib import ExitStack

import pytest

from tests.service.job import TOPK, wait_until

pytestmark = pytest.mark.xdist_group("service-one-rank")

LIVE = b"GET /v2/health/live HTTP/1.1\r\nHost: x\r\n\r\n"


def test_a_request_as_mlserver_writes_it(job):
    extras = {"content_type": "np", "headers": {"x-request-id": "7"}}
    scores = {"name": "scores", "shape": [1, 4], "datatype": "FP32", "data": [1, None, 3, 2]}
    request = {
        "id": None,
        "parameters": {"k": 2, "content_type": None, "headers": extras["headers"]},
        "inputs": [{**scores, "parameters": extras}],
        "outputs": [{"name": "indices", "parameters": extras}],
    }
    reply = job.request(TOPK, request)
    assert reply.status == 200, reply.error
    assert reply.indices == [1, 2]  # its NumPy codec writes NaN as null


@pytest.mark.parametrize("body", [b"", b"{}", b'{"ready": true}', b'{"ready": null}'])
def test_the_repository_index(job, body):
    assert job.request("/v2/repository/index", body).json == [
        {"name": name, "version": "1", "state": "READY", "reason": ""}
        for name in ("topk", "indexer")
    ]


@pytest.mark.parametrize("body", [b"{", b" " * 5000])
def test_a_bad_index_request_is_a_400(job, body):
    assert job.request("/v2/repository/index", body).status == 400


def test_tritonclient_reads_configuration_index_and_statistics(triton, job):
    with triton.InferenceServerClient(f"127.0.0.1:{job.port}") as client:
        config = client.get_model_config("topk")
        assert config["max_batch_size"] == 0
        scores = {"name": "scores", "data_type": "TYPE_FP32", "dims": [-1, -1], "optional": False}
        assert config["input"][0] == scores
        assert "sequence_batching" in client.get_model_config("indexer", "1")
        assert [each["name"] for each in client.get_model_repository_index()] == ["topk", "indexer"]
        before = client.get_inference_statistics("topk", "1")["model_stats"][0]["inference_count"]
        job.client.topk([1.0], None, 1)
        assert client.get_inference_statistics()["model_stats"][0]["inference_count"] == before + 1
        with pytest.raises(triton.InferenceServerException, match="did you mean 'topk'"):
            client.get_model_config("top")
        with pytest.raises(triton.InferenceServerException, match="always loaded"):
            client.unload_model("topk")


def is_closed(peer, trickle=b""):
    try:
        peer.send(trickle)
        return bool(select.select([peer], [], [], 0)[0]) and peer.recv(1) == b""
    except ConnectionError:
        return True


def test_an_unfinished_header_is_dropped_but_an_idle_connection_is_kept(job):
    def ask(peer):
        peer.sendall(LIVE)
        reply = b""
        while not reply.endswith(b"}"):
            reply += peer.recv(4096) or pytest.fail("the connection was closed")
        assert json.loads(reply.partition(b"\r\n\r\n")[2]) == {"live": True}

    with ExitStack() as stack:
        idle, silent, half, second, trickling = (
            stack.enter_context(socket.create_connection(("127.0.0.1", job.port), 20))
            for _ in range(5)
        )
        ask(idle)
        ask(second)
        for peer in (half, second, trickling):
            peer.sendall(LIVE[:-4])
        wait_until(lambda: is_closed(trickling, b"x"), 20, "a trickled header to be dropped")
        wait_until(lambda: all(map(is_closed, (silent, half, second))), 20, "the silent ones")
        ask(idle)
