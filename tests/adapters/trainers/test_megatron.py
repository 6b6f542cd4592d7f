"""Megatron-Core's real layers on one rank."""

import copy

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from dsa_runtime import Recording
from dsa_runtime.adapters.megatron import attach, patches
from dsa_runtime.errors import ArgumentError, DSAError, UnavailableError
from dsa_runtime.recordings.errors import RecordingError
from dsa_runtime.training import select_packed
from tests.adapters.trainers.real_megatron import (
    LAYERS,
    K,
    alone,
    attended,
    gradients,
    import_dsa,
    needs_megatron,
    on_device,
    packing,
    random_recording,
    small_gpt,
    small_hybrid,
    token_ids,
)

pytestmark = needs_megatron
FULL = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 2}
SELECTIVE = {"recompute_granularity": "selective", "recompute_modules": ["core_attn"]}
POOLED = {"dsa_indexer_kpool": 2, "dsa_indexer_topk": 2 * K, "dsa_indexer_loss_coeff": 0.0}
GLM = {
    **{"model_type": "glm_moe_dsa", "num_hidden_layers": LAYERS},
    **{"index_topk": K, "index_n_heads": 16, "index_head_dim": 128},
}
LOSSES = {
    "sparse": {},
    "summed": {"calculate_per_token_loss": True},
    "dense": {"dsa_indexer_use_sparse_loss": False},
    "no relu": {"dsa_indexer_scoring_relu": False},
    "none": {"dsa_indexer_loss_coeff": 0.0},
    "pooled": POOLED,
}


@pytest.fixture(scope="module", autouse=True)
def _one_rank():
    with alone():
        yield


@pytest.fixture
def gpt(device):
    with on_device(device):
        yield lambda **changes: small_gpt(device, **changes)


@pytest.fixture
def model():
    with on_device("cpu"):
        yield small_gpt("cpu")


def run(model, ids, lengths=None):
    packed = None if lengths is None else packing(lengths, ids.device)
    return model(ids, None, None, packed_seq_params=packed)


def as_sets(indices):
    return [set(row) - {-1} for row in indices.flatten(0, -2).tolist()]


@pytest.mark.parametrize("lengths", [None, [9, 3, 12]])
@pytest.mark.parametrize("loss", LOSSES)
def test_with_its_own_scores_the_model_trains_as_without_us(gpt, device, loss, lengths):
    model = gpt(**LOSSES[loss])
    ids = token_ids(1, 24, device=device) if lengths else token_ids(2, 14, device=device)
    tracker = import_dsa().DSAIndexerLossLoggingHelper.tracker

    def step():
        tracker.clear()
        with attended() as seen:
            logits = run(model, ids, lengths)
        logits.square().mean().backward()
        return as_sets(torch.stack(seen)), (logits, gradients(model), tracker.get("values"))

    their_sets, theirs = step()
    with attach(model, scorer="megatron"):
        our_sets, ours = step()
    assert our_sets == their_sets
    assert_close(ours, theirs, atol=2e-3, rtol=2e-2)  # the weights' gradient passes through bf16
    assert any("indexer" in name for name in ours[1]) == (loss not in ("none", "pooled"))


def test_rows_that_are_padding_stay_out_of_the_loss(gpt, device):
    model, ids, packed = gpt(), token_ids(1, 20, device=device), packing([8, 12], device)
    packed.real_token_mask_q = torch.arange(20, device=device) % 8 < 6
    model(ids, None, None, packed_seq_params=packed).mul(0).sum().backward()
    theirs = gradients(model)
    with attach(model, scorer="megatron"):
        model(ids, None, None, packed_seq_params=packed).mul(0).sum().backward()
    assert_close(gradients(model), theirs, atol=1e-5, rtol=2e-2)


def test_by_default_a_layer_selects_as_a_rollout_does(gpt, device):
    model, inputs = gpt(), []
    indexer = model.decoder.layers[2].self_attention.core_attention.indexer
    project = indexer.forward_before_topk
    indexer.forward_before_topk = lambda *given: inputs.append(project(*given)) or inputs[-1]
    with attach(model, scale_format="ue8m0"), attended() as seen:
        run(model, token_ids(2, 40, device=device))
    ends = torch.arange(1, 41, device=device)
    for entry in range(2):
        own = (each[:, entry] for each in inputs[0])
        wanted = select_packed(*own, ends * 0, ends, K, scale_format="ue8m0")
        assert torch.equal(seen[2][entry], wanted.cpu())


