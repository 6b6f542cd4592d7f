"""Mistakes in the client's arguments and the server's flags raise our errors, with their cause."""

import pytest
import torch

from dsa_runtime import Client, DSAError, RuntimeConfig, TopKRuntime
from dsa_runtime.errors import ArgumentError, ConfigError
from tests.service.job import Job, free_port

ONES = torch.ones(1, 4)
UNSENDABLE = {
    "meta": lambda: ONES.to("meta"),
    "sparse": ONES.to_sparse,
    "a list that needs gradients": lambda: [torch.ones(4, requires_grad=True)],
    "beyond any memory": lambda: ONES[:, :1].expand(2**30, 2**24),
}


@pytest.fixture
def unused_url():
    return f"http://127.0.0.1:{free_port()}"


@pytest.mark.parametrize("kind", UNSENDABLE)
def test_a_tensor_that_cannot_be_sent(unused_url, kind):
    with Client(unused_url) as client:
        with pytest.raises(ArgumentError, match="scores"):
            client.topk(UNSENDABLE[kind](), None, 1)
        with pytest.raises(ArgumentError, match="keys"), client.sequence() as sequence:
            sequence.append(UNSENDABLE[kind]())


@pytest.mark.parametrize("key", [b"secret", 7, "two\nlines"])
def test_an_api_key_that_is_no_printable_string(unused_url, key):
    with pytest.raises(ConfigError, match=r"(?i)api.key") as caught:
        Client(unused_url, key)
    assert "secret" not in str(caught.value)


@pytest.mark.parametrize(("path", "timeout"), [("/caf\u00e9", 5), ("/a b", 5), ("", 1e30)])
def test_an_unusual_path_or_timeout_still_reaches_for_the_server(unused_url, path, timeout):
    with pytest.raises(DSAError, match=r"no answer from .*refused"):
        Client(unused_url + path, timeout=timeout).topk(ONES, None, 1)


def test_a_timeout_that_no_clock_can_hold():
    with pytest.raises(ConfigError, match=r"timeout must be .* got 1e\+300"):
        TopKRuntime(RuntimeConfig(device="cpu", timeout=1e300))


def test_a_cache_folder_under_an_unknown_user_is_a_plain_path(monkeypatch):
    monkeypatch.setenv("DSA_RUNTIME_CACHE_DIR", "~no-such-user/kernels")
    assert RuntimeConfig().kernels.cache_dir.name == "kernels"


def test_a_cache_that_does_not_fit_in_memory_is_one_line():
    with Job(None, "--cache-tokens 1073741824", module="tests.service.small_memory") as job:
        assert job.process.wait(100) == 1
        assert "lower --cache-tokens" in job.log
        assert "Traceback" not in job.log
