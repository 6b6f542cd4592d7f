"""Each family's front end, from its checkpoint, beside transformers' indexer."""

import importlib
import inspect
import json

import pytest
import torch
from safetensors.torch import save_file

from dsa_runtime import DSAError, IndexerFrontEnd, TopKRuntime
from tests.indexer.cases import make_indexer
from tests.models.ambient import default_dtype
from tests.models.configs import (
    KINDS,
    MULTIMODAL,
    YARN,
    config_of,
    plain_scores,
    random_front_end,
    randomise,
    tokens,
)
from tests.models.test_front_end import SeenByTopk

pytestmark = pytest.mark.xdist_group("transformers")

CLASSES = {
    "axk2": ("AXK2Indexer", "AXK2RotaryEmbedding"),
    "hy_v4": ("HYV4Indexer", "HYV4RotaryEmbedding"),
    "hy_v4_vl": ("HYV4VLIndexer", "HYV4VLRotaryEmbedding"),
    "deepseek_v4": ("DeepseekV4Indexer", None),
    "glm5_next": ("Glm5NextTextIndexer", None),
    "qwen4": ("Qwen4TextQSAIndexer", "Qwen4TextRotaryEmbedding"),
    "qwen4_moe": ("Qwen4MoeTextQSAIndexer", "Qwen4MoeTextRotaryEmbedding"),
    "qwen4_exp": ("Qwen4ExpTextQSAIndexer", "Qwen4ExpTextRotaryEmbedding"),
}


def write(folder, config, weights, prefix):
    (folder / "config.json").write_text(json.dumps(config))
    save_file({prefix + name: v for name, v in weights.items()}, folder / "model.safetensors")


