"""Cases that involve another process: the client with the service, and the commands."""

import http.client
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, closing
from functools import cache, partial
from pathlib import Path

import torch
from torch import Tensor

from bench.interfaces.case import HEADS, TOP_K, Call, Case, Setting
from bench.service_harness import echo, service
from dsa_runtime import Client, Recording

_MOST_ROWS = 200  # of scores in one request, which is then 36 MB


@cache
def _ports(stack: ExitStack) -> list[int]:
    """Start the service and an echo server, which serve both sizes."""
    return [stack.enter_context(each).port for each in (service(1, []), echo())]


def client(setting: Setting) -> Iterator[Case]:
    (port, echo_port), batch, enter = (
        _ports(setting.stack),
        setting.batch,
        setting.stack.enter_context,
    )
    ours = enter(Client(f"http://127.0.0.1:{port}"))
    bare = enter(closing(http.client.HTTPConnection("127.0.0.1", echo_port)))

    def echoed(*tensors: Tensor) -> tuple[str, Call]:
        body = b"".join(each.view(torch.uint8).numpy().tobytes() for each in tensors)

        def call() -> None:
            bare.request("POST", "/v2/models/echo/infer", body)
            bare.getresponse().read()

        return "an echo", call

    scores = torch.randn(min(batch.rows, _MOST_ROWS), batch.length)
    yield Case("`Client.topk`", partial(ours.topk, scores, None, TOP_K), *echoed(scores))
    sequence = enter(ours.sequence(TOP_K))
    sequence.append(torch.randn(batch.length, 128))
    shapes = (128,), (HEADS, 128), (HEADS,)
    inputs = [torch.randn(batch.rows_each, *shape).bfloat16() for shape in shapes]
    keys, queries, weights = inputs
    yield Case(
        "a sequence's `step`", partial(sequence.step, keys, queries, weights), *echoed(*inputs)
    )


def commands(setting: Setting) -> Iterator[Case]:
    def python(*arguments: str) -> Call:
        return partial(
            subprocess.run, [sys.executable, *arguments], check=True, capture_output=True
        )

    floor = "`import torch`", python("-c", "import torch")
    folder = Path(setting.stack.enter_context(tempfile.TemporaryDirectory()))
    tokens, layers = setting.batch.length, 2
    gaps = torch.randint(1, 16, (tokens, layers, TOP_K), dtype=torch.int32)
    Recording(gaps.cumsum(2, dtype=torch.int32)).save(file := str(folder / "recording"))
    yield Case("`compare`", python("-m", "dsa_runtime.training", "compare", file, file), *floor)
    if not setting.batch.is_prefill:
        yield Case("`import dsa_runtime`", python("-c", "import dsa_runtime"), *floor)
        yield Case("`doctor`", python("-m", "dsa_launch", "doctor"), *floor)
        yield Case("`check`, one rank", python("-m", "dsa_launch", "check", "--tp=1"), *floor)
        yield Case("`serve`, until ready", _serve_and_stop, *floor)


def _serve_and_stop() -> None:
    with service(1, []):
        pass
