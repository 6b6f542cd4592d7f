"""A real `dsa_runtime.serve` job on loopback, for tests."""

import http.client
import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import closing, suppress
from pathlib import Path
from typing import NamedTuple

import psutil
from prometheus_client.parser import text_string_to_metric_families

from dsa_runtime import Client
from tests.forking import forking_path

ROOT = Path(__file__).parents[2]
TOPK, INDEXER = "/v2/models/topk/infer", "/v2/models/indexer/infer"
ONE_NODE = "--rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:0"
_READY = re.compile(r"ready at (http://\S+:(\d+))")


class Reply(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    @property
    def json(self):
        return json.loads(
            self.body[: int(self.headers.get("Inference-Header-Content-Length", 2**31))]
        )

    @property
    def error(self):
        return self.json["error"]

    @property
    def indices(self):
        return self.json["outputs"][0]["data"]


def wait_until(condition, seconds, what):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"waited {seconds} s for {what}"
        time.sleep(0.02)
    return result


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def is_running(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


class Job:
    """Starts `ranks` ranks under torchrun, or one without it. `module` may wrap the server.

    torchrun forks them, unless each must be a `fresh` interpreter.
    """

    def __init__(
        self,
        ranks,
        flags="",
        *,
        rendezvous=ONE_NODE,
        env=None,
        module="dsa_runtime.serve",
        fresh=False,
    ):
        command = [sys.executable]
        if ranks is not None:
            command += ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
            command += ["--local-addr=127.0.0.1", *rendezvous.split()]
        command += ["-m", module, "--port", "0", "--device", "cpu", *flags.split()]
        paths = [] if fresh else forking_path()
        paths += [ROOT, ROOT / "comm", ROOT / "launch", os.environ.get("PYTHONPATH")]
        environment = {
            **os.environ,
            "PYTHONPATH": os.pathsep.join(map(str, filter(None, paths))),
            "OMP_NUM_THREADS": "1",
            "GLOO_SOCKET_IFNAME": "lo",
            "DSA_RUNTIME_API_KEY": "",
            **(env or {}),
        }
        environment = {name: value for name, value in environment.items() if value is not None}
        self._folder = tempfile.TemporaryDirectory()
        self._log = Path(self._folder.name, "log")
        with self._log.open("wb") as log:
            self.process = subprocess.Popen(
                command, env=environment, stdout=log, stderr=log, start_new_session=True
            )
        self.ranks = {}
        self.client = None

    def __enter__(self):
        return self

    def __exit__(self, *_):
        processes = list(self.ranks.values())
        if self.process.poll() is None:
            launcher = psutil.Process(self.process.pid)
            processes += [launcher, *launcher.children(recursive=True)]
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.wait()
        if self.client is not None:
            self.client.close()
        print(self.log)
        self._folder.cleanup()

    @property
    def log(self):
        return self._log.read_text(errors="replace")

    def wait_ready(self, times=1, seconds=200):
        """Wait until the ready line has been printed `times` times."""

        def lines():
            assert self.process.poll() is None, self.log
            return _READY.findall(self.log)[times - 1 :]

        self.url, port = wait_until(lines, seconds, "the ready line")[0]
        self.port = int(port)
        self.client = self.client or Client(self.url, api_key="")
        children = psutil.Process(self.process.pid).children()
        self.ranks = {
            int(child.environ().get("RANK") or child.name()): child
            for child in children
            if os.getsid(child.pid) == child.pid  # the others wait for a restart
        }
        return self

    def wait_ended(self, seconds):
        self.process.wait(seconds)
        wait_until(lambda: not any(map(is_running, self.ranks.values())), seconds, "the ranks")

    def connect(self):
        return closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=60))

    def request(self, path, body=None, headers=None):
        if isinstance(body, dict):
            body = json.dumps(body).encode()
        with self.connect() as connection:
            connection.request("GET" if body is None else "POST", path, body, headers or {})
            response = connection.getresponse()
            return Reply(response.status, response.headers, response.read())

    def metric(self, name, **labels):
        """The sum of a metric's samples that have these labels."""
        families = text_string_to_metric_families(self.request("/metrics").body.decode())
        return sum(
            sample.value
            for family in families
            for sample in family.samples
            if sample.name == name and all(sample.labels[k] == str(v) for k, v in labels.items())
        )

    def wait_queued(self, requests):
        wait_until(lambda: self.metric("dsa_queued_requests") == requests, 20, "the queue")
