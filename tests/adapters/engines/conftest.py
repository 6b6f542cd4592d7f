import importlib

import pytest

from bench.engines.launching import advertise_entry_points
from dsa_runtime.adapters.engines import metrics
from tests.adapters.engines.installed import (
    let_torchvision_import,
    load_vllm_plugins_again,
    restoring_sglang,
    restoring_vllm,
    skip_without,
)


@pytest.fixture
def installed(tmp_path, monkeypatch):
    """The settings that a user gets from DSA_RUNTIME_PLUGIN=1 on a Hopper GPU."""
    let_torchvision_import()
    monkeypatch.syspath_prepend(advertise_entry_points(tmp_path))
    monkeypatch.setenv("DSA_RUNTIME_PLUGIN", "1")
    monkeypatch.setattr("dsa_runtime.adapters.engines.indexers._is_hopper", lambda device: True)
    monkeypatch.setenv("SGLANG_DSA_TOPK_BROADCAST", "0")  # the plug-in may set it


@pytest.fixture
def untested(monkeypatch):
    """Makes the installed engines look like a release that we have never seen."""
    monkeypatch.setattr("dsa_runtime.adapters.engines.plugin.release_of", lambda _: "99.0")


def loader(load_plugins, made, monkeypatch):
    """Loads the plug-ins with these `DSA_RUNTIME_*` variables, and returns our `Plugin`, if any."""

    def load(**variables):
        for name, value in variables.items():
            monkeypatch.setenv(f"DSA_RUNTIME_{name.upper()}", value)
        load_plugins()
        return made[-1] if made else None

    return load


@pytest.fixture
def sglang(installed):
    """SGLang's top-k module."""
    skip_without("sglang")
    return importlib.import_module("sglang.srt.layers.attention.dsa.dsa_topk_backend")


@pytest.fixture
def load_sglang_plugins(sglang, monkeypatch):
    from sglang.srt.plugins import load_plugins

    with restoring_sglang() as made:
        yield loader(load_plugins, made, monkeypatch)


@pytest.fixture
def load_vllm_plugins(installed, monkeypatch):
    skip_without("vllm")
    monkeypatch.setenv("VLLM_PLUGINS", "dsa_runtime")
    with restoring_vllm() as made:
        yield loader(load_vllm_plugins_again, made, monkeypatch)


@pytest.fixture
def counted(tmp_path, monkeypatch):
    """Reads a counter as an engine's server does: its values above 0, by outcome or comparison."""
    collector = pytest.importorskip("prometheus_client.multiprocess").MultiProcessCollector
    monkeypatch.setenv("PROMETHEUS_MULTIPROC_DIR", str(tmp_path))

    def read(name):
        samples = (each for family in collector(None).collect() for each in family.samples)
        own = (each for each in samples if each.name == f"dsa_runtime_{name}_total" and each.value)
        return {each.labels.get("outcome") or each.labels["against"]: each.value for each in own}

    for each in (metrics.metric, metrics._file):
        each.cache_clear()
    return read
