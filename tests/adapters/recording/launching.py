"""Starting `whole_sglang` and `whole_vllm` as a user starts an engine that records."""

import contextlib
import importlib.util

import pytest

from bench.engines.launching import launch_ranks
from tests.adapters.recording.exact_model import write_config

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
def launched(folder, device, engine, action, settings, ranks=1, files=True, script=None):
    """Rank 0's process. The model and the recordings are in `folder`."""
    if importlib.util.find_spec(engine) is None:
        pytest.skip(f"needs {engine}: make test-rollouts")
    variables = {
        "DSA_RUNTIME_PLUGIN": "strict",
        "DSA_RUNTIME_SCORER": "native",
        **(
            {"DSA_RUNTIME_RECORD_DIR": str(folder / "recordings")}
            if files
            else {"DSA_RUNTIME_RECORD": "1"}
        ),
    } | ({"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {})
    module = f"tests.adapters.recording.{script or f'whole_{engine}'}"
    arguments = "-m", module, action, write_config(folder / "model")
    with launch_ranks(engine, arguments, settings, variables, folder, ranks) as processes:
        yield processes[0]
