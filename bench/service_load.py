"""Load on the service, over loopback: `python -m bench.service_load [SCENARIO ...]`.

Starts its own server. Flags that it does not know go to `dsa_runtime.serve`.
"""

import argparse
import asyncio
import gzip
import http.client
import statistics
import threading
import time
from collections.abc import Callable
from contextlib import AsyncExitStack, closing
from functools import partial

import numpy as np
import torch

from bench.service_harness import Connection, Request, Server, binary_request, echo, service
from dsa_runtime.reference import reference_topk

RANDOM = np.random.default_rng(0)


def topk_request(rows: int, columns: int, k: int) -> tuple[Request, bytes]:
    """A request, and the bytes of its right answer."""
    scores = RANDOM.standard_normal((rows, columns), np.float32)
    answer = reference_topk(torch.from_numpy(scores), None, k)
    return binary_request("topk", {"scores": scores}, k=k), answer.numpy().tobytes()


def round_trips(port: int, request: Request, count: int, ending: bytes) -> list[float]:
    """Seconds for each of `count` requests on one connection of Python's http.client."""
    times = []
    with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        for _ in range(count + 1):
            started = time.perf_counter()
            connection.request("POST", *request)
            body = connection.getresponse().read()
            times.append(time.perf_counter() - started)
            if not body.endswith(ending):
                raise SystemExit(f"wrong answer: {body[:300]!r}")
    return times[1:]


def latency(server: Server, _: argparse.Namespace) -> None:
    """One client's median latency, in rounds that alternate with a server that only echoes."""
    with echo() as echo_server:
        for rows, columns, k in ((1, 1024, 64), (1, 8192, 2048)):
            request, answer = topk_request(rows, columns, k)
            ours, bare = [], []
            for _round in range(10):
                ours += round_trips(server.port, request, 100, answer)
                bare += round_trips(echo_server.port, request, 100, request.body)
            median, floor = statistics.median(ours), statistics.median(bare)
            print(
                f"latency [{rows}, {columns}] k={k}: {median * 1e6:.0f} us, "
                f"echo {floor * 1e6:.0f} us, {median / floor:.2f} times"
            )


class Decoder:
    """A client that sends one sequence's steps, each with its position, as `Client` does."""

    def __init__(self, connection: Connection, name: int, position: int) -> None:
        shapes = {"keys": (1, 128), "queries": (1, 64, 128), "weights": (1, 64)}
        token = {each: RANDOM.standard_normal(shape).astype("f2") for each, shape in shapes.items()}
        self._request = binary_request("indexer", token, sequence_id=name, k=2048, position=10**8)
        self._around_position = self._request.body.split(b"%d" % 10**8, 1)
        self._connection, self._position = connection, position

    async def run(self, until: float) -> int:
        first = self._position
        while time.perf_counter() < until:
            body = (b"%9d" % self._position).join(self._around_position)
            await self._connection.answer(self._request._replace(body=body))
            self._position += 1
        return self._position - first


async def _steps_a_second(decoders: list[Decoder], seconds: float) -> float:
    started = time.perf_counter()
    steps = await asyncio.gather(*(decoder.run(started + seconds) for decoder in decoders))
    return sum(steps) / (time.perf_counter() - started)


async def _decode_rates(ports: list[int], context: int) -> list[float]:
    """For each port, the median rate of one client and of 64."""
    prompt = {"keys": RANDOM.standard_normal((context, 128)).astype("f2")}
    async with AsyncExitStack() as stack:
        client_sets = []
        for port in ports:
            decoders = []
            for name in range(64):
                connection = await Connection.open(port)
                stack.push_async_callback(connection.close)
                if port == ports[0]:
                    about = partial(binary_request, "indexer", sequence_id=name)
                    await connection.answer(about(prompt, sequence_start=True))
                    stack.push_async_callback(connection.answer, about({}, sequence_end=True))
                decoders.append(Decoder(connection, name, context))
            client_sets += [decoders[:1], decoders]
        rounds = [
            [await _steps_a_second(clients, 0.3) for clients in client_sets] for _ in range(9)
        ]
    return list(np.median(rounds, axis=0))


def indexer(server: Server, flags: argparse.Namespace) -> None:
    """Decode steps a second with 64 heads from one client and from 64, in alternating rounds."""
    with echo() as echo_server:
        rates = asyncio.run(_decode_rates([server.port, echo_server.port], flags.context))
    names = f"indexer at {flags.context} tokens", "echo of the same steps"
    for name, one, many in zip(names, rates[::2], rates[1::2], strict=True):
        print(f"{name}: 1 client {one:.0f} steps/s, 64 clients {many:.0f}, {many / one:.2f} times")


def idle(server: Server, _: argparse.Namespace) -> None:
    """The share of a core that each rank takes with no requests."""
    ranks = server.ranks
    for rank in ranks:
        rank.cpu_percent()
    time.sleep(10)
    print("idle:", ", ".join(f"{rank.cpu_percent():.1f}%" for rank in ranks), "of a core a rank")


