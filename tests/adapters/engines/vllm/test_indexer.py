"""Our indexer behind vLLM's operator, with the metadata that vLLM builds."""

import os
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from bench.engines.launching import advertise_entry_points
from dsa_runtime import DSAError
from dsa_runtime.adapters.engines.indexers import SCRATCH_BYTES
from tests.adapters.engines import installed
from tests.adapters.engines.batches import Requests, Scored, Seen, padded, small
from tests.adapters.engines.vllm.modules import (
    LAYER,
    STEPS,
    UNTOUCHED,
    build_step,
    make_layer,
    model_of,
    run_step,
    start,
    worker,
)
from tests.comm.engine import coordinator
from tests.ranks import run_ranks


@pytest.mark.parametrize("ratio", [1, 4])
@pytest.mark.parametrize("scorer", ["native", "engine"])
@pytest.mark.parametrize("name", STEPS)
def test_each_step_selects_the_same_whoever_scores(native, monkeypatch, name, scorer, ratio):
    lengths, new, drafts, padding = STEPS[name]
    requests, scored = Requests(lengths, new, ratio), Scored(monkeypatch)
    native(scorer=scorer).indexers.observer = seen = Seen()
    # vLLM's own kernel that unpacks a padded step takes its buffer for contiguous.
    spare_columns = 0 if padding and scorer == "engine" else 8
    with worker(drafts=drafts) as config:
        layer = make_layer(config, spare_columns)
        step = build_step(config, requests, ratio, padding)
        found = run_step(layer, requests, step, padding)
    expected = padded(requests.positions(), padding, -1)
    assert torch.equal(found, expected)
    assert seen == [(LAYER, expected.tolist())]
    assert layer.topk_indices_buffer[len(found) :].eq(UNTOUCHED).all()
    assert bool(scored.pairs) == (scorer == "native")


def test_vllms_chunks_of_one_request_are_one_call(native, monkeypatch):
    from vllm.v1.attention.backends.mla import indexer

    from dsa_runtime import Indexer

    native()
    requests, select = Requests([9, 500, 130], [1, 50, 7]), Indexer.select
    split = indexer.DeepseekV32IndexerMetadataBuilder._split_indexer_prefill_chunks
    monkeypatch.setattr(
        indexer.DeepseekV32IndexerMetadataBuilder,
        "_split_indexer_prefill_chunks",
        staticmethod(lambda a, b, c, _, **more: split(a, b, c, 4 * 500 * 16, **more)),
    )
    with worker() as config, mock.patch.object(Indexer, "select", autospec=True) as calls:
        calls.side_effect, step = select, build_step(config, requests)
        assert torch.equal(run_step(make_layer(config), requests, step), requests.positions())
    assert len(step.prefill.chunks) == 5
    assert [len(call.args[1]) for call in calls.call_args_list] == [1, 50, 7]


def test_vllm_stores_the_steps_keys_before_we_score_them(native):
    native()
    requests = Requests([300, 130], [1, 60])
    keys = small(9, 1, 61, 128) * 448  # so that their scale is 1
    with worker() as config:
        step = build_step(config, requests)
        found = run_step(make_layer(config, skip_k_cache_insert=False), requests, step, keys=keys)
    before = requests.positions()
    requests.keys.view(-1, 128)[step.slot_mapping] = keys
    requests.scales.view(-1)[step.slot_mapping] = 1
    assert torch.equal(found, requests.positions())
    assert not torch.equal(found, before)
    assert step.num_decodes == 1
    assert step.prefill is not None


def test_a_prefill_with_dense_attention_selects_nothing(native):
    from vllm.v1.attention.backends.mla.sparse_utils import SparseMLAPrefillRoute

    native().indexers.observer = seen = Seen()
    requests = Requests([30], [30])
    dense = SimpleNamespace(route=SparseMLAPrefillRoute.DENSE_MHA)
    attention = SimpleNamespace(prefill=dense, num_decode_tokens=0)
    with worker() as config, mock.patch("torch.cuda.is_current_stream_capturing", bool):
        layer = make_layer(config)
        layer.dense_mha_metadata_layer_name = "attention"
        found = run_step(layer, requests, build_step(config, requests), attention=attention)
    assert found.eq(UNTOUCHED).all()
    assert not seen


@pytest.mark.parametrize("scorer", ["native", "engine"])
def test_the_profiling_run_sees_our_scratch(native, monkeypatch, scorer):
    monkeypatch.setenv("VLLM_SPARSE_INDEXER_MAX_LOGITS_MB", "1")
    native(scorer=scorer)
    with worker() as config, mock.patch("torch.empty", wraps=torch.empty) as empty:
        run_step(make_layer(config), Requests([9], [9]), None)
    sizes = [call.args[0] for call in empty.call_args_list if type(call.args[0]) is int]
    assert (max(sizes) >= SCRATCH_BYTES) == (scorer == "native")


