"""On an SGLang that we have not tested, start-up trials decide what is ours."""

import dataclasses
import functools
from unittest import mock

import pytest
import torch

from dsa_runtime import DSAError
from dsa_runtime.adapters.engines.patches import put_in_place
from dsa_runtime.adapters.engines.trial_batches import TrialData
from dsa_runtime.adapters.finding import find
from tests.adapters.engines.batches import Requests, Scored
from tests.adapters.engines.sglang.modules import OnDeviceZero, Step, make_layer, server, start
from tests.adapters.engines.sglang.test_pooled_indexers import (
    RATIO,
    glm_layer,
    in_plain_torch,
    run_v4,
    v4_layer,
)

pytestmark = pytest.mark.usefixtures("untested", "stock_topk")
REQUESTS = Requests([300, 130], [1, 1])


@pytest.fixture(autouse=True)
def queries_on_device_zero(monkeypatch):
    made = TrialData.queries

    def queries(*arguments):
        values, weights = made(*arguments)
        return values.as_subclass(OnDeviceZero), weights

    monkeypatch.setattr(TrialData, "queries", queries)


@pytest.fixture
def change(sglang, monkeypatch):
    """Wraps a method of SGLang's `Indexer`, as a new release might change it."""
    from sglang.srt.layers.attention.dsa.dsa_indexer import Indexer

    def wrap(name, changed):
        stock = getattr(Indexer, name)
        newer = functools.wraps(stock)(lambda *args, **kwargs: changed(stock, *args, **kwargs))
        monkeypatch.setattr(Indexer, name, newer)

    return wrap


def we_score(monkeypatch, layer):
    scored = Scored(monkeypatch)
    Step(REQUESTS, "DECODE").select(layer)
    return bool(scored.pairs)


@pytest.mark.parametrize("forced", [{}, {"index_init_tokens": 4, "index_local_tokens": 7}], ids=str)
def test_a_harmless_change_keeps_our_scorer(native, change, monkeypatch, caplog, forced):
    change("_get_topk_paged", lambda stock, *args: stock(*args).flip(1))
    native(plugin="strict")
    with server():
        layer = make_layer(**forced)
        assert not we_score(monkeypatch, layer), "nothing is ours before the trial"
        start(layer)
        assert we_score(monkeypatch, layer)
    assert "the top-k passed its start-up trial" in caplog.text
    assert "Indexer in 1 layer: we score and select" in caplog.text


def test_a_new_option_is_ours_until_it_is_used(native, monkeypatch, caplog):
    from sglang.srt.layers.attention.dsa.dsa_indexer import Indexer

    stock = Indexer._get_topk_paged

    def newer(self, forward_batch, layer_id, q_fp8, weights, metadata, mask=None):
        return stock(self, forward_batch, layer_id, q_fp8, weights, metadata)

    monkeypatch.setattr(Indexer, "_get_topk_paged", newer)
    native()
    with server():
        start(layer := make_layer())
        assert we_score(monkeypatch, layer)
        scored = Scored(monkeypatch)
        assert torch.equal(Step(REQUESTS, "DECODE").select(layer, mask="some"), REQUESTS.slots())
    assert not scored.pairs
    assert "gets mask, which we do not know" in caplog.text


def scales_first(stock, layer, queries, cache, *rest, **options):
    pages = cache.flatten(1).roll(-256, 1).view(cache.shape)
    return stock(layer, queries, pages, *rest, **options)


def shorter_by_one(modes):
    def changed(stock, layer, batch, number, queries, weights, metadata, *rest):
        if batch.forward_mode.name in modes:
            lengths = metadata.attn_metadata.dsa_seqlens_expanded - 1
            tables = dataclasses.replace(metadata.attn_metadata, dsa_seqlens_expanded=lengths)
            metadata = dataclasses.replace(metadata, attn_metadata=tables)
        return stock(layer, batch, number, queries, weights, metadata, *rest)

    return changed


def raises_in_the_trial(stock, layer, batch, *rest):
    if batch.batch_size == 3:
        raise RuntimeError("it needs more metadata")
    return stock(layer, batch, *rest)