@pytest.mark.parametrize(("tie_break", "wanted"), [(None, [0, 1, 2, 3]), ("large", [6, 7, 8, 9])])
@pytest.mark.parametrize("scorer", ["native", "megatron"])
def test_ties_go_by_position(gpt, device, scorer, tie_break, wanted):
    model = gpt()
    model.decoder.layers[0].self_attention.core_attention.indexer.linear_wq_b.weight.data.zero_()
    with attach(model, scorer=scorer, tie_break=tie_break), attended() as seen:
        run(model, token_ids(1, 10, device=device))
    assert seen[0][0, -1].tolist() == wanted


@pytest.mark.parametrize("loss", ["sparse", "dense", "none"])
def test_a_packed_batch_replays_and_the_rest_selects_for_itself(gpt, device, loss):
    model, ids = gpt(**LOSSES[loss]), token_ids(1, 32, device=device)
    first, second = random_recording(9, 1, ids=ids[0]), random_recording(20, 2)
    with attach(model) as ours, attended() as seen:
        run(model, ids, [10, 0, 14, 8])
        with ours.replay([first, second, None]):
            run(model, ids, [10, 0, 14, 8])
    for layer in range(LAYERS):
        rows, later = seen[LAYERS + layer][0], second.rows(layer, 0, 14)
        assert torch.equal(rows[:9], first.rows(layer))
        assert torch.equal(rows[10:24], later.where(later < 0, later + 10))
        assert torch.equal(rows[24:], seen[layer][0, 24:])
    assert torch.equal(seen[LAYERS][0, 9], seen[0][0, 9])


def test_a_recording_replays_in_another_layout_and_on_other_weights(gpt, device):
    model, ids = gpt(dsa_indexer_topk_freq=2), token_ids(2, 12, device=device)
    with attach(model) as ours:
        with ours.record() as recordings, attended() as seen:
            rollout = run(model, ids)
        for name, weight in model.named_parameters():
            if "linear_wq_b" in name:
                weight.data.neg_()
        assert not torch.allclose(run(model, ids), rollout, atol=1e-2)
        with ours.replay(recordings):
            assert_close(
                run(model, ids.view(1, 24), [12, 12]).view_as(rollout), rollout, atol=1e-4, rtol=0
            )
    for entry, recording in enumerate(recordings):
        assert torch.equal(recording.indices, torch.stack(seen, 2)[entry])
        assert torch.equal(recording.token_ids, ids[entry].cpu())


def test_pools_replay_before_megatron_expands_them(gpt, device):
    model, recordings = gpt(**POOLED), [random_recording(n, n, per_key=2) for n in (13, 17)]
    with attach(model) as ours, ours.replay(recordings), ours.record() as again, attended() as seen:
        run(model, token_ids(1, 30, device=device), [13, 17])
    pools = recordings[1].rows(3)[16].tolist()
    assert seen[3][0, 29].tolist() == [13 + 2 * g + i for g in pools for i in (0, 1)] + [29]
    assert [each.compare(other) for each, other in zip(again, recordings, strict=True)] == [
        None
    ] * 2


@pytest.mark.parametrize("frequency", [1, 2])
@pytest.mark.parametrize("recompute", [FULL, SELECTIVE], ids=["full", "selective"])
@pytest.mark.parametrize("order", ["first first", "last first", "together"])
def test_recomputation_replays_its_own_micro_batch(gpt, device, recompute, frequency, order):
    """The same tokens each time, so only the pass itself can tell which recording is meant."""
    sources = [layer - layer % frequency for layer in range(LAYERS)]
    batches = [[random_recording(12, seed, sources=sources)] for seed in (1, 2)]
    ids, found = token_ids(1, 12, device=device), []
    for changes in ({}, recompute):
        model, losses = gpt(dsa_indexer_topk_freq=frequency, **changes), []
        with attach(model) as ours, attended() as seen:
            for weight, batch in enumerate(batches, 1):
                with ours.replay(batch):
                    losses.append(run(model, ids).square().mean() * weight)
            losses.append(run(model, ids).mean())
            orders = {"first first": losses, "last first": losses[::-1], "together": [sum(losses)]}
            for loss in orders[order]:
                loss.backward()
        assert len(seen) == LAYERS * (6 if changes else 3)
        found.append(gradients(model))
    assert_close(*found, atol=1e-5, rtol=1e-4)


