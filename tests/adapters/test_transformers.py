"""Small random models. engines/engines.mk runs these with the newest release too."""

import contextlib
import copy
import pickle

import pytest
import torch

from dsa_runtime import (
    Capabilities,
    DSAError,
    Recording,
    RecordingError,
    RuntimeConfig,
    register_backend,
    select_topk,
)
from dsa_runtime.adapters.transformers import attach
from dsa_runtime.topk import registry
from tests.comm.engine import engine_group
from tests.ranks import run_ranks
from tests.selection_checks import seeded

pytestmark = pytest.mark.xdist_group("transformers")

K, LAYERS, NEW = 8, 3, 6
PROMPTS = (19, 5, 12)
SIZES = {
    **{"vocab_size": 128, "hidden_size": 64, "intermediate_size": 64, "moe_intermediate_size": 32},
    **{"num_hidden_layers": LAYERS, "num_attention_heads": 4, "num_key_value_heads": 4},
    **{"n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1},
    **{"first_k_dense_replace": 1, "q_lora_rank": 32, "kv_lora_rank": 16, "v_head_dim": 16},
    **{"qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "index_head_dim": 16, "index_topk": K},
    **{"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None, "initializer_range": 0.2},
    "index_n_heads": 32,  # a score is exactly zero, and may tie, only if every head's ReLU is
}
EXTRA = {"glm_moe_dsa": {"indexer_types": ["full", "shared", "full"]}}


def build(kind="deepseek_v32", attention="sdpa", **changes):
    transformers = pytest.importorskip("transformers", minversion="5.17")
    config = transformers.AutoConfig.for_model(kind, **SIZES | EXTRA.get(kind, {}) | changes)
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(
        config, attn_implementation=attention
    ).eval()


def indexers(model):
    return [module for module in model.modules() if type(module).__name__.endswith("Indexer")]


def padded(sequences, side):
    ids = torch.nn.utils.rnn.pad_sequence(sequences, batch_first=True, padding_side=side)
    ones = [torch.ones_like(each) for each in sequences]
    mask = torch.nn.utils.rnn.pad_sequence(ones, batch_first=True, padding_side=side)
    return {"input_ids": ids, "attention_mask": mask}


def prompts(device="cpu"):
    return [torch.randint(2, 128, (n,), generator=seeded(n)).to(device) for n in PROMPTS]


def generate(model, **options):
    batch = padded(prompts(model.device), "left")
    options["suppress_tokens"] = [0]  # the pad token's embedding is zero, so all its scores tie
    return model.generate(**batch, max_new_tokens=NEW, do_sample=False, **options)


def whole_sequences(generated):
    return [row[-(length + NEW) :] for row, length in zip(generated, PROMPTS, strict=True)]


def scramble_indexers(model, seed):
    for indexer in indexers(model):
        weight = indexer.wq_b.weight
        weight.data.copy_(torch.randn(weight.shape, generator=seeded(seed)))


@contextlib.contextmanager
def watching(model):
    """What the first layer's indexer hands to attention."""
    seen = []
    with indexers(model)[0].register_forward_hook(lambda _, __, result: seen.append(result)):
        yield seen


@pytest.mark.parametrize(
    ("kind", "attention", "options"),
    [
        ("deepseek_v32", "sdpa", {}),
        ("deepseek_v32", "eager", {}),
        ("deepseek_v32", "sdpa", {"use_cache": False}),
        ("deepseek_v32", "sdpa", {"cache_implementation": "static", "disable_compile": True}),
        ("glm_moe_dsa", "sdpa", {}),
        ("glm_moe_dsa", "eager", {}),
        ("hy_v4", "eager", {}),
        ("axk2", "sdpa", {}),
    ],
)
def test_it_generates_the_stock_tokens(kind, attention, options, device):
    model = build(kind, attention).to(device)
    stock = generate(model, **options)
    with attach(model) as ours:
        with watching(model) as seen, ours.record() as recordings:
            assert torch.equal(generate(model, **options), stock)
        assert seen[-1][0, -1].diff().gt(0).all(), "ours is ascending; torch's is best first"
        scramble_indexers(model, 1)
        assert not torch.equal(generate(model, **options), stock), "the selection has to matter"
        with ours.replay(recordings):
            assert torch.equal(generate(model, **options), stock)


def test_ties_go_to_the_first_tokens_until_it_is_undone():
    model, ids = build(), prompts()[0][None]
    indexers(model)[0].weights_proj.weight.data.zero_()
    with watching(model) as seen:
        model(ids)
        ours = attach(model)
        with pytest.raises(DSAError, match="already attached"):
            attach(model)
        model(ids)
        ours.detach()
        ours.detach()
        model(ids)
    stock, attached, undone = seen
    assert attached[0, -1].tolist() == list(range(K)) != stock[0, -1].tolist()
    assert torch.equal(undone, stock)
    assert not any("forward" in vars(indexer) for indexer in indexers(model))


def test_a_copy_of_the_model_uses_its_own_weights():
    model = build()
    with attach(model):
        expected, twin = generate(model), copy.deepcopy(model)
        scramble_indexers(model, 1)
        assert torch.equal(generate(twin), expected)
    assert torch.equal(generate(twin), expected)


@pytest.mark.parametrize("layout", ["left", "right", "packed", "checkpointed"])
@pytest.mark.parametrize("kind", ["deepseek_v32", "glm_moe_dsa"])
def test_training_replays_what_generation_recorded(kind, layout, tmp_path, device):
    model = build(kind).to(device)
    with attach(model) as ours:
        with ours.record() as recordings:
            rollout = generate(model, output_logits=True, return_dict_in_generate=True)
        assert [r.indices.shape for r in recordings] == [(n + NEW - 1, LAYERS, K) for n in PROMPTS]
        reuses = torch.equal(recordings[0].indices[:, 0], recordings[0].indices[:, 1])
        assert reuses == (kind == "glm_moe_dsa")
        recordings[0].save(tmp_path / "first")
        recordings[0] = Recording.load(tmp_path / "first")

        scramble_indexers(model.train(), 1)
        sequences = whole_sequences(rollout.sequences)
        batch = padded(sequences, "left" if layout == "left" else "right")
        real = batch["attention_mask"].bool()
        batch["position_ids"] = (real.cumsum(1) - 1).clamp(min=0)
        if layout == "packed":
            batch = {name: batch[name][real][None] for name in ("input_ids", "position_ids")}
            real = torch.ones_like(batch["input_ids"]).bool()
            bounds = torch.tensor([0, *map(len, sequences)], device=device).cumsum(0).int()
            batch |= {"cu_seq_lens_q": bounds, "cu_seq_lens_k": bounds}
        if layout == "checkpointed":
            model.gradient_checkpointing_enable()
        with ours.replay(recordings), ours.record() as again:
            result = model(**batch, labels=batch["input_ids"], use_cache=False)
            result.loss.backward()

    logits = result.logits[real].split([len(each) for each in sequences])
    for row, (first, second) in enumerate(zip(recordings, again, strict=True)):
        assert torch.equal(second.indices[:-1], first.indices)
        generated = torch.stack(rollout.logits)[:, row]
        torch.testing.assert_close(logits[row][-NEW - 1 : -1], generated, atol=1e-3, rtol=1e-3)
    for layer in model.model.layers:
        gradient = layer.self_attn.q_b_proj.weight.grad
        assert gradient.isfinite().all()
        assert gradient.any()


def test_a_recording_of_something_else_is_refused():
    model, ids = build(), prompts()[0][None]
    with attach(model) as ours:
        with ours.record() as recordings:
            model(ids)
        indices = recordings[0].indices
        for wrong, message in [
            ([indices, indices], "2 recordings, but this batch has 1"),
            ([indices[:10]], "has 10 tokens, but its sequence has 19"),
            ([indices[:, :2]], "2 layers and k=8, but the model has 3"),
            ([indices.flip(0)], "does not match this run: token 0 of layer 0"),
        ]:
            with pytest.raises(RecordingError, match=message), ours.replay(map(Recording, wrong)):
                model(ids)
        with ours.record():
            model(ids)
            with pytest.raises(RecordingError, match="one batch at a time"):
                model(ids.repeat(2, 1))
    with pytest.raises(DSAError, match="detached"), ours.record():
        pass


@pytest.mark.parametrize("use_cache", [True, False])
def test_beam_search_generates_but_is_not_recorded(use_cache):
    model, options = build(), {"num_beams": 2, "use_cache": use_cache}
    stock = generate(model, **options)
    with attach(model) as ours:
        with pytest.raises(RecordingError, match="beam search"), ours.record():
            generate(model, **options)
        assert torch.equal(generate(model, **options), stock)


def cache_of(output):
    name = "cache" if "cache" in output else "past_key_values"
    return {name: output[name]}


@torch.no_grad()
def test_a_recording_that_would_lose_tokens_is_refused():
    model, (longest, short, middle) = build(), (each[None] for each in prompts())
    with attach(model) as ours:
        for first, second in [(short, middle), (longest, longest[:, :10])]:
            with ours.record():
                model(first)
                with pytest.raises(RecordingError, match="row 0 now holds another sequence"):
                    model(second)
        with ours.record():
            filled = cache_of(model(longest[:, :10]))
            (twin,) = copy.deepcopy(filled).values()
        twin.reorder_cache(torch.tensor([0]))
        assert not any("reorder_cache" in vars(each) for each in filled.values())
        with pytest.raises(RecordingError, match="at token 10, but 0 are recorded"), ours.record():
            model(longest[:, 10:], **filled)


@pytest.mark.parametrize("options", [{"prompt_lookup_num_tokens": 3}, {"prefill_chunk_size": 4}])
def test_drafts_and_chunks_record_what_one_pass_selects(options):
    model, ids = build(), prompts()[0].repeat(1, 2)
    with attach(model) as ours:
        with ours.record() as generated:
            ids = model.generate(ids, max_new_tokens=NEW, do_sample=False, **options)
        with ours.record() as whole:
            model(ids)
    assert torch.equal(generated[0].indices[: ids.shape[1] - 1], whole[0].indices[:-1])


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointed_layers_replay_in_a_backward_after_the_block(reentrant):
    model, batches = build().train(), [each[None] for each in prompts()[::2]]

    def loss(ids):
        return model(ids, labels=ids, use_cache=False).loss

    def gradient(recordings):
        model.zero_grad()
        total = loss(batches[0])
        for ids, recorded in zip(batches, recordings, strict=True):
            with ours.replay(recorded):
                total = total + loss(ids)
        total.backward()
        return model.model.layers[0].self_attn.q_b_proj.weight.grad

    with attach(model) as ours:
        recordings = []
        for ids in batches:
            with ours.record() as recorded:
                loss(ids)
            recordings.append(recorded)
        scramble_indexers(model, 1)
        expected = gradient(recordings)
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        torch.testing.assert_close(gradient(recordings), expected)


def test_a_backend_needs_the_models_k_and_no_other(monkeypatch):
    monkeypatch.setattr(registry, "_BACKENDS", dict(registry._BACKENDS))
    register_backend("fits", select_topk, Capabilities(k=range(K, K + 1)))
    register_backend("misfits", select_topk, Capabilities(k=range(1, K)))
    model, short = build(), prompts()[1][None]
    stock = model(short).logits
    with attach(model, config=RuntimeConfig(backend="fits")):
        assert torch.equal(model(short).logits, stock)
    with pytest.raises(DSAError, match="only a k of 1 to 7, got 8"):
        attach(model, config=RuntimeConfig(decode_backend="misfits"))


def test_mistakes_are_named():
    model = build()
    with pytest.raises(DSAError, match="must be a RuntimeConfig, got dict"):
        attach(model, config={"backend": "torch"})
    with pytest.raises(DSAError, match="device is 'cuda', but the model is on cpu"):
        attach(model, config=RuntimeConfig(device="cuda"))
    with attach(model) as ours:
        with pytest.raises(DSAError, match="got NoneType"), ours.replay(None):
            pass
        with pytest.raises(DSAError, match="cannot be pickled; detach"):
            pickle.dumps(model)


def test_a_model_that_we_cannot_select_for_is_refused():
    with pytest.raises(DSAError, match="Linear has no DSA indexer"):
        attach(torch.nn.Linear(1, 1))
    model = build()
    own = indexers(model)[0].forward = lambda *_, **__: None
    with attach(model), pytest.raises(DSAError, match="called topk 0 times"):
        model(prompts()[0][None])
    assert indexers(model)[0].forward is own


def generate_in_a_group(rank):
    group, model = engine_group(rank, "gloo", [(0, 1)]), build()
    scramble_indexers(model, rank)
    alone = generate(model).tolist()
    with attach(model, group):
        return alone, generate(model).tolist()


def test_a_group_attends_to_its_leaders_tokens():
    pytest.importorskip("transformers", minversion="5.17")
    (leader_alone, leader), (follower_alone, follower) = run_ranks(2, generate_in_a_group)
    assert leader == follower == leader_alone != follower_alone
