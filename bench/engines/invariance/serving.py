"""An engine's HTTP server, stock or in its deterministic mode, and how long its steps take."""

import contextlib
import json
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import urllib3

from bench.engines.invariance.cases import CACHE_TOKENS, CHUNK, CONTEXT, LENGTHS
from bench.engines.invariance.running import VARIABLES
from bench.engines.launching import free_ports, launch_ranks
from bench.engines.tiny_model import LAYER_TOKEN_BYTES, prompt

# With fewer layers, a decode step would wait for the host and hide the kernels' times.
LAYERS, SEQUENCES = 12, [1, 16, 128]
# A decode prompt ends one token into a page, so a second call prefills only that token.
_SHARED_TOKENS, _OWN_TOKENS, _FEW_STEPS, _MANY_STEPS = 2048, 257, 4, 100
_STOCK_VARIABLES = {
    "DSA_RUNTIME_PLUGIN": "0",
    "VLLM_BATCH_INVARIANT": "0",
    "SGLANG_DSA_PREFILL_DENSE_ATTN_KV_LEN_THRESHOLD": "0",
}


class Server:
    def __init__(self, process: subprocess.Popen[bytes], port: int) -> None:
        self._process, self._seed, self.url = process, 1000, f"http://127.0.0.1:{port}"

    def wait_until_ready(self) -> None:
        while self._process.poll() is None:
            with contextlib.suppress(urllib3.exceptions.HTTPError):
                if urllib3.request("GET", f"{self.url}/v1/models", retries=False).status == 200:
                    return
            time.sleep(0.5)
        raise RuntimeError("the server has ended; see its output")

    def prefill_seconds(self) -> float:
        """For a long prompt that the prefix cache has not seen."""
        self._seed += 1
        return self._seconds([prompt(self._seed, max(LENGTHS))], 1)

    def decode_seconds(self, sequences: int) -> tuple[float, float]:
        """For few steps, and for many. After the first call, the prompts are in the cache."""
        prompts = [prompt(0, _SHARED_TOKENS) + prompt(n + 1, _OWN_TOKENS) for n in range(sequences)]
        return self._seconds(prompts, _FEW_STEPS), self._seconds(prompts, _MANY_STEPS)

    def milliseconds(self, repeats: int) -> dict[str, float]:
        """The least time of a prefill, and of one decode step. Call it once before, to warm up."""
        times = {"prefill": min(self.prefill_seconds() for _ in range(repeats))}
        for count in SEQUENCES:
            samples = [self.decode_seconds(count) for _ in range(repeats)]
            few, many = map(min, zip(*samples, strict=True))
            times[f"decode {count}"] = (many - few) / (_MANY_STEPS - _FEW_STEPS)
        return {name: 1e3 * seconds for name, seconds in times.items()}

    def _seconds(self, prompts: list[list[int]], new: int) -> float:
        request = {"model": "random", "prompt": prompts, "max_tokens": new, "ignore_eos": True}
        body, headers = (
            json.dumps(request | {"temperature": 0}),
            {"Content-Type": "application/json"},
        )
        start, url = time.perf_counter(), f"{self.url}/v1/completions"
        response = urllib3.request("POST", url, body=body, headers=headers, timeout=600)
        if response.status != 200:
            raise RuntimeError(f"the server answered {response.status}: {response.data[:400]!r}")
        return time.perf_counter() - start


@contextlib.contextmanager
def serving(engine: str, model: Path, cache: str, stock: bool) -> Iterator[Server]:
    """A stock server is told to attend sparsely with FlashMLA, so that it needs no other kernel."""
    port = free_ports()
    flags = {"host": "127.0.0.1", "port": port, "served_model_name": "random"}
    flags |= (_sglang_flags if engine == "sglang" else _vllm_flags)(str(model), cache, stock)
    variables = VARIABLES | (_STOCK_VARIABLES if stock else {})
    arguments = "-m", f"{__package__}.server", engine
    with (
        tempfile.TemporaryDirectory() as folder,
        launch_ranks(engine, arguments, flags, variables, Path(folder)) as (process,),
    ):
        yield Server(process, port)


def _sglang_flags(model: str, cache: str, stock: bool) -> dict[str, Any]:
    flags = {
        "model_path": model,
        "kv_cache_dtype": "fp8_e4m3" if cache == "fp8" else "auto",
        "context_length": CONTEXT,
        "max_total_tokens": CACHE_TOKENS,
        "mem_fraction_static": 0.85,
        "max_running_requests": max(SEQUENCES),
        "chunked_prefill_size": CHUNK,
        "cuda_graph_bs_decode": SEQUENCES,
        "cuda_graph_bs_prefill": [512],
        "sampling_backend": "pytorch",
        "grammar_backend": "none",
        "enable_cache_report": True,
        "skip_server_warmup": True,
    }
    if stock:
        return flags | ({} if cache == "fp8" else {"dsa_decode_backend": "flashmla_sparse"})
    return flags | {"enable_deterministic_inference": True}


def _vllm_flags(model: str, cache: str, stock: bool) -> dict[str, Any]:
    sparse = {"backend": "FLASHMLA_SPARSE", "sparse_mla_force_mqa": True}
    return {
        "model": model,
        "tokenizer_mode": "hf",
        "kv_cache_dtype": "fp8" if cache == "fp8" else "auto",
        "max_model_len": CONTEXT,
        "kv_cache_memory_bytes": CACHE_TOKENS * LAYERS * LAYER_TOKEN_BYTES,
        "gpu_memory_utilization": 0.05,
        "max_num_seqs": max(SEQUENCES),
        "max_num_batched_tokens": CHUNK,
        "cudagraph_capture_sizes": SEQUENCES,
        "enable_prompt_tokens_details": True,
    } | ({"attention_config": json.dumps(sparse)} if stock else {})
