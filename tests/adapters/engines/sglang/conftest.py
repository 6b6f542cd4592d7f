import pytest

LAYER_CLASS = "sglang.srt.layers.attention.dsa.dsa_indexer.Indexer"


@pytest.fixture
def native(load_sglang_plugins, monkeypatch):
    """Loads the plug-in, and returns its `EngineIndexers`, if it has one."""
    from sglang.srt.layers.attention.dsa import dsa_indexer, utils
    from sglang.srt.plugins import HookRegistry

    monkeypatch.setenv("DSA_RUNTIME_SCORER", "native")
    # Where SGLang scores, it does so with its own plain PyTorch.
    for kind in ("", "paged_"):
        scorer = getattr(utils, f"_fp8_{kind}mqa_logits_torch")
        monkeypatch.setattr(dsa_indexer, f"resolve_fp8_{kind}mqa_logits_fn", lambda f=scorer: f)

    def load(**variables):
        for name, value in variables.items():
            monkeypatch.setenv(f"DSA_RUNTIME_{name.upper()}", value)
        load_sglang_plugins()
        hooks = HookRegistry._hooks.get(f"{LAYER_CLASS}._get_topk_paged")
        return hooks and hooks[0][1].__self__._indexers

    return load
