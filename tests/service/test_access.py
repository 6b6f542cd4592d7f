"""Who can reach the service, and with which settings it starts."""

import socket
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest

from dsa_runtime import Client, ServiceError
from dsa_runtime.errors import ConfigError
from dsa_runtime.service.config import ServiceConfig
from dsa_runtime.service.http.frontend import warn_if_exposed
from tests.service.job import ROOT, TOPK, Job, wait_until


def test_it_binds_loopback_and_a_key_guards_all_but_the_probes():
    with Job(None, env={"DSA_RUNTIME_API_KEY": "s3cret"}) as job:
        job.wait_ready()
        sockets = psutil.Process(job.process.pid).net_connections()
        assert {s.laddr.ip for s in sockets if s.status == psutil.CONN_LISTEN} == {"127.0.0.1"}
        for key in ("", "s3cre", "s3cret2"):
            with Client(job.url, key) as client, pytest.raises(ServiceError, match="API key"):
                client.topk([1.0, 2.0], None, 1)
        with Client(job.url, "s3cret") as client:
            assert client.topk([1.0, 2.0], None, 1).tolist() == [[1]]
        statuses = {"/v2/health/live": 200, "/v2/health/ready": 200, "/metrics": 401, "/v2": 401}
        assert {path: job.request(path).status for path in statuses} == statuses
        assert "s3cret" not in job.log

        with job.connect() as stalled:  # it does not hold up the shutdown, or make it fail
            key = {"Authorization": "Bearer s3cret"}
            stalled.request("POST", TOPK, b"{", {**key, "Content-Length": "99"})
            counted = b'dsa_requests_total{model="topk"} 2'
            wait_until(lambda: counted in job.request("/metrics", None, key).body, 20, "it")
            job.process.terminate()
            assert job.process.wait(20) == 0
        assert "ERROR" not in job.log


@pytest.mark.parametrize(
    ("address", "key", "warns"),
    [
        ("0.0.0.0", None, True),
        ("::", None, True),
        ("0.0.0.0", "key", False),
        ("127.0.0.1", None, False),
        ("::1", None, False),
    ],
)
def test_it_warns_when_exposed_without_a_key(caplog, address, key, warns):
    warn_if_exposed(address, ServiceConfig(api_key=key))
    assert ("without an API key" in caplog.text) == warns


def test_bad_settings_are_named_together():
    with pytest.raises(ConfigError, match=r"--port must be .* got 70000; --batch-rows .* got 0"):
        ServiceConfig(port=70000, batch_rows=0)


def test_the_client_loads_no_server_library():
    code = (
        "import sys; sys.path += ['comm', 'launch']; from dsa_runtime import Client; "
        "print([name for name in ('aiohttp', 'prometheus_client', 'cupy') if name in sys.modules])"
    )
    assert subprocess.check_output([sys.executable, "-c", code], cwd=ROOT).strip() == b"[]"


@pytest.mark.skipif(sys.platform != "linux", reason="the loopback interface is Linux's lo")
def test_the_ranks_of_one_node_listen_on_loopback_only():
    with suppress(OSError):
        if socket.gethostbyname(socket.gethostname()) == "127.0.0.1":
            pytest.skip("gloo would pick loopback anyway, since the host's name resolves to it")
    with Job(2, "--tp 2", env={"GLOO_SOCKET_IFNAME": None}) as job:
        ranks = job.wait_ready().ranks.values()
        sockets = [each for rank in ranks for each in rank.net_connections()]
        assert {s.laddr.ip for s in sockets if s.status == psutil.CONN_LISTEN} == {"127.0.0.1"}