@pytest.mark.parametrize("scorer", ["", "native"])
@pytest.mark.parametrize(
    ("method", "changed", "said"),
    [
        ("_paged_mqa_logits", scales_first, "in the trial's decode step, row 0"),
        ("_get_topk_ragged", shorter_by_one(["EXTEND"]), "in the trial's prefill step, row"),
        ("_get_topk_paged", shorter_by_one(["TARGET_VERIFY"]), "in the trial's draft step, row"),
        ("_get_topk_paged", raises_in_the_trial, "RuntimeError: it needs more metadata"),
    ],
    ids=["page layout", "prefill lengths", "draft lengths", "cannot be built"],
)
def test_a_change_of_meaning_leaves_the_scoring_to_sglang(
    native, change, monkeypatch, caplog, method, changed, said, scorer
):
    change(method, changed)
    native(plugin="strict", scorer=scorer)
    with server():
        start(layer := make_layer())
        assert not we_score(monkeypatch, layer)
    assert said in caplog.text
    assert "Indexer in 1 layer: the engine scores and we select" in caplog.text


@pytest.fixture
def changed_mapping(sglang, stock_topk, monkeypatch):
    stock = sglang.DSATopKBackend.topk_transform
    newer = functools.wraps(stock)(lambda *args, **kwargs: stock(*args, **kwargs) * 2)
    monkeypatch.setattr(sglang.DSATopKBackend, "topk_transform", newer)


def test_a_changed_mapping_leaves_everything_to_sglang(native, changed_mapping, caplog):
    native()
    with server():
        start(layer := make_layer())
        step = Step(REQUESTS, "DECODE")
        assert step.select(layer).remainder(2).eq(0).all()
    assert step.planning.called
    assert "SGLang scores and selects, because in the trial's prefill step" in caplog.text
    assert "covers nothing of Indexer" in caplog.text


@pytest.mark.parametrize(
    ("variables", "arguments", "need"),
    [
        ({"plugin": "strict"}, {}, "DSA_RUNTIME_PLUGIN=strict"),
        ({"record": "1"}, {}, "recording"),
        ({}, {"enable_deterministic_inference": True}, "--enable-deterministic-inference"),
    ],
)
def test_a_changed_mapping_stops_what_needs_us(native, changed_mapping, variables, arguments, need):
    if need == "recording":
        pytest.importorskip("watchfiles", reason="needs the engines' servers: make test-rollouts")
    native(**variables)
    with server(**arguments):
        start(torch.nn.Linear(1, 1), draft=True)
        with pytest.raises(DSAError, match=f"which {need} needs: in the trial's prefill step"):
            start(make_layer())


def test_glm_flash_scores_after_its_trial(native, monkeypatch, caplog):
    from dsa_runtime.adapters.sglang import patches

    plugin = native()
    # The trial of its top-k needs CUDA kernels, and is in test_pooled_kernels.py.
    monkeypatch.setattr(plugin, "is_tested", lambda feature: feature is patches.GLM_TOPK)
    with server(), in_plain_torch(layer := glm_layer()):
        start(layer)
    assert "GLM-5.3-Flash's scorer passed its start-up trial" in caplog.text


@pytest.fixture
def plain_v4_topk(sglang):
    """SGLang's plain PyTorch top-k in place of its kernels. Ask for it before `native`.

    A module that is first imported during the test takes the stand-ins by name, so they are put
    back in every module, which `monkeypatch` would not do.
    """
    plain = find("sglang.srt.layers.attention.dsv4.indexer:topk_transform_pytorch_vectorized")
    targets = (
        f"sglang.kernels.ops.attention.dsv4.topk:topk_transform_paged{v}" for v in ("", "_v2")
    )
    kernels = {target: find(target) for target in targets}
    for target, kernel in kernels.items():
        put_in_place(target, mock.create_autospec(kernel, side_effect=lambda *a: plain(*a[:5])))
    yield
    for target, kernel in kernels.items():
        put_in_place(target, kernel)


def test_v4_has_a_trial_only_for_its_top_k(plain_v4_topk, native, monkeypatch, caplog):
    native(plugin="strict")
    requests, scored = Requests([300, 500], [1, 1], RATIO), Scored(monkeypatch)
    with server():
        start(layer := v4_layer())
        found = run_v4(layer, requests, "DECODE").c4_sparse_page_indices
    assert torch.equal(found, requests.slots())
    assert not scored.pairs
    assert "V4's top-k passed its start-up trial" in caplog.text
    assert "we select (DeepSeek V4's scorer is tested only on 1.0.1" in caplog.text
