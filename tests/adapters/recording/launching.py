"""Starting `whole_sglang` and `whole_vllm` as a user starts an engine that records."""

import contextlib
import importlib.util
import json
import os
import signal
import subprocess
import sys

import pytest

from tests.adapters.engines.installed import advertise_entry_points
from tests.adapters.recording.exact_model import write_config
from tests.service.job import free_port

SECONDS = 1200
DRAFTS = {
    "sglang": {
        "speculative_algorithm": "NGRAM",
        "speculative_num_draft_tokens": 3,
        "speculative_ngram_max_bfs_breadth": 1,
    },
    "vllm": {
        "speculative_config": {
            "method": "ngram_gpu",
            "num_speculative_tokens": 2,
            "prompt_lookup_max": 3,
        }
    },
}


@contextlib.contextmanager
def launched(folder, device, engine, action, settings, ranks=1):
    """Rank 0's process. The model and the recordings are in `folder`."""
    if importlib.util.find_spec(engine) is None:
        pytest.skip(f"needs {engine}: make test-rollouts")
    model, port = write_config(folder / "model"), free_port()
    variables = {
        "PYTHONPATH": os.pathsep.join([*sys.path, advertise_entry_points(folder)]),
        "DSA_RUNTIME_PLUGIN": "strict",
        "DSA_RUNTIME_SCORER": "native",
        "DSA_RUNTIME_RECORD_DIR": str(folder / "recordings"),
    } | ({"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {})
    script = [sys.executable, "-m", f"tests.adapters.recording.whole_{engine}", action, model]
    with contextlib.ExitStack() as stack:
        for rank in reversed(range(ranks)):
            own, more = _as_a_node(engine, rank, port) if ranks > 1 else ({}, {})
            command = [*script, json.dumps(settings | own)]
            process = stack.enter_context(_running(command, variables | more))
        yield process


def _as_a_node(engine, rank, port):
    """Settings and variables for one of two ranks. As nodes of their own, they can share a GPU."""
    variables = {"NCCL_HOSTID": f"rank{rank}", "GLOO_SOCKET_IFNAME": "lo", "RANK": str(rank)}
    if engine == "sglang":
        node = {"nnodes": 2, "node_rank": rank, "dist_init_addr": f"127.0.0.1:{port}"}
        return node | {"tp_size": 2, "port": free_port()}, variables
    variables |= {"LOCAL_RANK": "0", "WORLD_SIZE": "2"}
    variables |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    launcher = {"distributed_executor_backend": "external_launcher"}
    return launcher | {"tensor_parallel_size": 2}, variables


@contextlib.contextmanager
def _running(command, variables):
    with subprocess.Popen(command, env=os.environ | variables, start_new_session=True) as process:
        try:
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
