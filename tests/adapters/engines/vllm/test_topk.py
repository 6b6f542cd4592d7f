"""The plug-in against vLLM's real `SparseIndexerTopk`, on the CPU."""

import pytest
import torch

from dsa_runtime import DSAError
from dsa_runtime.reference import reference_topk
from tests.adapters.engines.installed import load_vllm_plugins_again as load_plugins
from tests.selection_checks import ints
from tests.topk.backend_checks import assert_same_sets, tie_free

K = 40


@pytest.fixture
def selector(load_vllm_plugins):
    """vLLM's selector with its own torch path."""
    from vllm.model_executor.layers.indexer_topk import SparseIndexerTopk

    return SparseIndexerTopk("torch")


def buffer(rows):
    """As vLLM's: wider than k, and holding an earlier step's indices."""
    return torch.full((rows, K + 8), 7, dtype=torch.int32)


@pytest.mark.parametrize(
    ("seq_lens", "next_n", "lengths"),
    [
        ([[300], [41], [3], [-1]], 1, [300, 41, 3, -1]),
        ([[300], [1], [0]], 2, [299, 300, 0, 1, 0, 0]),
        ([[200, 300], [39, 40]], 2, [200, 300, 39, 40]),
    ],
)
def test_decode_selects_what_vllm_does(selector, caplog, seq_lens, next_n, lengths):
    logits, theirs, ours = tie_free(len(lengths), 300), buffer(len(lengths)), buffer(len(lengths))
    selector(logits, ints(*seq_lens), next_n, theirs[:, :K], K, 300)
    load_plugins()
    load_plugins()
    assert caplog.text.count("loaded. Each process") == 1
    selector(logits, ints(*seq_lens), next_n, ours[:, :K], K, 300)
    assert torch.equal(ours[:, :K], reference_topk(logits, lengths, K))
    assert_same_sets(ours, theirs)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("starts", [None, ints(0, 3, 90, 200)])
def test_prefill_counts_from_each_rows_start(selector, starts, dtype):
    load_plugins()
    logits, ends, out = tie_free(4, 300).to(dtype), ints(5, 290, 90, 300), buffer(4)
    selector.forward_prefill(logits, starts, ends, out[:, :K], K)
    lengths = ends if starts is None else ends - starts
    assert torch.equal(out[:, :K], reference_topk(logits, lengths, K, starts))
    assert out[:, K:].eq(7).all()


def test_bf16_scores_reach_us_without_a_float32_copy(selector):
    from vllm.model_executor.layers import sparse_attn_indexer as module

    load_plugins()
    logits, ends, out = tie_free(4, 300).bfloat16(), ints(5, 290, 90, 300), buffer(4)
    assert selector.takes_bf16_logits(logits, K, 4)
    assert selector.prefill_takes_bf16_logits(logits, K, 1)
    assert not selector.prefill_takes_bf16_logits(logits, K, 2), "its merge reads float32"
    module.deep_select_topk(logits, K, end=ends, output_idx=out[:, :K], mask_out_of_range=True)
    assert torch.equal(out[:, :K], reference_topk(logits, ends, K))


@pytest.mark.parametrize("switch", ["0", "1", "strict"])
def test_the_fused_prefill_is_closed_only_if_every_selection_must_be_ours(
    load_vllm_plugins, monkeypatch, switch
):
    from vllm.model_executor.kernels.attention.dsa import fused_mqa_topk
    from vllm.model_executor.layers import sparse_attn_indexer as module

    monkeypatch.setattr(fused_mqa_topk, "fused_mqa_topk_available", lambda: True)  # as on SM100
    load_vllm_plugins(plugin=switch)
    layer = {"query_shape": (32, 128), "topk": 2048, "fp4_cache": False, "full_context": True}
    assert module.use_fused_mqa_topk(**layer) == (switch != "strict")


@pytest.mark.parametrize("switch", ["1", "strict"])
def test_a_top_k_that_does_not_fit_is_left_alone_and_stops_only_strict(
    selector, monkeypatch, caplog, switch
):
    stock = type(selector).forward
    monkeypatch.setattr(type(selector), "forward_prefill", lambda self, logits, windows, out: None)
    monkeypatch.setenv("DSA_RUNTIME_PLUGIN", switch)
    if switch == "strict":
        with pytest.raises(DSAError, match=r"cannot attach to vllm.*forward_prefill takes"):
            load_plugins()
    else:
        load_plugins()
    assert "vLLM scores and selects, because" in caplog.text
    assert type(selector).forward is stock
