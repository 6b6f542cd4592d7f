import importlib

import pytest

from bench.engines.launching import advertise_entry_points
from tests.adapters.engines.installed import (
    let_torchvision_import,
    load_vllm_plugins_again,
    restoring_sglang,
    restoring_vllm,
    skip_without,
)


@pytest.fixture
def installed(tmp_path, monkeypatch):
    let_torchvision_import()
    monkeypatch.syspath_prepend(advertise_entry_points(tmp_path))
    monkeypatch.setenv("DSA_RUNTIME_PLUGIN", "1")
    monkeypatch.setenv("SGLANG_DSA_TOPK_BROADCAST", "0")  # the plug-in may set it


@pytest.fixture
def sglang(installed, monkeypatch):
    """SGLang's top-k module, which is put back as it was afterwards."""
    skip_without("sglang")
    module = importlib.import_module("sglang.srt.layers.attention.dsa.dsa_topk_backend")
    for name in ("topk_func", "topk_transform", "resolve"):
        monkeypatch.setattr(module.DSATopKBackend, name, vars(module.DSATopKBackend)[name])
    with restoring_sglang():
        yield module


@pytest.fixture
def load_sglang_plugins(sglang):
    from sglang.srt.plugins import load_plugins

    return load_plugins


@pytest.fixture
def load_vllm_plugins(installed, monkeypatch):
    skip_without("vllm")
    monkeypatch.setenv("VLLM_PLUGINS", "dsa_runtime")
    with restoring_vllm():
        yield load_vllm_plugins_again