def test_models_that_import_the_function_by_name_call_us(load_vllm_plugins):
    from vllm.model_executor.layers import sparse_attn_indexer as module
    from vllm.models.deepseek_v32 import attention

    stock = attention.sparse_attn_indexer
    load_vllm_plugins()
    assert attention.sparse_attn_indexer is module.sparse_attn_indexer is not stock


@pytest.mark.parametrize(
    ("scorer", "options", "heads", "said"),
    [
        ("native", {}, 32, "in 2 layers: we score and select"),
        ("", {}, 32, "we select (our scorer is the faster only on Hopper)"),
        ("native", {}, 24, "we select (our scorer does not take 24 heads of size 128)"),
        ("native", {"use_fp4_cache": True}, 32, "we select (the keys are mxfp4)"),
    ],
)
def test_start_up_says_who_scores(native, monkeypatch, caplog, scorer, options, heads, said):
    monkeypatch.setattr("dsa_runtime.adapters.engines.indexers._is_hopper", lambda device: False)
    native(scorer=scorer, plugin="strict")
    with worker() as config:
        start(config, model_of(*(make_layer(config, **options) for _ in "ab"), heads=heads))
    assert said in caplog.text


@pytest.mark.parametrize("switch", ["1", "strict"])
def test_a_model_that_we_do_not_cover_is_named(native, caplog, switch):
    native(plugin=switch)
    unknown = type("NewIndexer", (torch.nn.Sequential,), {})(torch.nn.Linear(1, 1))
    message = r"covers nothing of Sequential in vllm.*\n  NewIndexer in 1 layer: .*no hook"
    with worker() as config:
        start(config, model_of(make_layer(config)), draft=torch.nn.Linear(1, 1))
        assert "covers nothing" not in caplog.text
        if switch == "strict":
            with pytest.raises(DSAError, match=message):
                start(config, torch.nn.Sequential(unknown))
        else:
            start(config, torch.nn.Sequential(unknown))
            assert "covers nothing" in caplog.text


def on_two_ranks(rank, folder):
    """For each mode, the pairs that our scorer saw here, without ShardQ and with it."""
    os.environ.update(DSA_RUNTIME_PLUGIN="1", DSA_RUNTIME_SCORER="native")
    sys.path.insert(0, folder)
    installed.interpret_triton()
    installed.let_torchvision_import()
    dist.init_process_group("gloo")
    group, work, patches = coordinator(dist.group.WORLD), {}, pytest.MonkeyPatch()
    from vllm.model_executor.layers.indexer_topk import SparseIndexerTopk

    scored, requests = Scored(patches), Requests([300, 90, 500, 200], [1, 1, 40, 24])
    for sync in ("replicated", "sharded", "broadcast"):
        for scorer in ("native", "engine"):
            os.environ.update(DSA_RUNTIME_SYNC=sync, DSA_RUNTIME_SCORER=scorer)
            with installed.restoring_vllm(), worker(group) as config:
                installed.load_vllm_plugins_again()
                if (sync, scorer, rank) == ("broadcast", "engine", 1):  # as if it had drifted
                    SparseIndexerTopk.forward = lambda _, *given: given[3].fill_(0)
                for shardq in (False, True):
                    scored.pairs, step = 0, build_step(config, requests, shardq=shardq)
                    found = run_step(make_layer(config), requests, step)
                    own = step.prefill.shardq_gather_indices if shardq else torch.arange(66)
                    assert len(own) == (34 if shardq else 66)
                    assert torch.equal(found[: len(own)], requests.positions()[own]), (sync, scorer)
                    work[sync, scorer, shardq] = scored.pairs
    return work


def test_the_sync_modes_divide_the_work_and_leave_shardq_alone(tmp_path):
    installed.skip_without("vllm")
    first, second = run_ranks(2, on_two_ranks, advertise_entry_points(tmp_path), seconds=280)
    work = {key: (first[key], second[key]) for key in first}
    whole, decodes = work["replicated", "native", False][0], 390
    assert whole == int(Requests([300, 90, 500, 200], [1, 1, 40, 24]).windows.sum())
    assert work["replicated", "native", False] == (whole, whole)
    assert work["broadcast", "native", False] == (whole, 0)
    assert max(work["sharded", "native", False]) < 0.6 * whole
    assert sum(work["replicated", "native", True]) == whole + decodes
    assert sum(work["broadcast", "native", True]) == whole
    assert all(pairs == (0, 0) for (_, scorer, _), pairs in work.items() if scorer == "engine")