def test_training_on_a_replay_lowers_the_indexers_loss(gpt, device):
    model, ids = gpt(**FULL), token_ids(1, 24, device=device)
    indexers = [each for name, each in model.named_parameters() if "indexer" in name]
    optimizer, losses = torch.optim.SGD(indexers, 0.5), []
    tracker = import_dsa().DSAIndexerLossLoggingHelper.tracker
    with attach(model) as ours:
        for _ in range(4):
            tracker.clear()
            with ours.replay([random_recording(23, 0)]):
                logits = run(model, ids)
            logits.mean().backward()
            losses.append(float(tracker["values"].sum()))
            optimizer.step()
            model.zero_grad()
    assert losses[-1] < 0.8 * losses[0]


@pytest.mark.parametrize("frequency", [1, 2])
@pytest.mark.parametrize("training", [True, False])
def test_no_fused_selection_runs_but_fused_attention_does(model, monkeypatch, frequency, training):
    """The backend only notes which of its kernels Megatron asks for."""
    from megatron.core.transformer.experimental_attention_variant import dsa_kernels

    model, asked = small_gpt("cpu", dsa_indexer_topk_freq=frequency).train(training), set()
    monkeypatch.setattr(dsa_kernels, "use_fused_dsa_kernels", lambda config: True)
    monkeypatch.setattr(dsa_kernels, "_resolve_fused_hook", lambda _, name: asked.add(name))
    with attach(model):
        run(model, token_ids(1, 8))
    assert asked == {"run_fused_absorbed_sparse_attention"}
    run(model, token_ids(1, 8))
    assert ("run_fused_qk_topk_with_loss" if training else "run_fused_qk_topk") in asked
    assert ("run_fused_dsa_attention" in asked) == (frequency == 1)


def core_call(model, mask, tokens=10):
    """One `DSAttention` by itself, with a key and a value for each head, and an explicit mask."""
    torch.manual_seed(0)
    query, key, value = torch.randn(3, tokens, 2, 4, 8)
    inputs = query, key, value, mask, torch.randn(tokens, 2, 32), torch.randn(tokens, 2, 16)
    return model.decoder.layers[1].self_attention.core_attention(*inputs)


def test_a_batch_that_is_padded_on_the_left(model):
    mask = torch.ones(2, 1, 10, 10, dtype=torch.bool).triu(1)
    mask[1, :, :, :3] = True
    core_call(model, mask).sum().backward()
    theirs, recordings = gradients(model), [random_recording(10, 1), random_recording(7, 2)]
    with attach(model, scorer="megatron") as ours:
        core_call(model, mask).sum().backward()
        assert_close(gradients(model), theirs, atol=1e-5, rtol=2e-2)
        with ours.replay(recordings), attended() as seen:
            core_call(model, mask)
        rows = recordings[1].rows(1)
        assert torch.equal(seen[0][1, 3:], rows.where(rows < 0, rows + 3))
        assert (seen[0][1, :3] == -1).all()
        mask[0, 0, 8, 4] = True
        with pytest.raises(ArgumentError, match="one unbroken range"):
            core_call(model, mask)


def test_a_layer_that_predicts_a_further_token_selects_for_itself(model, monkeypatch):
    needs_transformer_engine = "multi_token_prediction.is_inference_column_parallel_linear"
    monkeypatch.setattr(f"megatron.core.transformer.{needs_transformer_engine}", lambda _: False)
    model, ids = small_gpt("cpu", mtp_num_layers=1), token_ids(1, 16)
    recording = random_recording(16, 0)
    with (
        attach(model) as ours,
        ours.replay([recording]),
        ours.record() as again,
        attended() as seen,
    ):
        model(ids, torch.arange(16)[None], None, labels=ids)
    assert len(seen) == LAYERS + 1
    assert not torch.equal(seen[-1][0], recording.rows(0))
    assert again[0].compare(recording) is None


