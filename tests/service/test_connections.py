"""How `Client` handles connections, against a scripted HTTP server on loopback."""

import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from dsa_runtime import Client, ServiceError


class Handler(BaseHTTPRequestHandler):
    """Does the next thing in the server's script for each request, or answers 200."""

    protocol_version = "HTTP/1.1"

    def do_GET(self):
        self.server.seen.append((self.client_address[1], self.path))
        action = self.server.script.pop(0) if self.server.script else 200
        if action == "stay silent":
            self.rfile.read()  # until the client gives up
        if action == "wait for the others":
            self.server.barrier.wait(20)
            action = 200
        if isinstance(action, str):
            self.close_connection = True
            return
        self.send_response(action)
        self.send_header("Location", "/elsewhere")
        self.send_header("Retry-After", "1")
        self.send_header("Content-Length", "0")
        self.end_headers()

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        body = self.server.script.pop(0)
        self.send_response(200)
        self.send_header("Inference-Header-Content-Length", str(len(body)))
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.script, server.seen = [], []
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def connections(server):
    return len({port for port, _ in server.seen})


def test_a_request_on_a_dropped_idle_connection_is_sent_again(server):
    server.script += [200, "hang up"]
    with Client(server.url) as client:
        assert [client.ready(), client.ready()] == [True, True]
    assert (len(server.seen), connections(server)) == (3, 2)


@pytest.mark.parametrize("script", [["hang up"], [200, "stay silent"], [200, 503]])
def test_a_new_connection_a_timeout_and_a_refusal_are_not_retried(server, script):
    server.script += script
    with Client(server.url, timeout=1) as client:
        assert [client.ready() for _ in script] == [action == 200 for action in script]
    assert len(server.seen) == len(script)


def test_a_redirect_is_not_followed(server):
    server.script += [307]
    with Client(server.url) as client, pytest.raises(ServiceError, match="307") as caught:
        client.ready()
    assert (caught.value.status, len(server.seen)) == (307, 1)


def test_proxy_variables_are_ignored_and_the_urls_path_is_kept(server, monkeypatch):
    for name in ("http_proxy", "HTTP_PROXY", "ALL_PROXY"):
        monkeypatch.setenv(name, server.url)  # a proxy would be sent the whole URL
    with Client(f"{server.url}/behind/a/gateway/") as client:
        assert client.ready()
    assert server.seen[0][1] == "/behind/a/gateway/v2/health/ready"


@pytest.mark.parametrize(
    "body",
    [
        b"<html>",
        b'{"outputs": [{"datatype": "INT32", "shape": [0, 1]}], "parameters": null}',
        b'{"outputs": [{"datatype": "INT32", "shape": [1, 1]}], "parameters": {}}',
    ],
)
def test_a_response_from_some_other_server_is_named_as_such(server, body):
    server.script += [body]
    with Client(server.url) as client, pytest.raises(ServiceError, match="as dsa-runtime does"):
        client.topk([1.0], None, 1)


def test_each_thread_keeps_a_connection_until_close(server):
    server.barrier = threading.Barrier(12)
    server.script += ["wait for the others"] * 24
    with Client(server.url) as client, ThreadPoolExecutor(12) as pool:
        for _ in range(2):
            assert all(pool.map(lambda _: client.ready(), range(12)))
        assert connections(server) == 12
        client.close()
        assert client.ready()
        assert connections(server) == 13
