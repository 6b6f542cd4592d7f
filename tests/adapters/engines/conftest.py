import contextlib
import importlib
import pkgutil
import sys
from collections import defaultdict
from unittest import mock

import pytest

from dsa_runtime.adapters.vllm import plugin as vllm_plugin
from tests.adapters.engines.installed import (
    advertise_entry_points,
    let_torchvision_import,
    load_vllm_plugins_again,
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
    from sglang.srt import plugins

    monkeypatch.setattr(plugins, "_plugins_loaded", False)
    monkeypatch.setattr(plugins.HookRegistry, "_hooks", defaultdict(list))
    monkeypatch.setattr(plugins.HookRegistry, "_patched", set())
    for name in ("topk_func", "topk_transform", "resolve"):
        monkeypatch.setattr(module.DSATopKBackend, name, vars(module.DSATopKBackend)[name])
    with restoring_hooks(plugins.HookRegistry):
        yield module


@contextlib.contextmanager
def restoring_hooks(registry):
    """Undo each hook that SGLang applies, also in the modules that it copies the hook to."""
    apply, applied = registry._apply_target, []

    def remember(target, hooks):
        path, _, name = target.rpartition(".")
        owner = pkgutil.resolve_name(path)
        applied.append((owner, name, vars(owner)[name]))
        apply(target, hooks)

    with mock.patch.object(registry, "_apply_target", remember):
        yield
    for owner, name, stock in applied:
        put_back(vars(owner)[name], stock, name, "sglang")
        setattr(owner, name, stock)


def put_back(ours, stock, name, engine):
    for module in [each for key, each in sys.modules.items() if key.startswith(f"{engine}.")]:
        if vars(module).get(name) is ours:
            setattr(module, name, stock)


@pytest.fixture
def load_sglang_plugins(sglang):
    from sglang.srt.plugins import load_plugins

    return load_plugins


@pytest.fixture
def load_vllm_plugins(installed, monkeypatch):
    """All that loading them replaces is put back afterwards."""
    skip_without("vllm")
    from vllm import envs
    from vllm.model_executor.layers import sparse_attn_indexer as module
    from vllm.model_executor.layers.indexer_topk import SparseIndexerTopk
    from vllm.v1.worker.gpu_worker import Worker

    for name in ("forward", "forward_prefill", "prefill_takes_bf16_logits"):
        monkeypatch.setattr(SparseIndexerTopk, name, getattr(SparseIndexerTopk, name))
    monkeypatch.setattr(Worker, "load_model", Worker.load_model)
    monkeypatch.setattr(envs, "environment_variables", dict(envs.environment_variables))
    monkeypatch.setenv("VLLM_PLUGINS", "dsa_runtime")
    stock = module.sparse_attn_indexer
    yield load_vllm_plugins_again
    put_back(module.sparse_attn_indexer, stock, "sparse_attn_indexer", "vllm")
    while vllm_plugin._operators:
        vllm_plugin._operators.pop()._destroy()
