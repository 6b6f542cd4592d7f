import importlib
import inspect
import json

import pytest
import torch
from safetensors.torch import save_file

from dsa_runtime import DSAError, IndexerFrontEnd, LayerReuse
from tests.indexer.cases import FP8, normal

pytestmark = pytest.mark.xdist_group("transformers")

SIZES = {
    "hidden_size": 160,
    "q_lora_rank": 48,
    "index_n_heads": 16,
    "index_head_dim": 128,
    "qk_rope_head_dim": 64,
    "index_topk": 8,
    "max_position_embeddings": 163_840,
}
CONFIG = {"model_type": "deepseek_v32", "rope_theta": 10_000, **SIZES}
YARN = {"type": "yarn", "factor": 40, "original_max_position_embeddings": 4096}
PREFIX = "model.layers.3.self_attn.indexer."
# E8M0 came with torch 2.7.
SCALE_DTYPES = [getattr(torch, n) for n in ("float32", "float8_e8m0fnu") if hasattr(torch, n)]
FP8_KEYS = {"wk.weight": torch.zeros(128, 160).to(FP8)}


def random_weights():
    shapes = {name: v.shape for name, v in IndexerFrontEnd(CONFIG).state_dict().items()}
    return {
        name: normal(seed, *shape, dtype=torch.float32) * shape[-1] ** -0.5
        for seed, (name, shape) in enumerate(shapes.items())
    }


def write_checkpoint(folder, config, weights):
    (folder / "config.json").write_text(json.dumps(config))
    save_file({PREFIX + name: v for name, v in weights.items()}, folder / "model.safetensors")


@pytest.mark.parametrize(
    ("model", "name", "rope"),
    [
        (
            "deepseek_v32",
            "DeepseekV32",
            {"rope_scaling": {**YARN, "mscale": 1, "mscale_all_dim": 1}},
        ),
        ("deepseek_v32", "DeepseekV32", {"rope_scaling": {**YARN, "beta_fast": 16}}),
        (
            "deepseek_v32",
            "DeepseekV32",
            {"rope_scaling": YARN, "original_max_position_embeddings": 512},
        ),
        ("glm_moe_dsa", "GlmMoeDsa", {"rope_parameters": {"rope_theta": 1e6}}),
    ],
)
def test_it_agrees_with_transformers(tmp_path, model, name, rope):
    transformers = pytest.importorskip("transformers", "5.17")
    modeling = importlib.import_module(f"transformers.models.{model}.modeling_{model}")
    write_checkpoint(tmp_path, CONFIG | rope | {"model_type": model}, random_weights())
    config = transformers.AutoConfig.from_pretrained(tmp_path)
    theirs = getattr(modeling, f"{name}Indexer")(config, 3)
    theirs.load_state_dict(random_weights())
    ours = IndexerFrontEnd.from_checkpoint(tmp_path, 3, dtype=torch.float32)

    hidden, q_lora = (normal(n, 40, n, dtype=torch.float32) for n in (160, 48))
    positions = torch.arange(40) * 97
    angles = getattr(modeling, f"{name}RotaryEmbedding")(config)(hidden, positions[None])
    causal = torch.ones(40, 40, dtype=torch.bool).tril()
    masking = [torch.arange(41)[None]]  # later releases take running counts of the tokens
    if "position_ids" in inspect.signature(theirs.forward).parameters:
        masking = [causal[None], positions[None]]
    with SeenByTopk() as seen:
        theirs(hidden[None], q_lora[None], angles, *masking)
    queries, keys, weights = ours(hidden, q_lora, positions)
    scores = torch.einsum("th,ths->ts", weights, (queries @ keys.T).relu())
    torch.testing.assert_close(scores[causal], seen.scores[0][causal], rtol=0, atol=1e-4)
    assert scores.std() > 0.05


