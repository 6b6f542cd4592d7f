"""Our counters on each engine's real HTTP server, whose workers are other processes."""

import importlib.util
import time

import pytest

from dsa_runtime.adapters.recording import wait_for_recording
from tests.adapters.recording.exact_model import prompt
from tests.adapters.recording.launching import SECONDS
from tests.adapters.recording.test_servers import serving

pytestmark = [pytest.mark.timeout(SECONDS + 60), pytest.mark.xdist_group("engine servers")]
SETTINGS = {"sglang": {"enable_metrics": True}, "vllm": {}}


def counters(server):
    """Our counters by name and outcome, and whether the engine's own are there too."""
    from prometheus_client.parser import text_string_to_metric_families

    with server.open("/metrics") as response:
        families = text_string_to_metric_families(response.read().decode())
    samples = [each for family in families for each in family.samples]
    assert any(each.name.startswith(f"{server.engine}:") for each in samples)
    ours = [each for each in samples if each.name.startswith("dsa_runtime_")]
    assert all(each.labels["rank"] == "0" for each in ours if "recordings" not in each.name)
    return {(each.name.split("_")[2], each.labels["outcome"]): each.value for each in ours}


@pytest.mark.parametrize("engine", SETTINGS)
def test_a_request_shows_on_the_engines_metrics(engine, device, tmp_path):
    if importlib.util.find_spec("watchfiles") is None:
        pytest.skip("needs the engines' servers: make test-rollouts")
    with serving(engine, str(device), tmp_path, SETTINGS[engine]) as server:
        before = counters(server)
        response = server.post("completions", prompt=prompt(0, 150), max_tokens=6, ignore_eos=True)
        wait_for_recording(server.folder, server.completion_id(response))
        made = "recordings", "made"
        while (after := counters(server)).get(made, 0) == before.get(made, 0):
            time.sleep(0.1)  # the writer counts a file after it has appeared
    print(before, after)
    added = {key: value - before.get(key, 0) for key, value in after.items()}
    # Two chunks of prefill and five decode steps. An engine may run one more step ahead.
    assert added["steps", "scored"] in (7, 8, 9)
    assert added["rows", "scored"] - added["steps", "scored"] == 150 - 2
    assert after["steps", "engine"] == after["steps", "selected"] == 0
    assert added[made] == 1