@pytest.mark.parametrize("saved_again", [False, True])
@pytest.mark.parametrize("kind", CLASSES)
def test_scores_agree_with_transformers(tmp_path, kind, saved_again):
    transformers = pytest.importorskip("transformers", "5.27")
    modeling = importlib.import_module(f"transformers.models.{kind}.modeling_{kind}")
    settings = config_of(kind)
    (tmp_path / "config.json").write_text(json.dumps(settings))
    whole = transformers.AutoConfig.from_pretrained(tmp_path)
    config, (indexer, rotary) = whole.get_text_config(), CLASSES[kind]
    theirs = randomise(getattr(modeling, indexer)(config, 3))
    root = "model.language_model" if kind in MULTIMODAL else "model"
    module = "compressor.indexer" if kind == "deepseek_v4" else "indexer"
    write(tmp_path, settings, theirs.state_dict(), f"{root}.layers.3.self_attn.{module}.")
    if saved_again:
        whole.save_pretrained(tmp_path)
    ours = IndexerFrontEnd.from_checkpoint(tmp_path, 3, dtype=torch.float32).requires_grad_(False)

    hidden, q_lora, positions = tokens(kind, 70)
    if kind in MULTIMODAL and rotary:  # as in an image, each axis has its own positions
        positions = torch.stack([positions // 9, positions * 5 % 13, positions * 3])
    given = {"hidden_states": hidden[None], "attention_mask": torch.arange(71)[None]}
    given |= dict.fromkeys(["q_resid", "q_residual"], None if q_lora is None else q_lora[None])
    given["position_ids"] = positions[..., None, :]
    if rotary:
        angles = getattr(modeling, rotary)(config)(hidden, given["position_ids"])
        given["position_embeddings"] = angles
    names = inspect.signature(theirs.forward).parameters
    with SeenByTopk() as seen:
        theirs(**{name: value for name, value in given.items() if name in names})
    scores = plain_scores(ours, (hidden, q_lora, positions))
    spread, width = scores[scores.isfinite()].std(), scores.shape[1]
    torch.testing.assert_close(scores, seen.scores[0, :, :width], rtol=0, atol=1e-4 * float(spread))
    assert spread > 0
    assert not seen.scores[0, :, width:].isfinite().any()


@pytest.mark.parametrize("kind", ["deepseek_v4", "glm5_next", "qwen4_exp", "hy_v4_vl"])
def test_a_model_that_transformers_saved_loads(tmp_path, kind):
    small_model = importlib.import_module("tests.adapters.small_models").small_model
    size = {"indexer_head_dim" if kind.startswith("qwen") else "index_head_dim": 128}
    model = small_model(kind, **size, **({"indexer_types": ["full"] * 4} if "hy" in kind else {}))
    model.save_pretrained(tmp_path)
    ours = IndexerFrontEnd.from_checkpoint(tmp_path, 3, dtype=torch.float32)
    theirs = [v for name, v in model.named_parameters() if ".3." in name and ".indexer." in name]
    assert len(theirs) == len(list(ours.parameters()))
    assert all(any(torch.equal(own, each) for each in theirs) for own in ours.parameters())


@pytest.mark.parametrize(
    ("kind", "layer", "prefix"),
    [
        ("deepseek_v4", 3, "layers.3.attn.indexer."),
        ("longcat_flash", 3, "model.layers.1.self_attn.1.indexer."),
        ("longcat_flash", 4, "model.mtp.layers.0.self_attn.indexer."),
        ("hy_v4", 4, "model.mtp_layers.0.self_attn.indexer."),
        ("qwen4", 4, "mtp.layers.0.self_attn.indexer."),
        ("glm5_next", 1, "model.language_model.layers.1.self_attn.indexer."),
    ],
)
def test_a_layer_is_found_where_its_checkpoint_keeps_it(tmp_path, kind, layer, prefix):
    weights = random_front_end(kind).state_dict()
    write(tmp_path, config_of(kind), weights, prefix)
    loaded = IndexerFrontEnd.from_checkpoint(tmp_path, layer)
    with default_dtype(torch.bfloat16):
        built = IndexerFrontEnd(config_of(kind))
    built.load_state_dict(weights)
    torch.testing.assert_close(loaded.state_dict(), built.state_dict(), rtol=0, atol=0)
    assert {each.dtype for each in loaded.parameters()} == {torch.bfloat16, torch.float32}


def test_a_layer_without_weights_or_with_two_sets_is_explained(tmp_path):
    weights = random_front_end("deepseek_v4").state_dict()
    twice = weights | {"position_bias": weights["compressor.ape"] + 1}
    write(tmp_path, config_of("deepseek_v4"), twice, "layers.3.attn.indexer.")
    with pytest.raises(DSAError, match="layer 2 has no indexer: its attention takes no selection"):
        IndexerFrontEnd.from_checkpoint(tmp_path, 2)
    with pytest.raises(DSAError, match=r"holds both .*compressor\.ape and .*position_bias"):
        IndexerFrontEnd.from_checkpoint(tmp_path, 3)


def test_longcats_indexer_forces_its_tokens_and_shares_between_attentions():
    front = random_front_end("longcat_flash", cli_factor=2)
    queries, keys, weights = front(*tokens("longcat_flash", 40))
    cache, indexer = front.new_cache(1), front.new_indexer(TopKRuntime())
    indices = indexer.select(queries, weights, cache, windows := cache.append(0, keys), layer=2)
    assert indices[-1, [0, 1, -3, -2, -1]].tolist() == [0, 1, 37, 38, 39]
    assert torch.equal(indexer.select(None, None, None, windows, layer=3), indices)


def test_a_selection_passes_through_layers_that_take_none():
    kinds = ["linear_attention", "full_attention"] * 3
    settings = {"num_hidden_layers": 6, "layer_types": kinds, "index_topk_pattern": "FFFSSF"}
    front = random_front_end("glm5_next", **settings)
    queries, keys, weights = front(*tokens("glm5_next", 40))
    cache, indexer = front.new_cache(1), front.new_indexer(make_indexer("cpu").runtime)
    indices = indexer.select(queries, weights, cache, windows := cache.append(0, keys), layer=1)
    assert torch.equal(indexer.select(None, None, None, windows, layer=3), indices)
    assert not torch.equal(indexer.select(-queries, weights, cache, windows, layer=5), indices)


@pytest.mark.parametrize("kind", ["deepseek_v4", "glm5_next", "qwen4_exp", "longcat_flash"])
def test_it_compiles_whole_and_every_parameter_has_a_gradient(kind):
    front, inputs = random_front_end(kind).requires_grad_(), tokens(kind, 14)
    compiled = torch.compile(front, backend="eager", fullgraph=True)
    assert all(map(torch.equal, compiled(*inputs), front(*inputs)))
    plain_scores(front, inputs).nan_to_num(neginf=0).square().sum().backward()
    assert all(each.grad.isfinite().all() and each.grad.any() for each in front.parameters())


@pytest.mark.parametrize("kind", KINDS)
def test_an_unknown_setting_is_refused_in_every_family(kind):
    with pytest.raises(DSAError, match="does not support index_novelty"):
        IndexerFrontEnd(config_of(kind, index_novelty=1))


QWEN_ROPE = config_of("qwen4")["text_config"]["rope_parameters"]


@pytest.mark.parametrize(
    ("kind", "changes", "message"),
    [
        ("deepseek_v4", {"compress_rope_theta": None}, "compress_rope_theta must be a positive"),
        ("deepseek_v4", {"index_source_layer_ids": [1]}, "index_source_layer_ids"),
        ("deepseek_v4", {"indexer_rope_interleave": False}, "support indexer_rope_interleave"),
        ("deepseek_v4", {"partial_rotary_factor": 0.5}, "at most 128, got 256"),
        ("glm5_next", {"qk_rope_head_dim": 64}, "qk_rope_head_dim must be 0"),
        ("glm5_next", {"index_kpool_compress": False}, "index_kpool_compress"),
        ("glm5_next", {"index_topk_pattern": "FSFF"}, "no earlier selection to reuse"),
        ("qwen4", {"indexer_kv_heads": 2}, "indexer_kv_heads must be 1"),
        ("qwen4", {"indexer_head_dim": 64}, "indexer_head_dim must be 128 or 256, got 64"),
        ("qwen4", {"rope_parameters": QWEN_ROPE | {"mrope_interleaved": False}}, "mrope_interl"),
        ("qwen4", {"rope_parameters": QWEN_ROPE | {"mrope_section": [8, 8]}}, "three counts"),
        ("hy_v4", {"rope_scaling": YARN | {"mrope_section": [12, 10, 10]}}, "mrope_section"),
        ("longcat_flash", {"index_k_norm_type": "l2"}, "'rms' or 'layer', got 'l2'"),
        ("longcat_flash", {"index_topk": None}, "positive integer index_topk"),
    ],
)
def test_a_setting_that_is_not_supported_is_refused_by_name(kind, changes, message):
    with pytest.raises(DSAError, match=message):
        IndexerFrontEnd(config_of(kind, **changes))


@pytest.mark.parametrize("kind", ["deepseek_v41", "hy_v4_flash", "minimax_m3_vl", "mistral_large4"])
def test_a_model_without_a_front_end_is_refused_by_name(kind):
    with pytest.raises(DSAError, match=f"for a front end, model_type must be .* got '{kind}'"):
        IndexerFrontEnd(config_of("axk2") | {"model_type": kind})


def test_inputs_of_another_model_are_named():
    hidden, q_lora, positions = tokens("hy_v4", 5)
    with pytest.raises(DSAError, match="q_lora must be None"):
        random_front_end("qwen4")(hidden, q_lora, positions)
    with pytest.raises(DSAError, match="q_lora must be a tensor"):
        random_front_end("hy_v4")(hidden, None, positions)
    with pytest.raises(DSAError, match=r"positions must have shape \[5\], got \[3, 5\]"):
        random_front_end("hy_v4")(hidden, q_lora, positions.expand(3, 5))
