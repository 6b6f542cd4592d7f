import pytest


@pytest.fixture
def native(load_vllm_plugins, monkeypatch):
    """As `load_vllm_plugins`, with a worker that has no weights to load."""
    from vllm.v1.worker.gpu_worker import Worker

    monkeypatch.setattr(Worker, "load_model", lambda self: None)
    return load_vllm_plugins
