"""Whole engines generate with `exact_model`, whose selections follow from a sequence alone.

Each case takes minutes. On a GPU, decode steps are CUDA graphs, and two ranks share the device.
"""

import json

import pytest
import torch

from dsa_runtime import Recording
from dsa_runtime.adapters.recording import read_recording, wait_for_recording
from dsa_runtime.adapters.transformers import attach
from tests.adapters.engines.installed import let_torchvision_import
from tests.adapters.recording.exact_model import HEADS, LAYERS, RATIO, VOCABULARY, K, expected
from tests.adapters.recording.launching import DRAFTS, SECONDS, launched
from tests.adapters.small_models import small_model
from tests.adapters.test_transformers import build, indexers
from tests.adapters.test_transformers_models import watching

pytestmark = pytest.mark.timeout(SECONDS + 60)

# An engine, its ranks, DSA_RUNTIME_SYNC, its settings, and what some request must have met.
CASES = {
    "sglang": ("sglang", 1, "", {}, "cached preempted"),
    "sglang-drafts": ("sglang", 1, "", DRAFTS["sglang"], "cached accepted rejected"),
    "sglang-tp2": ("sglang", 2, "sharded", {}, "cached preempted"),
    "sglang-dp2": ("sglang", 2, "", {"attn_dp_size": 2}, "cached"),
    "vllm": ("vllm", 1, "", {}, "cached preempted"),
    "vllm-drafts": ("vllm", 1, "", DRAFTS["vllm"], "accepted rejected"),
    "vllm-tp2": ("vllm", 2, "sharded", {}, "cached preempted"),
}


def attended_in_transformers(recording, tokens):
    """`[tokens, layers, k]`, from a model whose random indexers would select otherwise."""
    let_torchvision_import()
    sizes = {"num_hidden_layers": LAYERS, "index_n_heads": HEADS, "index_topk": K}
    model, seen = build(vocab_size=VOCABULARY, index_head_dim=128, **sizes), []
    with attach(model) as ours, ours.replay([recording]), torch.no_grad():
        for indexer in indexers(model):
            indexer.register_forward_hook(lambda _, __, result: seen.append(result[0, :-1]))
        model(torch.tensor([tokens]))
    columns = torch.stack(seen, 1)
    return columns.where(columns <= torch.arange(len(columns))[:, None, None], -1).int()


@pytest.mark.parametrize("case", CASES)
def test_recordings_are_what_attention_used_and_replay(case, device, tmp_path, monkeypatch):
    engine, ranks, sync, settings, met = CASES[case]
    monkeypatch.setenv("DSA_RUNTIME_SYNC", sync)
    with launched(tmp_path, device, engine, "generate", settings, ranks) as process:
        assert process.wait(SECONDS) == 0
    answers, folder = json.loads((tmp_path / "0.json").read_text()), tmp_path / "recordings"
    for name, answer in answers.items():
        tokens, recording = answer["tokens"], wait_for_recording(folder, name)
        selections, following = expected(tokens[:-1])
        # The text depends on every selection, so the engine's attention had these.
        assert tokens[answer["prompt"] :] == following[answer["prompt"] - 1 :], name
        assert recording.token_ids.tolist() == tokens[:-1], name
        assert torch.equal(recording.packed().indices, selections), name
        assert answer["response"] == {"start": 5, "indices": selections[5:].tolist()}, name
        assert recording.model["arithmetic"].startswith(engine)
    assert len(answers) == 14
    assert not list(folder.glob("*.error"))
    for event in met.split():
        assert any(answer[event] for answer in answers.values()), f"no request was {event}"
    recording = wait_for_recording(folder, "next turn")
    attended = attended_in_transformers(recording, answers["next turn"]["tokens"])
    assert torch.equal(attended, recording.indices)


def pooled_keys_attended_in_transformers(kind, recording, tokens):
    """As `attended_in_transformers`, for the two layers of `POOLING[kind]` that select."""
    let_torchvision_import()
    sizes = {"num_hidden_layers": LAYERS, "index_n_heads": HEADS, "index_head_dim": 128}
    if kind == "deepseek_v4":
        sizes |= {"index_topk": K, "mlp_layer_types": ["moe"] * LAYERS}
        sparse, other = "compressed_sparse_attention", "sliding_attention"
    else:
        sizes |= {"index_topk": K * RATIO, "mlp_layer_types": ["dense"] * LAYERS}
        sizes |= {"indexer_types": ["full"] * LAYERS}
        sparse, other = "indexed_attention", "linear_attention"
    model = small_model(kind, layer_types=[sparse, other, sparse], **sizes)
    with attach(model) as ours, ours.replay([recording]), watching(model) as seen, torch.no_grad():
        model(torch.tensor([tokens]))
    columns = torch.stack([seen[0][0, :-1], seen[2][0, :-1]], 1).int()
    return columns if kind == "deepseek_v4" else columns[..., RATIO - 1 :: RATIO] // RATIO


@pytest.mark.parametrize(
    ("engine", "kind", "arithmetic"),
    [
        ("sglang", "glm5_next", "rotated-ue8m0"),
        ("sglang", "deepseek_v4", "sglang-v4"),
        ("vllm", "glm5_next", "rotated-ue8m0"),
        ("vllm", "deepseek_v4", "vllm-v3.2"),
    ],
)
def test_pooled_keys_are_returned_in_turns_and_replay(engine, kind, arithmetic, tmp_path):
    script = f"pooled_{engine}"
    with launched(tmp_path, "cpu", engine, kind, {}, files=False, script=script) as process:
        assert process.wait(SECONDS) == 0
    first, second = json.loads((tmp_path / "turns.json").read_text())
    assert second["cached"] == 256
    assert engine == "sglang" or second["finish_reason"] == "abort"
    joined, tokens = Recording.join(map(read_recording, (first, second))), second["tokens"]
    selections, following = expected(tokens[:-1], tokens_per_key=RATIO)
    assert first["tokens"][270:] == following[269:279]
    assert joined.token_ids.tolist() == tokens[:-1]
    assert torch.equal(joined.indices[:, ::2], selections[:, ::2])
    assert joined.indices[:, 1].eq(-1).all()  # the config gives that layer no indexer
    assert (joined.model["tokens_per_key"], joined.model["arithmetic"]) == (RATIO, arithmetic)
    attended = pooled_keys_attended_in_transformers(kind, joined, tokens)
    assert torch.equal(attended, selections[:, ::2])
