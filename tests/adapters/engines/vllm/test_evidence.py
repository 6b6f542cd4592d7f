"""What start-up says about vLLM's settings, and what is counted and checked in each step."""

import os
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from bench.engines.launching import advertise_entry_points
from dsa_runtime import DSAError
from dsa_runtime.adapters.engines.metrics import metric
from tests.adapters.engines import installed
from tests.adapters.engines.batches import K, Requests, bare, tied_scores
from tests.adapters.engines.vllm.modules import (
    STEPS,
    build_step,
    make_layer,
    model_of,
    run_step,
    start,
    worker,
)
from tests.adapters.engines.vllm.test_pooled import RATIO, glm_layer, on_cuda, run_glm  # noqa: F401
from tests.comm.engine import coordinator
from tests.ranks import run_ranks

LONG = Requests([300, 130], [1, 60])


def execute(started, requests, model):
    """Runs `model()` as the body of one `Worker.execute_model`."""
    from vllm.v1.core.sched.output import CachedRequestData, SchedulerOutput

    names = [str(number) for number in range(len(requests.new))]
    step, cached = SchedulerOutput.make_empty(), CachedRequestData.make_empty()
    cached.req_ids, cached.num_computed_tokens = names, (requests.lengths - requests.new).tolist()
    step.num_scheduled_tokens = dict(zip(names, requests.new.tolist(), strict=True))
    step.scheduled_cached_reqs, step.total_num_scheduled_tokens = cached, len(requests.owners)
    step.model = model
    return started.execute_model(step)


def without_weights(patches):
    from vllm.v1.worker.gpu_worker import Worker

    patches.setattr(Worker, "load_model", lambda self: None)
    patches.setattr(
        Worker, "execute_model", lambda self, scheduler_output: scheduler_output.model()
    )


@pytest.fixture
def load(load_vllm_plugins, monkeypatch):
    without_weights(monkeypatch)
    return load_vllm_plugins


def test_step5_is_named(load, caplog):
    from vllm.models.step5.common.sparse_summary_cache import Step5SparseSummaryCacheLayer

    load(plugin="strict")
    with worker() as config:
        start(config, torch.nn.Sequential(bare(Step5SparseSummaryCacheLayer)))
    assert "in 1 layer: the engine scores and we select" in caplog.text


def test_a_model_that_we_do_not_know_keeps_vllms_top_k(load):
    from vllm.model_executor.layers.indexer_topk import SparseIndexerTopk

    load()
    scores, lengths, ours = tied_scores([300, 130])
    with worker() as config:
        for model, expected in (
            (torch.nn.Linear(1, 1), False),
            (model_of(make_layer(config)), True),
        ):
            start(config, model)
            SparseIndexerTopk("torch")(scores, lengths[:, None], 1, out := ours * 0, K, 300)
            assert torch.equal(out, ours) == expected


def test_the_fused_prefill_is_named_where_vllm_scores(load, monkeypatch, caplog):
    from vllm.model_executor.kernels.attention.dsa import fused_mqa_topk

    monkeypatch.setattr(fused_mqa_topk, "fused_mqa_topk_available", lambda: True)
    monkeypatch.setattr(fused_mqa_topk, "FUSED_MQA_TOPK_TOPKS", (K,))
    load(scorer="engine")
    with worker() as config:
        start(config, model_of(make_layer(config)))
    assert "still selects in long prefills" in caplog.text


@pytest.mark.parametrize(
    ("variables", "draft", "plans"),
    [
        ({}, lambda: torch.nn.Linear(1, 1), False),
        ({}, glm_layer, True),
        ({"scorer": "engine"}, lambda: None, True),
        ({"verify": "9"}, lambda: None, True),
    ],
)
def test_deepgemm_plans_a_decode_step_only_if_it_may_score(
    load, monkeypatch, variables, draft, plans
):
    from vllm.v1.attention.backends.mla import indexer

    def plan(context_lens, block_size, num_sms, indices=None):
        return torch.ones(133, 2, dtype=torch.int32)

    monkeypatch.setattr(indexer, "get_paged_mqa_logits_metadata", plan)
    monkeypatch.setattr(indexer, "has_deep_gemm", lambda: True)
    monkeypatch.setattr(indexer, "get_num_sms", lambda: 132, raising=False)
    load(**variables)
    platform = mock.Mock(wraps=indexer.current_platform, is_cuda=lambda: True)
    with worker() as config:
        start(config, model_of(layer := make_layer(config)), draft())
        with mock.patch.object(indexer, "current_platform", platform):
            step = build_step(config, LONG)
        assert step.decode.schedule_metadata.sum() == 266 * plans
        assert torch.equal(run_step(layer, LONG, step), LONG.positions())


