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
    assert caplog.text.count("dsa-runtime is active in vllm") == 1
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


def test_the_fused_path_is_closed_only_once_switched_on(selector, monkeypatch):
    from vllm import envs

    stock = dict(vars(type(selector)))
    monkeypatch.setenv("DSA_RUNTIME_PLUGIN", "0")
    load_plugins()
    assert envs.VLLM_USE_FUSED_MQA_TOPK
    assert dict(vars(type(selector))) == stock
    monkeypatch.setenv("DSA_RUNTIME_PLUGIN", "1")
    load_plugins()
    assert not envs.VLLM_USE_FUSED_MQA_TOPK


def test_a_failure_to_attach_stops_start_up_and_changes_nothing(selector):
    stock = type(selector).forward
    type(selector).forward_prefill = lambda self, logits, windows, topk_indices: None
    with pytest.raises(DSAError, match=r"cannot attach to vllm.*forward_prefill takes"):
        load_plugins()
    assert type(selector).forward is stock
