from unittest import mock

import pytest

from dsa_runtime.adapters.vllm.indexer import VllmIndexer


@pytest.fixture
def native(load_vllm_plugins, monkeypatch):
    """Loads the plug-in, and returns its `EngineIndexers`."""
    monkeypatch.setenv("DSA_RUNTIME_SCORER", "native")

    def load(**variables):
        for name, value in variables.items():
            monkeypatch.setenv(f"DSA_RUNTIME_{name.upper()}", value)
        with mock.patch.object(VllmIndexer, "__init__", autospec=True, wraps=None) as made:
            made.side_effect = construct
            load_vllm_plugins()
        return made.call_args.args[1]

    construct = VllmIndexer.__init__
    return load


@pytest.fixture
def loading(native, monkeypatch):
    from vllm.v1.worker.gpu_worker import Worker

    monkeypatch.setattr(Worker, "load_model", lambda self: None)
    return native