def test_a_hybrid_model_replays_in_the_layers_that_are_named(gpt, device):
    model, ids = small_hybrid(device, **FULL), token_ids(1, 12, device=device)
    recording = random_recording(12, 0, ids=ids[0])
    with attach(model, layers=range(0, 2 * LAYERS, 2)) as ours, attended() as seen:
        with ours.replay([recording]):
            logits = run(model, ids)
        logits.sum().backward()
        with pytest.raises(RecordingError, match="of other tokens"), ours.replay([recording]):
            run(model, ids.flip(1))
    assert torch.equal(torch.stack(seen[:LAYERS], 2)[0], recording.indices)
    assert torch.equal(torch.stack(seen[LAYERS:][::-1], 2)[0], recording.indices)


def repeating():
    rows = random_recording(12, 0).indices
    rows[7, 1] = 2
    return Recording(rows)


@pytest.mark.parametrize(
    ("recordings", "message"),
    [
        (lambda: [None, None], "2 recordings, but this batch has 1"),
        (lambda: [random_recording(12, 0, k=3)], "k=3, but the model has 4 layers and k=4"),
        (lambda: [random_recording(12, 0, sources=[0])], "has 1 layers"),
        (lambda: [random_recording(12, 0, per_key=2)], "token 0 of layer 0 has nothing"),
        (lambda: [random_recording(12, 0, ids=token_ids(1, 12, seed=5)[0])], "of other tokens"),
        (lambda: [repeating()], "token 7 of layer 1 holds position 2 more than once"),
        (lambda: ["a.safetensors"], "takes Recordings, got str"),
    ],
)
def test_a_recording_that_does_not_fit_is_refused(model, recordings, message):
    with attach(model) as ours:
        before = run(model, token_ids(1, 12))
        with pytest.raises(DSAError, match=message), ours.replay(recordings()):
            run(model, token_ids(1, 12))
        assert torch.equal(run(model, token_ids(1, 12)), before)


@pytest.mark.parametrize(
    ("name", "value"), [("overlap_moe_expert_parallel_comm", True), ("cuda_graph_impl", "local")]
)
def test_a_schedule_that_would_miss_the_block_is_refused(model, name, value):
    ours = attach(model)
    setattr(model.config, name, value)
    for block in (ours.record(), ours.replay([])):
        with pytest.raises(RecordingError, match=name), block:
            pass


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_checkpoint_around_the_attached_module_needs_the_block(model, reentrant):
    layer, hidden = model.decoder.layers[0], torch.randn(12, 1, 32, requires_grad=True)
    recording = random_recording(12, 0)
    with attach(layer) as ours:
        with ours.replay([recording]), attended() as seen:
            outputs = [
                checkpoint(lambda x: layer(x, None)[0], hidden, use_reentrant=reentrant)
                for _ in "ab"
            ]
            outputs[0].sum().backward()
        assert [torch.equal(each[0], recording.rows(0)) for each in seen] == [True] * 3
        with pytest.raises(RecordingError, match="cannot tell which forward pass"):
            outputs[1].sum().backward()


def test_recomputing_after_detach_is_refused(model):
    recomputing = small_gpt("cpu", **FULL)
    with attach([model, recomputing]):
        plain, late = (run(each, token_ids(1, 8)).sum() for each in (model, recomputing))
    plain.backward()
    with pytest.raises(ArgumentError, match="has been detached"):
        late.backward()