def test_a_monokernel_stops_strict(load):
    load(plugin="strict")
    with worker() as config:
        config.kernel_config.monokernel = True
        with pytest.raises(DSAError, match=r"(?s)covers part of.*--monokernel"):
            start(config, model_of(make_layer(config)))


@pytest.mark.parametrize(("scorer", "outcome"), [("", "scored"), ("engine", "selected")])
def test_steps_and_rows_are_counted(load, counted, scorer, outcome):
    load(plugin="strict", scorer=scorer)
    with worker() as config:
        started = start(config, model_of(layer := make_layer(config)))
        execute(started, LONG, lambda: run_step(layer, LONG, build_step(config, LONG)))
        execute(started, Requests([K], [7]), lambda: None)
        with pytest.raises(DSAError, match=rf"a row of {K + 1} tokens, layers \[5\] selected with"):
            execute(started, Requests([K + 1], [7]), lambda: None)
    assert counted("steps") == {outcome: 1, "short": 1}
    assert counted("rows") == {outcome: 61, "short": 7}


@pytest.mark.parametrize("scorer", ["", "engine"])
@pytest.mark.parametrize("name", ["uneven drafts", "decodes, then prefills"])
def test_verify_compares_every_nth_step(load, counted, name, scorer):
    lengths, new, drafts, _ = STEPS[name]
    requests = Requests(lengths, new)
    load(verify="2", scorer=scorer)
    with worker(drafts=drafts) as config:
        started, step = (
            start(config, model_of(layer := make_layer(config))),
            build_step(config, requests),
        )
        for _ in range(5):
            found = execute(started, requests, lambda: run_step(layer, requests, step))
            assert torch.equal(found, requests.positions()), "ties are still broken in our way"
    assert counted("verified_rows") == {"engine": 2 * sum(new)}
    assert counted("differing_rows") == {}


def test_verify_covers_glm_flash(load, on_cuda, counted):  # noqa: F811
    requests = Requests([900, 600], [1, 60], RATIO)
    load(verify="1")
    with worker(ratio=RATIO) as config:
        started, step = start(config, layer := glm_layer()), build_step(config, requests, RATIO)
        found = execute(started, requests, lambda: run_glm(layer, requests, step))
    assert torch.equal(found, requests.expanded())
    assert (counted("verified_rows"), counted("differing_rows")) == ({"engine": 61}, {})


def on_two_ranks(rank, folder):
    os.environ.update(DSA_RUNTIME_PLUGIN="1", DSA_RUNTIME_SCORER="native", DSA_RUNTIME_VERIFY="1")
    sys.path.insert(0, folder)
    installed.interpret_triton()
    installed.let_torchvision_import()
    dist.init_process_group("gloo")
    group = coordinator(dist.group.WORLD)
    group.cpu_group, requests = dist.group.WORLD, Requests([300, 9, 130], [1, 1, 1])
    without_weights(pytest.MonkeyPatch())
    with installed.restoring_vllm() as made, worker(group) as config:
        installed.load_vllm_plugins_again()
        started = start(config, model_of(layer := make_layer(config)))
        requests.weights[2] *= 1 - 2 * rank  # as if the ranks' projections had drifted apart
        execute(started, requests, lambda: run_step(layer, requests, build_step(config, requests)))
        labels = made[0].verifier.labels
        found = [metric("differing_rows", against=x, **labels).value for x in ("engine", "ranks")]

        def trial():
            if rank == 1:
                raise MemoryError("only here")
            yield from ()

        with mock.patch.object(made[0], "is_tested", return_value=False):
            feature = SimpleNamespace(name="a scorer", untested=None, without="the engine scores")
            return labels["rank"], found, made[0]._distrust(feature, trial)


def test_ranks_notice_a_difference_and_agree_on_a_trial(tmp_path):
    installed.skip_without("vllm")
    first, second = run_ranks(2, on_two_ranks, advertise_entry_points(tmp_path), seconds=280)
    assert (first[:2], second[:2]) == (("0", [0, 1]), ("1", [0, 1]))
    assert first[2] == "the trial failed on rank 1 of the TP group"
    assert second[2] == "the trial could not be run (MemoryError: only here)"
