"""`python -m dsa_launch repeat` against each engine's real HTTP server, on the CPU.

The model computes in integers, so its answers cannot depend on the batch.
"""

import time

import pytest

from dsa_launch.__main__ import main
from tests.adapters.recording.launching import SECONDS, launched
from tests.adapters.recording.test_servers import Server, write_tokenizer
from tests.service.job import free_port

pytestmark = [pytest.mark.timeout(SECONDS + 60), pytest.mark.xdist_group("engine servers")]
REPORT_HITS = {"sglang": "enable_cache_report", "vllm": "enable_prompt_tokens_details"}


@pytest.mark.parametrize("engine", REPORT_HITS)
def test_a_real_server_understands_every_request(engine, tmp_path, capsys):
    server = Server(engine, free_port(), None)
    write_tokenizer(tmp_path / "model")
    settings = {"port": server.port, "skip_tokenizer_init": False, "api_key": "secret"}
    with launched(tmp_path, "cpu", engine, "serve", settings | {REPORT_HITS[engine]: True}) as job:
        while not server.is_ready():
            assert job.poll() is None
            time.sleep(1)
        command = ["repeat", f"127.0.0.1:{server.port}", "--max-tokens", "8", "--load", "4"]
        assert main([*command, "--api-key", "wrong"]) == 2
        assert main([*command, "--api-key", "secret"]) == 2  # longer than the model's context
        assert main([*command, "--api-key", "secret", "--prompt-tokens", "150"]) == 0
    table, log = capsys.readouterr()
    print(table, log)
    assert "refused the API key" in log
    assert "answered 400" in log
    (hit,) = (line for line in table.splitlines() if "cached" in line)
    assert "after a prefix hit" in hit
    assert "128 tokens cached" in hit