class SeenByTopk(torch.overrides.TorchFunctionMode):
    """transformers returns only indices, so catch its scores on their way into topk."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function.__name__ == "topk":
            self.scores = args[0]
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("scale_dtype", SCALE_DTYPES)
def test_fp8_weights_load_from_the_one_shard_that_holds_them(tmp_path, scale_dtype):
    weights, scales = random_weights(), torch.tensor([[0.5, 4.0]]).to(scale_dtype)
    stored = (weights["wk.weight"] * 10).to(FP8)
    weights |= {"wk.weight": stored, "wk.weight_scale_inv": scales}
    write_checkpoint(tmp_path, CONFIG | {"index_topk_freq": 2}, weights)
    places = {PREFIX + name: "model.safetensors" for name in weights} | {"other": "absent"}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    module = IndexerFrontEnd.from_checkpoint(tmp_path, 3)
    assert torch.equal(module.wk.weight[:, :128], stored.bfloat16()[:, :128] / 2)
    assert torch.equal(module.wk.weight[:, 128:], stored.bfloat16()[:, 128:] * 4)
    assert (module.k, module.reuse) == (8, LayerReuse(2))
    with pytest.raises(DSAError, match="reuses the selection of layer 1"):
        IndexerFrontEnd.from_checkpoint(tmp_path, 2)


def test_bfloat16_keeps_the_angles_of_late_positions(device):
    module = IndexerFrontEnd(CONFIG).to(device)
    module.load_state_dict(random_weights())
    inputs = normal(0, 4, 160, device=device), normal(1, 4, 48, device=device)
    positions = torch.arange(160_000, 160_004, device=device)
    expected = module(*inputs, positions)
    for got, wanted in zip(module.bfloat16()(*inputs, positions), expected, strict=True):
        assert (got - wanted).norm() < 0.02 * wanted.norm()


@pytest.mark.parametrize(
    ("changes", "weights", "message"),
    [
        ({"model_type": "llama"}, {}, "model_type must be deepseek_v32 or glm_moe_dsa"),
        ({"index_head_dim": 64}, {}, "index_head_dim must be 128, got 64"),
        ({"q_lora_rank": None}, {}, "positive integer q_lora_rank"),
        ({"rope_theta": None}, {}, "rope_theta"),
        ({"rope_scaling": {"type": "llama3"}}, {}, "got 'llama3'"),
        ({"rope_scaling": {"factor": 40}}, {}, "'default' or 'yarn', got None"),
        ({"indexer_rope_interleave": "false"}, {}, "must be true or false"),
        ({"rope_scaling": {"type": "yarn"}}, {}, "positive factor"),
        ({"rope_scaling": {**YARN, "beta_fast": "32"}}, {}, "number as beta_fast, got '32'"),
        ({"index_topk_freq": "4"}, {}, "index_topk_freq"),
        ({"quantization_config": {"weight_block_size": 128}}, FP8_KEYS, "two positive integers"),
        ({}, FP8_KEYS | {"wk.weight_scale_inv": torch.ones(1, 2).byte()}, "floating-point"),
        ({"index_n_heads": 32}, {}, "size mismatch for wq_b.weight"),
        ({}, FP8_KEYS, "wk.weight_scale_inv of shape"),
    ],
)
def test_an_unusable_checkpoint_is_refused_with_the_cause(tmp_path, changes, weights, message):
    with pytest.raises(DSAError, match=r"cannot read .*config\.json"):
        IndexerFrontEnd.from_checkpoint(tmp_path, 3)
    write_checkpoint(tmp_path, CONFIG | changes, random_weights() | weights)
    with pytest.raises(DSAError, match=message):
        IndexerFrontEnd.from_checkpoint(tmp_path, 3)


def test_a_wrong_argument_is_named(tmp_path):
    write_checkpoint(tmp_path, CONFIG, random_weights())
    with pytest.raises(DSAError, match=r"no safetensors file in .* holds model\.layers\.61\."):
        IndexerFrontEnd.from_checkpoint(tmp_path, 61)
    with pytest.raises(DSAError, match="dtype must be"):
        IndexerFrontEnd.from_checkpoint(tmp_path, 3, dtype=FP8)
    with pytest.raises(DSAError, match="config must be a dict"):
        LayerReuse.from_config("config.json")
    (tmp_path / "model.safetensors.index.json").write_text('{"weight_map": null}')
    with pytest.raises(DSAError, match="must have a weight_map"):
        IndexerFrontEnd.from_checkpoint(tmp_path, 3)


def test_the_ways_that_engines_build_modules_change_no_result(tmp_path):
    write_checkpoint(tmp_path, CONFIG, random_weights())
    inputs = normal(0, 4, 160), normal(1, 4, 48), torch.arange(1000, 1004)
    expected = IndexerFrontEnd.from_checkpoint(tmp_path, 3, dtype=torch.float32)(*inputs)
    with torch.device("meta"):
        late = IndexerFrontEnd(CONFIG)
    late.to_empty(device="cpu").load_state_dict(random_weights())
    torch.set_default_dtype(torch.bfloat16)
    try:
        loaded = IndexerFrontEnd.from_checkpoint(tmp_path, 3, dtype=torch.float32)
    finally:
        torch.set_default_dtype(torch.float32)
    for module in (late, loaded):
        assert all(map(torch.equal, module(*inputs), expected))
