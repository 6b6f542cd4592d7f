"""What recording adds to an engine's step, and how fast its writer process is. No engine runs."""

import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch

from bench.collectives.table import Row
from bench.training.sizes import GLM_LAYERS, GLM_REUSE, GLM_TOKENS, K, spread_indices
from dsa_runtime.adapters.recording import wait_for_recording
from dsa_runtime.adapters.recording.engine_recorder import EngineRecorder
from dsa_runtime.adapters.recording.requests import RecordedRequest
from dsa_runtime.config.plugin import PluginConfig
from dsa_runtime.models.families.registry import describe

_SIZES = {
    "index_n_heads": 32,
    "index_head_dim": 128,
    "index_topk": K,
    "num_hidden_layers": GLM_LAYERS,
}
_PATTERN = "".join("S" if GLM_REUSE.reuses(layer) else "F" for layer in range(GLM_LAYERS))
_MODEL = describe({"model_type": "glm_moe_dsa", "index_topk_pattern": _PATTERN, **_SIZES})
_SELECTING = sorted({GLM_REUSE.source(layer) for layer in range(GLM_LAYERS)})
_CHUNK = 8192


class _Steps:
    """Steps of one sequence, whose token `n` is in slot `n`. On a GPU, the layers are a graph."""

    def __init__(self, recorder: EngineRecorder, rows: int, device: torch.device) -> None:
        self._recorder, self._device = recorder, device
        self.positions = torch.zeros(rows, dtype=torch.int64, device=device)
        self.selected = torch.zeros(rows, K, dtype=torch.int32, device=device)
        self._layers: Callable[[], None] = self._observe
        if device.type == "cuda":
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                self._observe()
            self._layers = graph.replay

    def move_to(self, first: int) -> None:
        torch.arange(first, first + len(self.positions), out=self.positions)
        self.selected.copy_(spread_indices(self.positions + 1))

    def timed(self) -> tuple[float, float]:
        """Seconds on the host outside the layers, and until all is done."""
        self._settle()
        began = time.perf_counter()
        self._recorder.begin_step(self.positions, self.positions, self.positions)
        before = time.perf_counter()
        self._layers()
        after = time.perf_counter()
        self._recorder.end_step()
        host = time.perf_counter() - began - (after - before)
        self._settle()
        return host, time.perf_counter() - began

    def _observe(self) -> None:
        for layer in _SELECTING:
            self._recorder.observe(layer, self.selected)

    def _settle(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)


def recording_rows(tokens: int, device: torch.device, runs: int) -> tuple[list[Row], list[Row]]:
    """Steps at the end of the longest context; then a whole request of `tokens` tokens."""
    chunk = min(_CHUNK, tokens)
    with tempfile.TemporaryDirectory() as folder:
        config = PluginConfig(record_dir=Path(folder))
        recorder = EngineRecorder(config, _MODEL, chunk, GLM_TOKENS, device)
        try:
            steps = [_step_row(recorder, folder, rows, device, runs) for rows in (1, 64, chunk)]
            return steps, [_request_row(recorder, folder, tokens // chunk, chunk, device)]
        finally:
            recorder.close()


def _step_row(
    recorder: EngineRecorder, folder: str, rows: int, device: torch.device, runs: int
) -> Row:
    steps, times = _Steps(recorder, rows, device), []
    steps.move_to(GLM_TOKENS - rows)
    for _ in range(1 + runs * (1 if rows > 64 else 10)):
        times.append(steps.timed())
        stored = _until_stored(recorder, folder)
    host, whole = (statistics.median(each) * 1e6 for each in zip(*times[1:], strict=True))
    row: Row = {"rows": rows, "host, us": host, "with the layers, us": whole}
    return row | {"writer, tokens/s": rows / stored if rows > 64 else ""}


def _request_row(
    recorder: EngineRecorder, folder: str, chunks: int, chunk: int, device: torch.device
) -> Row:
    steps, tokens = _Steps(recorder, chunk, device), chunks * chunk
    for first in range(0, tokens, chunk):
        steps.move_to(first)
        steps.timed()
        _until_stored(recorder, folder)
    began = time.perf_counter()
    recorder.finish(
        RecordedRequest("request", "key", True, None), range(tokens), torch.arange(tokens)
    )
    recording = wait_for_recording(folder, "request", 600)
    seconds = time.perf_counter() - began
    if not torch.equal(recording.rows(GLM_LAYERS - 1, tokens - chunk), steps.selected.cpu()):
        raise SystemExit("the recording differs from the selection")
    return {"tokens": tokens, "MB": recording.nbytes / 1e6, "saved and loaded, s": seconds}


def _until_stored(recorder: EngineRecorder, folder: str) -> float:
    """The writer takes messages in order, so an empty request's file shows that it is idle."""
    began, path = time.perf_counter(), Path(folder, "empty.safetensors")
    recorder.finish(RecordedRequest("empty", "key", True, None), [], torch.arange(0))
    while not path.exists():
        time.sleep(0.001)
    path.unlink()
    return time.perf_counter() - began
