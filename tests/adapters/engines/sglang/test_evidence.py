"""What start-up says about SGLang's backend and settings, and what is checked in each step."""

import functools
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from bench.engines.tiny_model import CONFIG
from dsa_runtime import DSAError
from dsa_runtime.adapters.sglang.recording.hooks import SGLangRecording
from dsa_runtime.config.plugin import PluginConfig
from tests.adapters.engines.batches import Requests, Scored, bare
from tests.adapters.engines.sglang.modules import (
    STEPS,
    Step,
    make_backend,
    make_layer,
    server,
    start,
)
from tests.adapters.engines.sglang.test_pooled_indexers import (
    RATIO,
    run_v4,
    v4_layer,
)

LONG = Requests([300, 130], [1, 1])


@pytest.fixture
def forward(sglang, monkeypatch):
    """Runs `model()` as the body of one `ModelRunner.forward`. Ask for it before the plug-in."""
    from sglang.srt.model_executor.model_runner import ModelRunner

    monkeypatch.setattr(ModelRunner, "forward", lambda self, forward_batch: forward_batch.model())

    def run(step, model):
        step.batch.model = model
        return ModelRunner.forward(SimpleNamespace(is_draft_worker=False), step.batch)

    return run


def dense_backend():
    from sglang.srt.layers.attention.base_attn_backend import AttentionBackend

    return type("FlashAttentionBackend", (AttentionBackend,), {})()


@pytest.mark.parametrize("only_in_decode", [False, True])
@pytest.mark.parametrize("switch", ["1", "strict"])
def test_a_backend_that_never_runs_the_indexer_is_named(native, caplog, switch, only_in_decode):
    native(plugin=switch)
    said = "FlashAttentionBackend never runs the indexer"
    with server():
        backend = dense_backend()
        if only_in_decode:
            backend = SimpleNamespace(prefill_backend=make_backend(LONG), decode_backend=backend)
        if switch == "strict":
            with pytest.raises(DSAError, match=said):
                start(make_layer(), backend=backend)
        else:
            start(make_layer(), backend=backend)
            assert said in caplog.text
    assert "we score" not in caplog.text


@pytest.mark.parametrize("switch", ["1", "strict"])
@pytest.mark.parametrize(
    ("arguments", "change", "said"),
    [
        ({}, {"linear_gate": 1, "sampled_prefill_topk": mock.Mock()}, "unset SGLANG_OPT_USE_PRE"),
        ({"enable_nvidia_megakernel": True}, {}, "--enable-nvidia-megakernel"),
        ({"cuda_graph_persistence": "load"}, {}, "--cuda-graph-persistence load"),
        ({"attn_dcp_size": 2}, {}, "decode steps, under decode context parallelism"),
    ],
)
def test_steps_that_stay_sglangs_are_named_and_stop_strict(
    native, caplog, arguments, change, said, switch
):
    from sglang.srt.runtime_context import get_parallel

    native(plugin=switch)
    settings = {name: value for name, value in arguments.items() if name != "attn_dcp_size"}
    with server(**settings):
        vars(layer := make_layer()).update(change)
        backend = make_backend(LONG)
        with get_parallel().override(attn_dcp_size=arguments.get("attn_dcp_size", 1)):
            if switch == "strict":
                with pytest.raises(DSAError, match=f"(?s)covers part of.*{said}"):
                    start(layer, backend=backend)
            else:
                start(layer, backend=backend)
                assert said in caplog.text


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ({"cuda_graph_persistence": "load"}, "--cuda-graph-persistence"),
        ({"cuda_graph_persistence": "save"}, "--cuda-graph-persistence"),
        ({"enable_hierarchical_cache": True}, "--enable-hierarchical-cache"),
        ({"speculative_eagle_topk": 2}, "a tree of draft tokens"),
    ],
)
def test_recording_refuses_the_settings_that_it_cannot_follow(sglang, arguments, said):
    hooks = SGLangRecording(PluginConfig(strict=True, record=True), indexer=None)
    config = SimpleNamespace(hf_text_config=SimpleNamespace(**CONFIG))
    runner = SimpleNamespace(is_draft_worker=False, model_config=config)
    with server(**arguments), pytest.raises(DSAError, match=f"does not work with {said}$"):
        hooks._start(mock.Mock(), runner)


def test_ernies_indexer_is_judged_by_the_pool_that_it_reads(native, caplog):
    from sglang.srt.layers.attention.ernie55_backend import Ernie5_5AttnBackend
    from sglang.srt.mem_cache.ernie55_memory_pool import Ernie5_5TokenToKVPool

    native(plugin="strict")
    with server():
        backend = object.__new__(Ernie5_5AttnBackend)
        backend.token_to_kv_pool = object.__new__(Ernie5_5TokenToKVPool)
        backend.mla_attn_backend = make_backend(LONG)
        start(make_layer(), backend=backend, model_type="ernie5_5")
    assert "we score and select" in caplog.text


@pytest.mark.parametrize("scorer", ["", "native"])
def test_a_pipeline_stage_that_receives_keeps_sglangs_scorer(native, caplog, scorer):
    native(scorer=scorer)
    with server():
        (layer := make_layer()).logits_with_pp_recv = True
        start(layer)
    assert ("we select (a pipeline stage's receive" in caplog.text) == (not scorer)


