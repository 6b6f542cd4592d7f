import pytest
import torch


@pytest.fixture
def native(load_sglang_plugins, monkeypatch):
    """As `load_sglang_plugins`. Where SGLang scores, it uses its own plain PyTorch scorers."""
    from sglang.srt.layers.attention.dsa import dsa_indexer, utils

    for kind in ("", "paged_"):
        scorer = getattr(utils, f"_fp8_{kind}mqa_logits_torch")
        monkeypatch.setattr(dsa_indexer, f"resolve_fp8_{kind}mqa_logits_fn", lambda f=scorer: f)
    return load_sglang_plugins


@pytest.fixture
def stock_topk(sglang, monkeypatch):
    """SGLang's own top-k without a GPU: its plain PyTorch one, in place of its CUDA kernels."""
    if torch.cuda.is_available():
        return

    def slots(logits, lengths, topk, attn_metadata, row_starts=None, row_to_batch=None):
        found = sglang._topk_unfused(logits, lengths, topk, row_starts)
        table = attn_metadata.page_table_1
        table = table if row_to_batch is None else table[row_to_batch]
        return table.gather(1, found.clamp(min=0).long()).masked_fill(found < 0, -1)

    monkeypatch.setattr(sglang, "_topk_transform_v2_paged", slots)
    monkeypatch.setattr(sglang, "_topk_transform_v2_packed", slots)