def test_detaching_gives_the_model_and_its_copies_their_own_selection(model):
    layer, hidden = model.decoder.layers[0], torch.randn(12, 1, 32)
    before = layer(hidden, None)[0]
    shared = {
        id(each.pg_collection): each.pg_collection
        for each in layer.modules()
        if hasattr(each, "pg_collection")
    }
    with attach(layer) as ours:
        groups = {id(group): group for each in shared.values() for group in vars(each).values()}
        twin = copy.deepcopy(layer, shared | groups)
        with ours.replay([random_recording(12, 0)]):
            assert not torch.equal(layer(hidden, None)[0], before)
            inside = twin(hidden, None)[0]
        assert torch.equal(inside, layer(hidden, None)[0]), "a copy takes no part in the block"
        with pytest.raises(ArgumentError, match="already attached"):
            attach(model)
    assert all(torch.equal(each(hidden, None)[0], before) for each in (layer, twin))
    assert not any("forward" in vars(each) for each in layer.modules())


def test_a_second_micro_batch_in_one_recording_is_refused(model):
    with attach(model) as ours, ours.record():
        run(model, token_ids(1, 8))
        with pytest.raises(RecordingError, match="ran twice"):
            run(model, token_ids(1, 8))


def test_a_stage_without_attention_runs_the_same_code(model):
    model.config.pipeline_model_parallel_size = 2
    ours = attach(model.embedding)
    with ours.replay([random_recording(8, 0)]), ours.record() as recordings:
        model.embedding(token_ids(1, 8), None)
    assert recordings == []


def test_what_cannot_be_attached_is_named(model):
    for given, options, message in [
        (torch.nn.Linear(2, 2), {}, "no DSAttention"),
        ("model", {}, "a module or a list"),
        (small_gpt("cpu", dsa_indexer_n_heads=4), {}, "has 4 of size 128.*scorer='megatron'"),
        ([model, small_gpt("cpu", dsa_indexer_topk=8)], {}, "select 4 and 8 keys"),
        (model, {"scorer": "cudnn"}, "scorer must be"),
        (model, {"tie_break": "first"}, "tie_break"),
        (model, {"scale_format": "e5m2"}, "scale_format"),
        (model, {"layers": [0, 1, 2]}, "leaves out 3"),
        (model, {"layers": 4}, "must list"),
        (model, {"arithmetic": "vllm"}, "pass hf_config too"),
        (model, {"arithmetic": "vlm-v3.2"}, "arithmetic"),
        (model, {"arithmetic": "vllm-v3.2", "scorer": "megatron"}, "takes no arithmetic"),
        (model, {"layers": [1, 0, 2, 3]}, "must ascend"),
    ]:
        with pytest.raises(DSAError, match=message):
            attach(given, **options)
    assert "forward" not in vars(model)


@pytest.mark.parametrize(
    ("module", "name"), [("csa", "CompressedSparseAttention"), ("dsa_gqa", "DSGQACoreAttention")]
)
def test_megatrons_other_sparse_attentions_are_refused(model, module, name):
    kind = getattr(pytest.importorskip(f"{patches.VARIANTS}.{module}"), name)
    model.other = kind.__new__(kind)
    torch.nn.Module.__init__(model.other)
    with pytest.raises(ArgumentError, match=name):
        attach(model)


def test_a_megatron_that_selects_in_a_new_way_is_refused(model, monkeypatch):
    dsa, indices = import_dsa(), torch.zeros(1, 8, K, dtype=torch.int64)
    with attach(model.eval()):
        monkeypatch.setattr(dsa, "fused_qk_topk_naive", lambda *given, **named: (None, indices))
        with pytest.raises(UnavailableError, match="a way that dsa-runtime does not know"):
            run(model, token_ids(1, 8))
    with pytest.raises(UnavailableError, match=r"takes \(given named\).*tested with"):
        patches.replace_functions.__wrapped__()