def _mixture() -> list[tuple[Request, int, bytes]]:
    """Good and bad requests, each with the expected status and the last bytes of its response."""
    good = [topk_request(1 + i % 3, 64 + 97 * i, (16, 2048)[i % 2]) for i in range(12)]
    cases = [(request, 200, answer) for request, answer in good]
    request, answer = good[0]
    zipped = {**request.headers, "Content-Encoding": "gzip"}
    token = {"keys": np.ones((1, 128), "f2"), "queries": np.ones((1, 32, 128), "f2")}
    token["weights"] = np.ones((1, 32), "f2")
    whole = {"sequence_start": True, "sequence_end": True}
    return [
        *cases,
        (request._replace(body=gzip.compress(request.body), headers=zipped), 200, answer),
        (
            binary_request("indexer", token, sequence_id=1, k=2, **whole),
            200,
            b"\0" * 4 + b"\xff" * 4,
        ),
        (binary_request("indexer", token, sequence_id=2, k=2), 404, b"}"),
        (request._replace(body=request.body[:-3]), 400, b"}"),
        (request._replace(headers={}), 400, b"}"),
        (request._replace(headers=zipped), 400, b"}"),
        (binary_request("topk", {"scores": np.ones((1, 4), "f4")}, k=0), 400, b"}"),
        (binary_request("topk", {"scores": np.ones((10**6, 0), "f4")}, k=2048), 413, b"}"),
    ]


async def _soak(port: int, cases: list[tuple[Request, int, bytes]], count: int) -> int:
    draws = iter(RANDOM.integers(len(cases), size=count))

    async def client() -> int:
        connection, wrong = await Connection.open(port), 0
        for draw in draws:
            request, right_status, ending = cases[draw]
            status, body = await connection.post(request)
            wrong += status != right_status or not body.endswith(ending)
        await connection.close()
        return wrong

    return sum(await asyncio.gather(*(client() for _ in range(32))))


def soak(server: Server, flags: argparse.Namespace) -> None:
    """Good and bad requests from 32 clients, with the ranks' memory after each tenth."""
    cases, wrong, memory, started = _mixture(), 0, [], time.perf_counter()
    for _ in range(10):
        wrong += asyncio.run(_soak(server.port, cases, flags.requests // 10))
        memory.append(f"{server.resident_mb():.0f}")
    print(
        f"soak: {flags.requests} requests in {time.perf_counter() - started:.0f} s, "
        f"{wrong} wrong; resident MiB {' '.join(memory)}"
    )
    if wrong:
        raise SystemExit(1)


def scale(server: Server, _: argparse.Namespace) -> None:
    """Time and peak memory for the usual request and for ten times its rows."""
    scores = RANDOM.standard_normal((64, 131072), np.float32)
    answer = reference_topk(torch.from_numpy(scores), None, 2048).numpy().tobytes()
    for times in (1, 10):
        request = binary_request("topk", {"scores": np.tile(scores, (times, 1))}, k=2048)
        memory, done = [server.resident_mb()], threading.Event()

        def watch(memory: list[float] = memory, done: threading.Event = done) -> None:
            while not done.wait(0.02):
                memory.append(server.resident_mb())

        threading.Thread(target=watch, daemon=True).start()
        seconds = statistics.median(round_trips(server.port, request, 3, answer * times))
        done.set()
        print(
            f"scale [{64 * times}, 131072] ({len(request.body) >> 20} MiB): "
            f"{seconds * 1e3:.0f} ms, peak +{max(memory) - memory[0]:.0f} MiB"
        )


def restart(server: Server, _: argparse.Namespace) -> None:
    """From SIGKILL on a rank to the next right answer."""
    request, answer = topk_request(1, 4096, 2048)
    started = time.perf_counter()
    server.ranks[-1].kill()
    server.wait_ready(2)
    round_trips(server.port, request, 0, answer)
    print(f"restart: {time.perf_counter() - started:.1f} s")


SCENARIOS: dict[str, Callable[[Server, argparse.Namespace], None]] = {
    scenario.__name__: scenario for scenario in (latency, indexer, idle, soak, scale, restart)
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("scenarios", nargs="*", help=f"any of {', '.join(SCENARIOS)}; default: all")
    parser.add_argument("--ranks", type=int, default=1)
    parser.add_argument("--context", type=int, default=32768, help="tokens in each sequence")
    parser.add_argument("--requests", type=int, default=100_000, help="requests in the soak")
    flags, server_flags = parser.parse_known_args()
    if unknown := set(flags.scenarios) - set(SCENARIOS):
        parser.error(f"unknown scenario {unknown.pop()!r}; write the server's flags as --tp=4")
    with service(flags.ranks, server_flags) as server:
        for name in flags.scenarios or SCENARIOS:
            SCENARIOS[name](server, flags)


if __name__ == "__main__":
    main()
