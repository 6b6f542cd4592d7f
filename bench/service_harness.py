"""Servers and connections for bench/service_load.py. Run as a script, it is an echo server."""

import asyncio
import json
import re
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy.typing as npt
import psutil
from aiohttp import web

JSON_LENGTH = "Inference-Header-Content-Length"
_DATATYPES = {"float32": "FP32", "float16": "FP16", "int32": "INT32"}


class Server:
    """A process that prints `ready at http://127.0.0.1:PORT`."""

    def __init__(self, process: "subprocess.Popen[bytes]", log: Path) -> None:
        self.process, self._log = process, log
        self.wait_ready(1)

    def wait_ready(self, times: int) -> None:
        while len(ports := re.findall(r"ready at \S+:(\d+)", self._log.read_text())) < times:
            if self.process.poll() is not None:
                raise SystemExit(self._log.read_text())
            time.sleep(0.02)
        self.port = int(ports[-1])
        self.ranks = psutil.Process(self.process.pid).children()

    def resident_mb(self) -> float:
        return sum(int(rank.memory_info().rss) for rank in self.ranks) / 2**20


@contextmanager
def _started(arguments: list[str]) -> Iterator[Server]:
    with tempfile.NamedTemporaryFile() as log:
        process = subprocess.Popen([sys.executable, *arguments], stdout=log, stderr=log)
        try:
            yield Server(process, Path(log.name))
        finally:
            process.terminate()
            process.wait()


@contextmanager
def service(ranks: int, flags: list[str]) -> Iterator[Server]:
    torchrun = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}", "--max-restarts=1"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    with _started([*torchrun, "-m", "dsa_runtime.serve", "--port=0", *flags]) as server:
        yield server


@contextmanager
def echo() -> Iterator[Server]:
    with _started(["-m", __name__]) as server:
        yield server


class Request(NamedTuple):
    path: str
    body: bytes
    headers: dict[str, str]


def binary_request(model: str, inputs: dict[str, npt.NDArray[Any]], **parameters: Any) -> Request:
    entries = [
        {
            "name": name,
            "datatype": _DATATYPES[values.dtype.name],
            "shape": values.shape,
            "parameters": {"binary_data_size": values.nbytes},
        }
        for name, values in inputs.items()
    ]
    document = {"inputs": entries, "parameters": {**parameters, "binary_data_output": True}}
    text = json.dumps(document).encode()
    body = b"".join([text, *(values.tobytes() for values in inputs.values())])
    return Request(f"/v2/models/{model}/infer", body, {JSON_LENGTH: str(len(text))})


class Connection:
    """A kept-alive connection that costs the load generator as little as it can."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer

    @classmethod
    async def open(cls, port: int) -> "Connection":
        return cls(*await asyncio.open_connection("127.0.0.1", port))

    async def post(self, request: Request) -> tuple[int, bytes]:
        """The status, and the binary part of the body."""
        headers = {"Host": "bench", "Content-Length": len(request.body), **request.headers}
        lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        self._writer.write(f"POST {request.path} HTTP/1.1\r\n{lines}\r\n".encode() + request.body)
        status, *fields = (await self._reader.readuntil(b"\r\n\r\n")).decode().split("\r\n")[:-2]
        given = dict(field.split(": ", 1) for field in fields)
        body = await self._reader.readexactly(int(given["Content-Length"]))
        return int(status.split()[1]), body[int(given.get(JSON_LENGTH, 0)) :]

    async def answer(self, request: Request) -> bytes:
        status, body = await self.post(request)
        if status != 200:
            raise SystemExit(f"{status}: {body.decode()}")
        return body

    async def close(self) -> None:
        self._writer.close()
        with suppress(ConnectionError):
            await self._writer.wait_closed()


async def _echo(request: web.Request) -> web.Response:
    return web.Response(body=await request.read())


if __name__ == "__main__":
    application = web.Application(client_max_size=1 << 30)
    application.router.add_post("/v2/models/{model}/infer", _echo)
    listener = socket.create_server(("127.0.0.1", 0))
    print(f"ready at http://127.0.0.1:{listener.getsockname()[1]}", flush=True)
    web.run_app(application, sock=listener, access_log=None, print=None)