@pytest.mark.parametrize("declared", ["cu_seqlens", "real_token_mask_q", "padding_mask", "mask"])
def test_padding_that_the_batch_declares_needs_no_rows_and_gets_none(gpt, device, declared):
    model, ids = gpt(), token_ids(1, 24, device=device)
    is_padding, real = torch.arange(24, device=device) % 12 >= 7, [7, 7]
    packed, mask, options = packing([12, 12], device), None, {}
    if declared == "cu_seqlens":
        packed.cu_seqlens_q_padded = packed.cu_seqlens_kv_padded = packed.cu_seqlens_q
        packed.cu_seqlens_q = packed.cu_seqlens_kv = packing(real, device).cu_seqlens_q
    elif declared == "real_token_mask_q":
        packed.real_token_mask_q = ~is_padding
    else:
        ids, packed, is_padding = ids.view(2, 12), None, is_padding.view(2, 12)
        if declared == "padding_mask":
            options["padding_mask"] = is_padding
        else:
            mask = torch.ones(12, 12, device=device).triu(1).bool() | is_padding[:, None, None]
    recordings = [random_recording(6, seed) for seed in (1, 2)]
    with attach(model) as ours:
        with ours.replay(recordings), ours.record() as again:
            model(ids, None, mask, packed_seq_params=packed, **options)
        short = pytest.raises(RecordingError, match="has 5 tokens, but its sequence has 7")
        with short, ours.replay([recordings[0], recordings[1][:5]]):
            model(ids, None, mask, packed_seq_params=packed, **options)
    for found, recording in zip(again, recordings, strict=True):
        assert found.shape[0] == 7
        assert torch.equal(found.indices[:6], recording.indices)


@pytest.mark.parametrize(
    ("options", "recorded", "expected"),
    [
        ({}, "vllm-v3.2", "vllm-v3.2"),
        ({}, "sglang-unfused", "sglang-unfused"),
        ({"hf_config": GLM}, None, "sglang-fused"),
        ({"hf_config": GLM}, "vllm-v3.2", "vllm-v3.2"),
        ({"hf_config": GLM, "arithmetic": "vllm"}, None, "vllm-v3.2"),
        ({"arithmetic": "rotated-ue8m0"}, "vllm-v3.2", "rotated-ue8m0"),
    ],
)
def test_the_rollouts_arithmetic_replaces_megatrons_rotation(
    gpt, device, options, recorded, expected
):
    model, inputs = gpt(dsa_indexer_rotate_activation=True), []
    indexer = model.decoder.layers[0].self_attention.core_attention.indexer
    project = indexer.forward_before_topk
    indexer.forward_before_topk = lambda *given: inputs.append(project(*given)) or inputs[-1]
    recording = random_recording(3, 0)
    recording.model = recorded and {"arithmetic": recorded}
    with attach(model, **options) as ours, ours.replay([None, recording]), attended() as seen:
        run(model, token_ids(1, 64, device=device), [60, 4]).sum().backward()
    ends, own = torch.arange(1, 61, device=device), [each[:60, 0] for each in inputs[0]]
    wanted, plain = (select_packed(*own, ends * 0, ends, K, arithmetic=x) for x in (expected, None))
    assert torch.equal(seen[0][0, :60], wanted.cpu())
    assert expected == "sglang-fused" or not torch.equal(wanted, plain)


@pytest.mark.parametrize("reentrant", [True, False])
def test_backward_in_another_block_replays_what_its_own_pass_did(model, reentrant):
    layer, hidden = model.decoder.layers[0], torch.randn(2, 12, 1, 32, requires_grad=True)
    recordings, outputs = [random_recording(12, seed) for seed in (1, 2)], []
    with attach(layer) as ours:
        with ours.replay(recordings[:1]):
            first = checkpoint(lambda x: layer(x, None)[0], hidden[0], use_reentrant=reentrant)
        with ours.replay(recordings[1:]):
            outputs.append(layer(hidden[1], None))
            with attended() as seen:
                first.sum().backward()
    assert torch.equal(seen[0][0], recordings[0].rows(0))


def test_a_dummy_mask_declares_no_padding(model):
    recording = random_recording(12, 0)
    with attach(model) as ours, ours.replay([recording]), attended() as seen:
        model(token_ids(1, 12), None, torch.ones(1, 1, 12, 12, dtype=torch.bool))
    assert torch.equal(seen[0][0], recording.rows(0))


def test_a_length_past_the_sequence_is_refused(model):
    refused = pytest.raises(RecordingError, match="is 120, but that sequence has 12")
    with attach(model) as ours, refused, ours.replay([random_recording(12, 0)], lengths=[120]):
        run(model, token_ids(1, 12))
