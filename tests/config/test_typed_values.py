"""Folders, URLs and recordings as people type, paste and save them."""

import base64
from pathlib import Path

import pytest
import torch

from dsa_comm import SetupError
from dsa_launch.repeat.server import CompletionServer
from dsa_runtime import Client, DSAError, Recording
from dsa_runtime.adapters.recording.responses import read_recording
from dsa_runtime.config.plugin import PluginConfig


@pytest.mark.parametrize("variable", ["DSA_RUNTIME_CACHE_DIR", "DSA_RUNTIME_RECORD_DIR"])
def test_a_folder_loses_its_line_end_and_is_refused_in_quotes(variable, monkeypatch):
    monkeypatch.setenv("DSA_RUNTIME_PLUGIN", "1")
    monkeypatch.setenv(variable, "/data/Ann's run \r")
    config = PluginConfig.from_environment()
    found = config.kernels.cache_dir if "CACHE" in variable else config.record_dir
    assert found == Path("/data/Ann's run")
    for quoted in ('"/data/run"', "'/data/run'"):
        monkeypatch.setenv(variable, quoted)
        with pytest.raises(DSAError, match=f"{variable} must be a path without quotes"):
            PluginConfig.from_environment()


@pytest.mark.parametrize("url", ["8000", "8000/v1", "http:/localhost:8000", "HTTPS//localhost"])
def test_a_port_or_a_mistyped_scheme_is_not_taken_for_the_host(url):
    """Neither constructor sends anything."""
    with pytest.raises(SetupError, match="must look like http://"):
        CompletionServer(url, "", 1, 1)
    with pytest.raises(DSAError, match="must look like http://"):
        Client(url)


@pytest.mark.parametrize("host", ["127.0.0.1", "127.0.0.1:8000", "http:8000", "httpd/llm", "[::1]"])
def test_a_host_needs_no_scheme(host):
    assert CompletionServer(f" {host}\r\n", "", 1, 1).url == f"http://{host}/v1"


def test_base64_may_have_line_ends_and_other_bytes_are_shown():
    recording = Recording(torch.zeros(3, 1, 1, dtype=torch.int32))
    text = base64.encodebytes(recording.to_bytes()).decode().replace("\n", "\r\n")
    assert read_recording({"dsa_recording": text}).compare(recording) is None
    with pytest.raises(DSAError, match="no base64"):
        read_recording({"dsa_recording": f'"{text}"'})
    with pytest.raises(DSAError, match="starts with b'version '"):  # a Git LFS pointer
        Recording.from_bytes(b"version https://git-lfs.github.com/spec/v1")
