"""Our indexer inside SGLang's `Indexer`, with SGLang's cache and the metadata that it builds."""

import dataclasses
import os
import sys
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from bench.engines.launching import advertise_entry_points
from dsa_runtime import DSAError
from dsa_runtime.adapters.engines.indexers import SCRATCH_BYTES
from tests.adapters.engines import installed
from tests.adapters.engines.batches import K, Requests, Scored, Seen, padded
from tests.adapters.engines.sglang.modules import LAYER, STEPS, Step, make_layer, server, start
from tests.ranks import run_ranks


def expected_in(form, requests, **options):
    if form == "slots":
        return requests.slots(**options)
    starts = (requests.lengths.cumsum(0) - requests.lengths)[requests.owners]
    return requests.positions(offsets=starts if form == "offsets" else None, **options)


@pytest.mark.parametrize("observed", [False, True])
@pytest.mark.parametrize("scorer", ["native", "engine"])
@pytest.mark.parametrize("name", STEPS)
def test_each_step_selects_the_same_whoever_scores(native, monkeypatch, name, scorer, observed):
    mode, lengths, new = STEPS[name]
    requests, scored, seen = Requests(lengths, new), Scored(monkeypatch), Seen()
    native(scorer=scorer).indexers.observer = seen if observed else None
    forms = ["slots", "positions"] + ["offsets"] * (mode in ("EXTEND", "MIXED"))
    with server():
        for form in forms:
            monkeypatch.setenv("SGLANG_DSA_FUSE_TOPK", str(form != "positions"))
            step = Step(requests, mode, ragged=form == "offsets")
            found = step.select(make_layer(), 2, engine_scores=scorer == "engine")
            assert torch.equal(found, padded(expected_in(form, requests), 2, -1)), form
    assert seen == [(LAYER, requests.positions().tolist())] * len(forms) * observed
    assert bool(scored.pairs) == (scorer == "native")


@pytest.mark.parametrize("scorer", ["native", "engine"])
@pytest.mark.parametrize("name", ["verify", "cached prefixes"])
def test_forced_tokens_are_kept(native, name, scorer):
    native(scorer=scorer)
    mode, *sizes = STEPS[name]
    requests = Requests(*sizes)
    with server():
        layer = make_layer(index_init_tokens=4, index_local_tokens=7)
        found = Step(requests, mode).select(layer, engine_scores=scorer == "engine")
    assert torch.equal(found, requests.slots(keep_first=4, keep_last=7))
    assert not torch.equal(found, requests.slots())


@pytest.mark.parametrize("megakernel", [False, True])
def test_sglang_plans_its_own_top_k_only_where_that_may_run(native, megakernel):
    native()
    with server(enable_nvidia_megakernel=megakernel):
        assert Step(Requests([300], [1]), "DECODE").planning.called == megakernel


@pytest.mark.parametrize("switch", ["1", "strict"])
def test_a_changed_plan_leaves_us_the_scoring(native, monkeypatch, caplog, switch):
    from sglang.srt.layers.attention.dsa_backend import DeepseekSparseAttnBackend as Backend

    stock = Backend._build_topk_v2_plan
    monkeypatch.setattr(Backend, "_build_topk_v2_plan", lambda self, lengths: stock(self, lengths))
    native(plugin=switch)
    assert "still plans for SGLang's own top-k" in caplog.text
    requests, scored = Requests([300, 130], [1, 1]), Scored(monkeypatch)
    with server():
        step = Step(requests, "DECODE")
        assert torch.equal(step.select(make_layer()), requests.slots())
    assert step.planning.called
    assert scored.pairs


def test_flashinfers_tie_break_is_kept(native, monkeypatch):
    monkeypatch.setenv("SGLANG_DSA_TOPK_FLASHINFER_TIE_BREAK", "large")
    native()
    requests = Requests([300, 130], [1, 1])
    with server(dsa_topk_backend="flashinfer"):
        found = Step(requests, "DECODE").select(make_layer())
    assert torch.equal(found, requests.slots(tie_break="large"))
    assert not torch.equal(found, requests.slots())


def test_a_prefill_graph_has_its_buffer_filled(native):
    native()
    requests, buffer = Requests([130, 77], [30, 5]), torch.full((48, K), -1, dtype=torch.int32)
    with server():
        Step(requests, "EXTEND").select(make_layer(), topk_result=buffer)
    assert torch.equal(buffer, padded(requests.slots(), 13, -1))


def test_keys_and_attention_may_have_different_page_tables(native):
    native()
    requests = Requests([300, 130], [1, 1])
    with server():
        step = Step(requests, "DECODE")
        tables = dataclasses.replace(
            step.metadata.attn_metadata, real_page_table=requests.table * 2
        )
        step.metadata = dataclasses.replace(
            step.metadata, attn_metadata=tables, indexer_page_table=requests.table
        )
        found = step.select(make_layer())
    assert torch.equal(found, requests.positions(page_table=requests.table * 2))


@pytest.mark.parametrize("buffer", [None, torch.full((40, K), -1, dtype=torch.int32)])
def test_a_short_batch_is_observed(native, buffer):
    native().indexers.observer = seen = Seen()
    requests = Requests([K, 9], [30, 5])
    with server():
        step, layer = Step(requests, "EXTEND"), make_layer(index_apply_hadamard=False)
        layer._store_index_k_cache = mock.Mock()  # a CUDA kernel
        inputs = torch.zeros(35, 16), torch.zeros(35), step.batch, LAYER, None, step.metadata
        with step.running():
            assert layer._forward_cuda_k_only(*inputs, return_indices=False) is None
            found = layer._forward_cuda_k_only(*inputs, topk_result=buffer)
    assert torch.equal(found if buffer is None else buffer[:35], requests.slots())
    assert seen == [(LAYER, requests.positions().tolist())]


