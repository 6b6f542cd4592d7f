"""`python -m bench.recordings`: what it costs to return, cut, join and save recordings."""

import argparse
import json
import statistics
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

from bench.collectives.table import Row, print_table
from bench.engines.tiny_model import CONFIG
from bench.training.sizes import spread_indices
from dsa_runtime import Recording
from dsa_runtime.adapters.recording import read_recording
from dsa_runtime.adapters.recording.engine_recorder import EngineRecorder
from dsa_runtime.config.plugin import PluginConfig
from dsa_runtime.models.families.registry import describe
from dsa_runtime.recordings.contents import PackedIndices
from dsa_runtime.recordings.packed_layer import PackedLayer

_PARTS = ("turn", "step", "parts", "folder")
_THREE_LAYERS = describe(CONFIG)
_TURN, _CHUNK = 200, 4096


def median_ms(call: Callable[[], object], runs: int) -> float:
    times = []
    for _ in range(1 + runs):
        began = time.perf_counter()
        call()
        times.append(time.perf_counter() - began)
    return statistics.median(times[1:]) * 1e3


class Engine:
    """Drives a recorder as an engine's hooks do. Token `n` has the id and the cache slot `n`."""

    def __init__(self, context: int, device: torch.device) -> None:
        self.tokens = torch.arange(context, device=device)
        config = PluginConfig(record=True)
        self.recorder = EngineRecorder(config, _THREE_LAYERS, _CHUNK, context, device)

    def step(self, start: int, stop: int, selected: torch.Tensor) -> None:
        own = self.tokens[start:stop]
        self.recorder.begin_step(own, own, own)
        for layer in range(3):
            self.recorder.observe(layer, selected.roll(layer, 0))
        self.recorder.end_step()

    def response(self, start: int, stop: int) -> dict[str, str]:
        """From the scheduler's report of a request's end to the fields of its response."""
        request, ticket = self.recorder.destinations.admit("", {"dsa_recording_start": start}, stop)
        assert request is not None and ticket is not None  # noqa: PT018
        self.recorder.finish(request, range(start, stop), self.tokens[start:stop])
        return ticket.redeem().as_json()


def turn_rows(history: int, device: torch.device, runs: int) -> Iterator[Row]:
    """The same rows of a turn, from a recorder that has only them, and one that has the history."""
    engine, stop = Engine(history + _TURN, device), history + _TURN
    engine.step(history, stop, spread_indices(torch.full((_TURN,), history, device=device)))
    for before in (0, history):
        for first in range(0, before, _CHUNK):
            lengths = engine.tokens[first : min(first + _CHUNK, before)] + 1
            engine.step(first, first + len(lengths), spread_indices(lengths))
            engine.response(first, first)  # so that the writer process keeps up
        recording = read_recording(engine.response(history, stop))
        yield {
            "earlier tokens": before,
            "its rows, bytes": recording.nbytes,
            "to_bytes": len(recording.to_bytes()),
            "ms": median_ms(lambda: engine.response(history, stop), runs),
        }
    engine.recorder.close()


def step_rows(device: torch.device, runs: int) -> Iterator[Row]:
    """What the recorder adds to a decode step of three layers, which are a CUDA graph."""
    engine = Engine(2**15, device)
    recorder = engine.recorder
    for rows in (1, 16):
        own = engine.tokens[-rows:]
        selected = spread_indices(own + 1)
        with torch.cuda.graph(layers := torch.cuda.CUDAGraph()):
            for layer in range(3):
                recorder.observe(layer, selected)

        host, gpu = [], []
        for _ in range(50 * runs):
            events = [torch.cuda.Event(enable_timing=True) for _ in range(2)]
            torch.cuda._sleep(1_000_000)  # so that the GPU does not wait for the host's launches
            events[0].record()
            began = time.perf_counter()
            recorder.begin_step(own, own, own)
            before = time.perf_counter()
            layers.replay()
            after = time.perf_counter()
            recorder.end_step()
            host.append(time.perf_counter() - began - (after - before))
            events[1].record()
            events[1].synchronize()
            gpu.append(events[0].elapsed_time(events[1]) / 1e3)
        times = {"host, us": host, "GPU, us": gpu}
        yield {
            "rows": rows,
            **{name: statistics.median(each) * 1e6 for name, each in times.items()},
        }
    recorder.close()


