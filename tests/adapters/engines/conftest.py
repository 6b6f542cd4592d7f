import importlib
from collections import defaultdict

import pytest

from tests.adapters.engines.installed import (
    advertise_entry_points,
    let_torchvision_import,
    skip_without,
)


@pytest.fixture
def installed(tmp_path, monkeypatch):
    let_torchvision_import()
    monkeypatch.syspath_prepend(advertise_entry_points(tmp_path))
    monkeypatch.setenv("DSA_RUNTIME_PLUGIN", "1")


@pytest.fixture
def sglang(installed, monkeypatch):
    """SGLang's top-k module, which is put back as it was afterwards."""
    skip_without("sglang")
    module = importlib.import_module("sglang.srt.layers.attention.dsa.dsa_topk_backend")
    from sglang.srt import plugins

    monkeypatch.setattr(plugins, "_plugins_loaded", False)
    monkeypatch.setattr(plugins.HookRegistry, "_hooks", defaultdict(list))
    monkeypatch.setattr(plugins.HookRegistry, "_patched", set())
    for name in ("topk_func", "topk_transform", "resolve"):
        monkeypatch.setattr(module.DSATopKBackend, name, vars(module.DSATopKBackend)[name])
    return module


@pytest.fixture
def load_sglang_plugins(sglang):
    from sglang.srt.plugins import load_plugins

    return load_plugins
