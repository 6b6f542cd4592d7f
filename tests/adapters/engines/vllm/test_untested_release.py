"""On a vLLM that we have not tested, start-up trials decide what is ours."""

import functools
from unittest import mock

import pytest
import torch

from dsa_runtime import DSAError
from tests.adapters.engines.batches import Requests, Scored
from tests.adapters.engines.vllm import modules
from tests.adapters.engines.vllm.modules import (
    build_step,
    make_layer,
    model_of,
    run_step,
    start,
    worker,
)
from tests.adapters.engines.vllm.test_pooled import RATIO, glm_layer, on_cuda  # noqa: F401

pytestmark = pytest.mark.usefixtures("untested")
REQUESTS = Requests([300, 130], [1, 60])


@pytest.fixture
def change(native, monkeypatch):
    """Wraps vLLM's `sparse_attn_indexer`, as a new release might change it."""
    from vllm.forward_context import get_forward_context
    from vllm.model_executor.layers import sparse_attn_indexer as module

    stock = module.sparse_attn_indexer

    def wrap(before):
        @functools.wraps(stock)
        def newer(*args, **kwargs):
            (step,) = filter(None, get_forward_context().attn_metadata.values())
            with before(step):
                return stock(*args, **kwargs)

        monkeypatch.setattr(module, "sparse_attn_indexer", newer)

    return wrap


def we_score(monkeypatch, config, layer):
    scored = Scored(monkeypatch)
    run_step(layer, REQUESTS, build_step(config, REQUESTS))
    return bool(scored.pairs)


@pytest.mark.parametrize(("drafts", "ratio"), [(0, 1), (1, 1), (2, 1), (1, 4)])
def test_a_harmless_change_keeps_our_scorer(native, change, monkeypatch, caplog, drafts, ratio):
    change(lambda step: mock.patch.object(step, "slot_mapping", step.slot_mapping.clone()))
    native(plugin="strict")
    with worker(drafts=drafts, ratio=ratio) as config:
        layer = make_layer(config, compress_ratio=ratio)
        assert not we_score(monkeypatch, config, layer), "nothing is ours before the trial"
        start(config, model_of(layer))
        assert we_score(monkeypatch, config, layer)
    assert "the top-k passed its start-up trial" in caplog.text
    assert "in 1 layer: we score and select" in caplog.text


def interleaved_scales(step):
    def keys(cache, table):
        tokens = cache.flatten(1)[table].reshape(-1, 132)
        return tokens[:, :128].contiguous(), tokens[:, 128:].contiguous()

    return mock.patch.object(modules, "_keys", keys)


def shorter_decodes(least_rows):
    def changed(step):
        if not step.num_decodes or step.num_decode_tokens < least_rows:
            return mock.patch.dict({})
        return mock.patch.object(step.decode, "seq_lens", step.decode.seq_lens - 1)

    return changed


def stores_only_with_rows(step):
    """Our hook has vLLM store a step's keys by showing it a step without rows."""
    from vllm.model_executor.layers.sparse_attn_indexer import ops

    if step.num_decodes or step.prefill is not None:
        return mock.patch.dict({})
    return mock.patch.object(ops, "indexer_k_quant_and_cache")


@pytest.mark.parametrize("scorer", ["", "native"])
@pytest.mark.parametrize(
    ("changed", "step"),
    [
        (interleaved_scales, "prefill"),
        (stores_only_with_rows, "prefill"),
        (shorter_decodes(1), "decode"),
        (shorter_decodes(4), "draft"),
    ],
    ids=["page layout", "key storage", "decode lengths", "draft lengths"],
)
def test_a_change_of_meaning_leaves_the_scoring_to_vllm(
    native, change, monkeypatch, caplog, changed, step, scorer
):
    change(changed)
    native(plugin="strict", scorer=scorer)
    with worker(drafts=1) as config:
        start(config, model_of(layer := make_layer(config)))
        assert not we_score(monkeypatch, config, layer)
    assert f"vLLM scores and we select, because in the trial's {step} step, row" in caplog.text


@pytest.fixture
def changed_topk(native, monkeypatch):
    """Its prefill counts positions from the row's first column, not from the window's start."""
    from vllm.model_executor.layers.indexer_topk import SparseIndexerTopk

    stock = SparseIndexerTopk.forward_prefill

    @functools.wraps(stock)
    def newer(self, logits, row_starts, row_ends, out, k):
        stock(self, logits, row_starts, row_ends, out, k)
        newer.calls += 1
        if row_starts is not None:
            out += row_starts[:, None]

    newer.calls = 0
    monkeypatch.setattr(SparseIndexerTopk, "forward_prefill", newer)
    return newer


def test_a_changed_top_k_leaves_everything_to_vllm(native, changed_topk, monkeypatch, caplog):
    native()
    with worker() as config:
        start(config, model_of(layer := make_layer(config)))
        changed_topk.calls = 0
        assert not we_score(monkeypatch, config, layer)
    assert changed_topk.calls
    assert "vLLM scores and selects, because in the trial's prefill step, row 1" in caplog.text


@pytest.mark.parametrize("variable", ["DSA_RUNTIME_PLUGIN=strict", "VLLM_BATCH_INVARIANT=1"])
def test_a_changed_top_k_stops_what_needs_us(native, changed_topk, monkeypatch, variable):
    name, value = variable.split("=")
    monkeypatch.setenv(name, value)
    native()
    with worker() as config, pytest.raises(DSAError, match=f"which {name}.* needs: in the trial"):
        start(config, model_of(make_layer(config)))


def test_glm_flash_scores_after_its_trial(native, on_cuda, caplog):  # noqa: F811
    native(plugin="strict")
    with worker(drafts=1, ratio=RATIO) as config:
        start(config, glm_layer())
    assert "GLM-5.3-Flash's scorer passed its start-up trial" in caplog.text


def test_a_layer_that_has_changed_shape_stops_nothing(native, caplog):
    native()
    with worker() as config:
        del (layer := make_layer(config)).compress_ratio
        start(config, model_of(layer))
    assert "SparseAttnIndexer is not as we know it" in caplog.text


def test_the_trial_leaves_the_random_generators_alone(native):
    native()
    with worker() as config:
        model, before = model_of(make_layer(config)), torch.get_rng_state()
        start(config, model)
    assert torch.equal(torch.get_rng_state(), before)