@pytest.mark.parametrize("gpu", ["ROCm", "sm_75"])
def test_a_gpu_that_we_cannot_use_stops_only_strict(native, monkeypatch, caplog, gpu):
    from dsa_runtime.adapters.sglang import runner

    if gpu == "ROCm":
        monkeypatch.setattr(torch.version, "hip", "7.0")
    old = SimpleNamespace(name="T4", major=7, minor=5)
    plugin, said = native(), "only on NVIDIA GPUs" if gpu == "ROCm" else "need sm_80 or later"
    with server():
        layer, backend = make_layer(), make_backend(LONG)
        with (
            mock.patch.object(runner, "device_of", return_value=torch.device("cuda", 7)),
            mock.patch("torch.cuda.get_device_properties", return_value=old),
        ):
            start(torch.nn.Linear(1, 1), backend=backend)
            assert said not in caplog.text
            start(layer, backend=backend)
            assert said in caplog.text
            plugin.needed_by = "DSA_RUNTIME_PLUGIN=strict"
            with pytest.raises(DSAError, match=said):
                start(layer, backend=backend)
        assert Step(LONG, "DECODE").planning.called, "SGLang's own top-k needs its plan"
    assert "cuda-bindings" not in caplog.text


@pytest.mark.parametrize(
    "variable", ["SGLANG_OPT_USE_PREFILL_LITE_TOPK", "SGLANG_OPT_DSV41_TRITON_PREFILL_SELECTION"]
)
def test_v41s_own_kernels_stop_strict(native, monkeypatch, variable):
    from sglang.srt.layers.attention.dsv4.dsv41_sparse import DeepseekV41Indexer

    monkeypatch.setenv(variable, "1")
    native(plugin="strict")
    with server(), pytest.raises(DSAError, match=f"unless you unset {variable}"):
        start(bare(DeepseekV41Indexer))


@pytest.mark.parametrize(("scorer", "outcome"), [("", "scored"), ("engine", "selected")])
def test_steps_and_rows_are_counted(forward, native, counted, scorer, outcome):
    native(plugin="strict", scorer=scorer)
    with server():
        start(layer := make_layer())
        for _ in range(3):
            forward(step := Step(LONG, "DECODE"), functools.partial(step.select, layer))
        forward(Step(Requests([30], [30]), "EXTEND"), lambda: None)
    assert counted("steps") == {outcome: 3, "short": 1}
    assert counted("rows") == {outcome: 6, "short": 30}


@pytest.mark.parametrize("switch", ["1", "strict"])
def test_a_layer_that_is_never_called_is_noticed(forward, native, counted, caplog, switch):
    native(plugin=switch)
    with server():
        called, skipped = make_layer(), make_layer()
        skipped.layer_id = 2
        start(torch.nn.Sequential(called, skipped))
        step, said = Step(LONG, "DECODE"), r"a row of 300 tokens, layers [2] selected without"
        if switch == "strict":
            with pytest.raises(DSAError) as caught:
                forward(step, lambda: step.select(called))
            assert said in str(caught.value)
            return
        for _ in range(2):
            forward(step, lambda: step.select(called))
    assert caplog.text.count(said) == 1
    assert counted("steps") == {"engine": 2}


def test_a_layer_that_reuses_a_selection_need_not_be_called(forward, native, counted):
    native(plugin="strict")
    with server():
        called, reusing = make_layer(), make_layer()
        reusing.layer_id = 2
        start(torch.nn.Sequential(called, reusing), index_topk_pattern="FFS")
        forward(step := Step(LONG, "DECODE"), lambda: step.select(called))
    assert counted("steps") == {"scored": 1}


@pytest.mark.parametrize("scorer", ["", "engine"])
@pytest.mark.parametrize("name", ["decode", "verify", "cached prefixes"])
def test_verify_compares_every_nth_step(forward, native, stock_topk, counted, name, scorer):
    mode, *sizes = STEPS[name]
    requests = Requests(*sizes)
    native(verify="2", scorer=scorer)
    with server():
        start(layer := make_layer())
        step = Step(requests, mode)
        for _ in range(5):
            found = forward(step, lambda: step.select(layer, engine_scores=True))
            assert torch.equal(found, requests.slots()), "ties are still broken in our way"
    assert counted("verified_rows") == {"engine": 2 * len(requests.owners)}
    assert counted("differing_rows") == {}


def test_verify_counts_rows_that_differ_and_logs_the_first(
    forward, native, stock_topk, counted, monkeypatch, caplog
):
    from sglang.srt.layers.attention.dsa.dsa_indexer import Indexer

    stock = Indexer._paged_mqa_logits
    monkeypatch.setattr(Indexer, "_paged_mqa_logits", lambda *a, **k: -stock(*a, **k))
    native(verify="1")
    requests = Requests([300, 9, 130], [1, 1, 1])
    with server():
        start(layer := make_layer())
        step = Step(requests, "DECODE")
        for _ in range(2):
            assert torch.equal(forward(step, lambda: step.select(layer)), requests.slots())
    assert counted("differing_rows") == {"engine": 4}
    assert caplog.text.count("found a difference") == 1
    assert "eager step 1, layer 1: row 0 has 40 entries" in caplog.text


def test_verify_covers_v4(forward, native, counted, monkeypatch):
    native(verify="1")
    requests, scored = Requests([300, 500], [1, 1], RATIO), Scored(monkeypatch)
    with server(dsa_topk_backend="torch"):
        start(layer := v4_layer())
        step = Step(LONG, "DECODE")
        found = forward(step, lambda: run_v4(layer, requests, "DECODE", raw=True, topk="torch"))
    assert torch.equal(found.c4_sparse_page_indices, requests.slots())
    assert torch.equal(found.c4_sparse_raw_indices, requests.positions())
    assert scored.pairs
    assert (counted("verified_rows"), counted("differing_rows")) == ({"engine": 2}, {})