@pytest.mark.parametrize(
    ("scorer", "change", "said"),
    [
        ("native", None, "Indexer in 2 layers: we score and select"),
        ("", None, "we select (our scorer is the faster only on Hopper)"),
        ("native", {"linear_gate": "gate"}, "we select (a gate picks the heads)"),
        ("native", {"_INDEX_K_DTYPE": "mxfp4"}, "we select (the keys are mxfp4)"),
        ("native", {"dsa_enable_prefill_cp": True}, "prefill context parallelism"),
        (
            "native",
            {"sampled_prefill_topk": mock.Mock(value="lite")},
            "lite kernel is switched off",
        ),
        (
            "engine",
            {"sampled_prefill_topk": mock.Mock(value="lite")},
            "still selects in long prefills",
        ),
    ],
)
def test_start_up_says_who_scores(native, monkeypatch, caplog, scorer, change, said):
    monkeypatch.setattr("dsa_runtime.adapters.engines.indexers._is_hopper", lambda device: False)
    native(scorer=scorer)
    with server():
        layers = [make_layer(), make_layer()]
        for layer in layers:
            vars(layer).update(change or {})
        start(torch.nn.Sequential(*layers))
    assert said in caplog.text


def test_our_scratch_is_taken_while_sglang_sizes_its_cache(native):
    from dsa_runtime.adapters.engines.indexers import EngineIndexers

    native()
    held, reserve = [], EngineIndexers.reserve

    def remember(*arguments):
        held.append(weakref.ref(taken := reserve(*arguments)))
        return taken

    with server(), mock.patch.object(EngineIndexers, "reserve", remember):
        from sglang.srt.model_executor.model_runner import ModelRunner

        runner = mock.Mock(model=make_layer(), device="cpu", is_draft_worker=False)
        sizes = []
        runner.init_kv_cache_configurator = lambda _: sizes.append(held[0]().nbytes)
        ModelRunner.alloc_memory_pool(runner)
    assert sizes == [SCRATCH_BYTES]
    assert held[0]() is None


@pytest.mark.parametrize("switch", ["1", "strict"])
def test_a_model_that_we_do_not_cover_is_named(native, caplog, switch):
    native(plugin=switch)
    with server():
        start(torch.nn.Linear(1, 1), draft=True)
        assert "covers nothing" not in caplog.text
        if switch == "strict":
            with pytest.raises(DSAError, match=r"covers nothing of Linear.*\n  it has no indexer"):
                start(torch.nn.Linear(1, 1))
        else:
            start(torch.nn.Linear(1, 1))
            assert "covers nothing of Linear in sglang" in caplog.text


# Each has our variable, then SGLang's.
MODES = [("", "0"), ("", "1"), ("broadcast", "0"), ("sharded", "1"), ("replicated", "1")]
BUSY = [300, 90, 500, 200], [1, 1, 40, 24]


def in_two_groups(rank, folder):
    """Ranks 1 and 2 are one attention group. Rank 0 is another, and has no requests."""
    os.environ.update(DSA_RUNTIME_PLUGIN="1", DSA_RUNTIME_SCORER="native")
    sys.path.insert(0, folder)
    installed.interpret_triton()
    installed.let_torchvision_import()
    from sglang.srt.distributed.parallel_state import init_model_parallel_group
    from sglang.srt.plugins import load_plugins

    dist.init_process_group("gloo")
    group = init_model_parallel_group([[0], [1, 2]], 0, "gloo", False, False, False)
    scored, work, requests = Scored(pytest.MonkeyPatch()), {}, Requests(*BUSY)
    for ours, theirs in MODES:
        os.environ.update(DSA_RUNTIME_SYNC=ours, SGLANG_DSA_TOPK_BROADCAST=theirs)
        with installed.restoring_sglang(), server(group):
            load_plugins()
            start(layer := make_layer())
            idle = Requests([1, 1], [1, 1])  # as a graph pads it
            assert torch.equal(Step(idle, "IDLE").select(layer), idle.slots())
            if rank == 0:
                continue
            verify = Requests([300, 9, 410], [3, 3, 3])
            found = Step(verify, "TARGET_VERIFY").select(layer, 1)
            assert torch.equal(found, padded(verify.slots(), 1, -1)), ours
            scored.pairs = 0
            found = Step(requests, "MIXED", ragged=True).select(layer)
            assert torch.equal(found, expected_in("offsets", requests)), ours
            work[ours, theirs] = scored.pairs
            if ours == "sharded":
                step, own = Step(requests, "MIXED"), [slice(0, 20), slice(20, 66)][rank - 1]
                vars(step.metadata.attn_metadata)["shard_q_bounds"] = [0, 20, 66]
                expected = torch.full((66, K), -1, dtype=torch.int32)
                expected[own] = requests.slots()[own]
                assert torch.equal(step.select(layer), expected), "ShardQ's rows stay on their rank"
    return work


def test_the_sync_modes_divide_the_work_within_an_attention_group(tmp_path):
    installed.skip_without("sglang")
    folder = advertise_entry_points(tmp_path)
    _, first, second = run_ranks(3, in_two_groups, folder, seconds=280)
    work, whole = (
        {key: (first[key], second[key]) for key in MODES},
        int(Requests(*BUSY).windows.sum()),
    )
    assert work["replicated", "1"] == (whole, whole)
    assert work["", "0"] in (work["replicated", "1"], work["sharded", "1"])
    assert work["", "1"] == work["broadcast", "0"] == (whole, 0)
    assert max(work["sharded", "1"]) < 0.6 * whole