def part_rows(tokens: int, runs: int) -> Iterator[Row]:
    """20 layers that all differ. To be made quickly, each repeats a run of 256 rows."""
    lengths = torch.full((256,), tokens // 2)
    runs_of_rows = (PackedLayer.pack(spread_indices(lengths)) for _ in range(20))
    layers = (PackedLayer.join([rows] * (tokens // 256)) for rows in runs_of_rows)
    whole = Recording.from_contents(PackedIndices.of(layers), torch.arange(tokens))
    halves = whole[: tokens // 2 + 7], whole[tokens // 2 :]
    data = torch.ones(whole.nbytes, dtype=torch.uint8)
    copy = median_ms(data.clone, runs)
    calls: dict[str, Callable[[], object]] = {
        "slice [1:-1]": lambda: whole[1:-1],
        "join two halves": lambda: Recording.join(halves),
    }
    for name, call in calls.items():
        ms = median_ms(call, runs)
        yield {"": name, "MB": whole.nbytes / 1e6, "ms": ms, "times a copy": f"{ms / copy:.2f}"}


def folder_rows(runs: int) -> Iterator[Row]:
    recording = Recording(torch.zeros(1, 1, 1, dtype=torch.int32)).packed()
    with tempfile.TemporaryDirectory() as folder:
        for files in (0, 100_000):
            for number in range(files):
                Path(folder, f"{number}.safetensors").touch()
            yield {"files": files, "ms": median_ms(lambda: recording.save(f"{folder}/r"), runs)}


def server_rows(url: str, history: int, new: int, runs: int) -> Iterator[Row]:
    """A turn whose history the server's prefix cache has, asking and not asking in turn.

    The server generates `new` of the turn's tokens, and the others end its prompt.
    """
    with urllib.request.urlopen(f"{url}/v1/models") as answer:
        model = json.load(answer)["data"][0]
    field = "vllm_xargs" if model["owned_by"] == "vllm" else "custom_params"
    body = {"model": model["id"], "prompt": torch.randint(2, 64, (history,)).tolist()}
    body |= {"max_tokens": new, "temperature": 0, "ignore_eos": True}

    def post(extra: dict[str, object]) -> tuple[float, float]:
        """The ms until the response's last byte, and then those of reading its recording."""
        data, headers = json.dumps(body | extra).encode(), {"Content-Type": "application/json"}
        request = urllib.request.Request(f"{url}/v1/completions", data, headers)
        began = time.perf_counter()
        with urllib.request.urlopen(request) as answer:
            text = answer.read()
        received = time.perf_counter()
        if extra and read_recording(json.loads(text)).shape[0] != max(_TURN, new):
            raise SystemExit("the recording lacks some of the turn's tokens")
        return (received - began) * 1e3, (time.perf_counter() - received) * 1e3

    asking: dict[str, object] = {field: {"dsa_recording_start": history - 1 - max(_TURN - new, 0)}}
    rounds = [(post({})[0], *post(asking)) for _ in range(1 + runs)]
    medians = map(statistics.median, zip(*rounds[1:], strict=True))
    yield dict(zip(("without, ms", "with its recording", "read_recording"), medians, strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--only", nargs="+", choices=_PARTS, default=_PARTS)
    parser.add_argument("--url", help="instead, time a live server that has DSA_RUNTIME_RECORD=1")
    parser.add_argument("--history", type=int, default=100_000, help="tokens before a turn")
    parser.add_argument("--new", type=int, default=_TURN, help="tokens that the server generates")
    parser.add_argument("--runs", type=int, default=9, help="each time is their median")
    arguments = parser.parse_args()
    history, runs = arguments.history, arguments.runs
    device = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
    torch.manual_seed(0)
    if arguments.url:
        rows = server_rows(arguments.url, history, arguments.new, runs)
        print_table(f"A turn after {history} tokens, with {arguments.new} generated", list(rows))
        return
    if "turn" in arguments.only:
        title = f"A turn of {_TURN} tokens and three layers, from its end to its response's fields"
        print_table(title, list(turn_rows(history, device, runs)))
    if "step" in arguments.only and device.type == "cuda":
        print_table("The recorder's part of a decode step", list(step_rows(device, runs)))
    if "parts" in arguments.only:
        print_table("32K tokens and 20 layers", list(part_rows(2**15, runs)))
    if "folder" in arguments.only:
        print_table("A save, by the files in its folder", list(folder_rows(runs)))


if __name__ == "__main__":
    main()
