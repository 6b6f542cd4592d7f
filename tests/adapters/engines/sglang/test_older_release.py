"""What every SGLang in the table must give: our top-k, a true report, and counted steps.

This file needs nothing but the top-k, so `make test-engines` also runs it on the older release.
"""

from types import SimpleNamespace
from unittest import mock

import torch

from tests.adapters.engines.batches import K, bare
from tests.adapters.engines.sglang.test_topk import transform
from tests.adapters.sglang_steps import step


def test_the_top_k_is_ours_under_strict(sglang, load_sglang_plugins, counted, monkeypatch, caplog):
    from sglang.srt.layers.attention.dsa.dsa_indexer import Indexer
    from sglang.srt.layers.attention.dsa_backend import DeepseekSparseAttnBackend
    from sglang.srt.model_executor.model_runner import ModelRunner
    from sglang.srt.runtime_context import get_context, get_parallel

    case = step("decode-paged", K)
    for name in ("alloc_memory_pool", "init_attention_backends"):
        monkeypatch.setattr(ModelRunner, name, lambda self: None)
    monkeypatch.setattr(ModelRunner, "forward", lambda self, forward_batch: transform(sglang, case))
    load_sglang_plugins(plugin="strict", scorer="engine")
    backend = object.__new__(DeepseekSparseAttnBackend)
    backend.token_to_kv_pool = None
    layer = bare(Indexer, layer_id=0, n_heads=32, head_dim=128)
    runner = mock.Mock(model=layer, attn_backend=backend, device="cpu", is_draft_worker=False)
    runner.model_config.hf_text_config = SimpleNamespace(index_topk=K, to_dict=dict)
    batch = mock.Mock(input_ids=case.mapped[:, 0], seq_lens_cpu=case.call["lengths"])
    batch.forward_mode.is_idle = bool
    group = SimpleNamespace(world_size=1)
    with get_context().override_server_args(device="cpu"):
        with get_parallel().override(attn_tp_group=group, attn_dcp_size=1):
            ModelRunner.alloc_memory_pool(runner)
            ModelRunner.init_attention_backends(runner)
        assert torch.equal(ModelRunner.forward(runner, batch), case.mapped)
    assert "Indexer in 1 layer: the engine scores and we select" in caplog.text
    assert counted("steps") == {"selected": 1}
