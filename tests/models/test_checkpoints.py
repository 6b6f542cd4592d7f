"""Folders as other tools leave them: their quantisers, their stray files, their settings."""

import json
import os

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from dsa_runtime import DSAError, IndexerFrontEnd
from tests.indexer.cases import FP8, normal
from tests.models.configs import config_of
from tests.models.test_front_end import CONFIG, PREFIX, YARN, random_weights, write_checkpoint

INDEX = "model.safetensors.index.json"
MATRICES = ("wq_b", "wk", "weights_proj")
WHOLE = 10_000  # a block that covers the weight


def load(folder, layer=3, device="cpu"):
    return IndexerFrontEnd.from_checkpoint(folder, layer, device, torch.float32).state_dict()


def write_shard(path, weights):
    save_file({PREFIX + name: values for name, values in weights.items()}, path)


def write_index(folder, places):
    weight_map = {PREFIX + name: file for name, file in places.items()}
    (folder / INDEX).write_text(json.dumps({"weight_map": weight_map}))


def grouped(**weights):
    activations = {"group_size": 16, "block_structure": [1, 16]}
    return {"config_groups": {"0": {"weights": weights, "input_activations": activations}}}


def as_e8m0(scales):
    if not hasattr(torch, "float8_e8m0fnu"):
        pytest.skip("needs torch 2.7")
    return scales.to(torch.float8_e8m0fnu)


def as_bytes(scales):
    return scales.log2().add(127).byte()


@pytest.mark.parametrize(
    ("name", "block", "store", "settings"),
    [
        ("weight_scale_inv", (128, 128), torch.clone, {"weight_block_size": [128, 128]}),
        ("weight_scale_inv", (WHOLE, WHOLE), torch.squeeze, {"weight_block_size": None}),
        ("weight_scale", (128, 128), torch.Tensor.bfloat16, {}),
        ("weight_scale", (128, 96), torch.clone, grouped(block_structure=[128, 96])),
        ("weight_scale", (64, 64), torch.clone, grouped(block_structure="64x64")),
        ("weight_scale", (1, 80), torch.clone, grouped(group_size=80)),
        ("weight_scale", (1, WHOLE), torch.clone, grouped(strategy="channel", group_size=None)),
        ("weight_scale", (1, WHOLE), torch.flatten, {"quant_method": "quark"}),
        ("weight_scale", (64, 96), torch.clone, {"all": {"weight": {"block_size": [64, 96]}}}),
        ("weight_scale", (WHOLE, WHOLE), torch.flatten, {"weight_block_size": [128, 128]}),
        ("scale", (32, 32), as_e8m0, {"weight_block_size": [32, 32]}),
        ("weight_scale", (1, 32), as_bytes, {"quant_algo": "MXFP8"}),
        ("weight_scale_inv", (1, 32), as_bytes, {"weight_block_size": [1, 32]}),
    ],
)
def test_every_fp8_weight_is_multiplied_by_its_blocks_scale(
    tmp_path, device, name, block, store, settings
):
    stored, expected = random_weights(), random_weights()
    for seed, matrix in enumerate(MATRICES):
        values = (stored[f"{matrix}.weight"] * 10).to(FP8)
        rows, columns = (
            torch.arange(n) // step for n, step in zip(values.shape, block, strict=True)
        )
        exponents = normal(seed, int(rows[-1]) + 1, int(columns[-1]) + 1, dtype=torch.float32)
        scales = exponents.mul(3).round().exp2()
        stored |= {f"{matrix}.weight": values, f"{matrix}.{name}": store(scales)}
        stored[f"{matrix}.input_scale"] = torch.tensor(7.0)
        stored[f"{matrix}.weight_zero_point"] = torch.zeros_like(scales).to(FP8)
        expected[f"{matrix}.weight"] = values.float() * scales[rows[:, None], columns]
    write_checkpoint(tmp_path, CONFIG | {"quantization_config": settings}, stored)
    expected = {name: values.to(device) for name, values in expected.items()}
    torch.testing.assert_close(load(tmp_path, device=device), expected, rtol=0, atol=0)


ONES, SCALE = torch.ones(128, 160).to(FP8), torch.ones(1, 2)


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({"weight_packed": torch.zeros(128, 20).int()}, "weight_packed .* INT4"),
        ({"qweight": torch.zeros(20, 128).int()}, "qweight .* INT4"),
        ({"weight": torch.zeros(128, 80).byte(), "weight_scale_2": SCALE}, "NVFP4"),
        ({"weight": torch.zeros(128, 160).char(), "weight_scale": SCALE}, "int8 .* INT8"),
        ({"weight": torch.zeros(128, 160).int()}, "int32"),
        ({"weight": ONES, "weight_scale": torch.ones(2, 1)}, r"shape \[2, 1\], .* needs \[1, 2\]"),
        ({"weight": ONES, "weight_scale": SCALE, "weight_zero_point": SCALE * 3}, "not zero"),
        ({"weight": ONES, "weight_scale": SCALE, "scale": SCALE * 2}, r"Unexpected .*wk\.scale"),
    ],
)
def test_other_quantised_weights_are_refused_by_name(tmp_path, tensors, message):
    weights = {name: v for name, v in random_weights().items() if name != "wk.weight"}
    write_checkpoint(tmp_path, CONFIG, weights | {f"wk.{name}": v for name, v in tensors.items()})
    with pytest.raises(DSAError, match=message):
        load(tmp_path)


def test_a_scale_that_fits_two_blocks_is_refused(tmp_path):
    groups = {str(n): {"weights": {"block_structure": [128, n]}} for n in (96, 128)}
    config = CONFIG | {"quantization_config": {"config_groups": groups}}
    write_checkpoint(tmp_path, config, random_weights() | {"wk.weight": ONES, "wk.scale": SCALE})
    with pytest.raises(DSAError, match="fits each of the blocks"):
        load(tmp_path)


@pytest.mark.parametrize("stale", ["a", "z"])
def test_the_index_decides_where_each_tensor_comes_from(tmp_path, stale):
    weights = random_weights()
    write_checkpoint(tmp_path, CONFIG, {name: v + 1 for name, v in weights.items()})
    write_shard(tmp_path / "m", {"wk.weight": weights["wk.weight"]})
    write_shard(tmp_path / stale, weights | {"wk.weight": -weights["wk.weight"], "old": SCALE})
    (tmp_path / "cut-off.safetensors").write_bytes(b"1")
    write_index(tmp_path, dict.fromkeys(weights, stale) | {"wk.weight": "m"})
    torch.testing.assert_close(load(tmp_path), weights, rtol=0, atol=0)

    write_index(tmp_path, dict.fromkeys(weights, stale) | {"k_norm.bias": "m"})
    with pytest.raises(DSAError, match=r"puts .*k_norm\.bias in m, which does not hold it"):
        load(tmp_path)
    (tmp_path / INDEX).unlink()
    (tmp_path / INDEX).symlink_to("absent")
    with pytest.raises(DSAError, match=r"cannot read .*index\.json"):
        load(tmp_path)


def test_without_an_index_a_stray_file_never_wins(tmp_path):
    weights = random_weights()
    write_checkpoint(tmp_path, CONFIG, weights)
    write_shard(tmp_path / "old.safetensors", {"wk.weight": -weights["wk.weight"]})
    (tmp_path / "._model.safetensors").write_bytes(b"1")
    torch.testing.assert_close(load(tmp_path), weights, rtol=0, atol=0)
    (tmp_path / "model.safetensors").rename(tmp_path / "new.safetensors")
    with pytest.raises(DSAError, match=r"in both new\.safetensors and old\.safetensors"):
        load(tmp_path)
    (tmp_path / "old.safetensors").unlink()
    torch.testing.assert_close(load(tmp_path), weights, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("index_k_norm_type", "rms"),
        ("index_init_tokens", 16),
        ("index_local_tokens", 1024),
        ("index_kpool", 4),
        ("indexer_nope_layer_flags", [True]),
        ("index_not_yet_invented", 0),
        ("candidate_topk_blocks", 2048),
        ("index_k_norm_eps", "small"),
        ("partial_rotary_factor", 0.5),
        ("compress_ratios", [4]),
        ("sparse_attention_config", {"sparse_init_block": 1}),
    ],
)
def test_a_setting_that_would_be_ignored_is_refused_by_name(key, value):
    with pytest.raises(DSAError, match=key):
        IndexerFrontEnd(CONFIG | {key: value})


@pytest.mark.parametrize(
    "rope", [{"indexed_attention": YARN}, {"llama_4_scaling_beta": 0.1}, {"attn_factor": 2, **YARN}]
)
def test_a_rope_parameter_that_would_be_ignored_is_refused_by_name(rope):
    with pytest.raises(DSAError, match=f"RoPE parameter {next(iter(rope))}"):
        IndexerFrontEnd(CONFIG | {"rope_parameters": rope})


def test_settings_that_are_supported_or_change_nothing_are_accepted():
    harmless = {"index_kpool": 1, "index_init_tokens": None, "index_share_for_mtp_iteration": True}
    module = IndexerFrontEnd(CONFIG | harmless | {"index_k_norm_eps": 1e-3, "cli_factor": 2})
    assert module.k_norm.eps == 1e-3
    assert [module.reuse.reuses(layer) for layer in range(3)] == [False, True, False]


def test_numpy_and_bytes_stand_for_python_and_torch(tmp_path):
    def numpy(config):
        return {k: np.int64(v) if isinstance(v, int) else v for k, v in config.items()}

    write_checkpoint(tmp_path, CONFIG | {"rope_scaling": YARN}, random_weights())
    loaded = IndexerFrontEnd.from_checkpoint(os.fsencode(tmp_path), np.int8(3), dtype=torch.float32)
    built = IndexerFrontEnd(numpy(CONFIG) | {"rope_scaling": numpy(YARN)})
    built.load_state_dict(random_weights())
    inputs = normal(0, 4, 160).float(), normal(1, 4, 48).float(), torch.arange(5000, 5004)
    assert all(map(torch.equal, built(*(each.numpy() for each in inputs)), loaded(*inputs)))
    assert type(built.k) is int


def test_loaded_weights_train(tmp_path):
    write_checkpoint(tmp_path, CONFIG, random_weights())
    state = torch.get_rng_state()
    with torch.inference_mode():
        front = IndexerFrontEnd.from_checkpoint(tmp_path, 3)
    assert torch.equal(torch.get_rng_state(), state)
    hidden = normal(0, 4, 160).requires_grad_()
    queries, keys, weights = front.train()(hidden, normal(1, 4, 48), torch.arange(4))
    ((queries @ keys.T).relu() * weights[..., None]).sum().backward()
    assert all(each.grad is not None and each.grad.any() for each in front.parameters())
    torch.optim.SGD(front.parameters(), lr=1).step()
    torch.testing.assert_close(load(tmp_path), random_weights(), rtol=0, atol=0)


def with_one(values, wrong):
    values = values.clone()
    values.view(-1)[-1] = wrong
    return values


@pytest.mark.parametrize("wrong", [torch.nan, -torch.inf])
@pytest.mark.parametrize("name", ["wq_b.weight", "k_norm.bias", "weights_proj.weight"])
def test_a_weight_that_is_not_finite_is_refused_by_name(tmp_path, name, wrong):
    weights, front = random_weights(), IndexerFrontEnd(CONFIG)
    weights[name] = with_one(weights[name], wrong)
    write_checkpoint(tmp_path, CONFIG, weights)
    with pytest.raises(DSAError, match=f"1 of the .* values of {PREFIX}{name} are NaN or inf"):
        load(tmp_path)
    before = {key: values.clone() for key, values in front.state_dict().items()}
    outer = torch.nn.ModuleDict({"indexer": front})
    with pytest.raises(DSAError, match=f"values of indexer.{name} are NaN"):
        outer.load_state_dict({f"indexer.{key}": values for key, values in weights.items()})
    torch.testing.assert_close(front.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("tensors", "name"),
    [
        ({"weight": ONES, "weight_scale_inv": with_one(SCALE, torch.nan)}, "weight_scale_inv"),
        ({"weight": ONES, "scale": torch.full((128, 5), 255, dtype=torch.uint8)}, "scale"),
        ({"weight": with_one(ONES.float(), torch.nan).to(FP8), "weight_scale": SCALE}, "weight"),
        ({"weight": (ONES.float() * 448).to(FP8), "weight_scale": SCALE * 1e37}, "weight"),
    ],
)
def test_fp8_weights_or_scales_that_are_not_finite_are_refused_by_name(tmp_path, tensors, name):
    changed = {f"wk.{key}": values for key, values in tensors.items()}
    write_checkpoint(tmp_path, CONFIG, random_weights() | changed)
    with pytest.raises(DSAError, match=f"values of {PREFIX}wk.{name} are NaN or infinite"):
        load(tmp_path)


def test_finite_weights_load_even_if_their_sum_overflows(tmp_path):
    large = torch.full((128, 160), 3e38)
    write_checkpoint(tmp_path, CONFIG, random_weights() | {"wk.weight": large})
    assert torch.equal(load(tmp_path)["wk.weight"], large)


def test_a_weight_that_overflows_its_dtype_is_refused(tmp_path):
    write_checkpoint(tmp_path, CONFIG, random_weights() | {"wk.weight": ONES.float() * 1e5})
    with pytest.raises(DSAError, match=r"wk\.weight overflows torch\.float16"):
        IndexerFrontEnd.from_checkpoint(tmp_path, 3, dtype=torch.float16)


@pytest.mark.parametrize("size", [10**7, 10**12, 10**30])
@pytest.mark.parametrize(
    ("kind", "key"),
    [
        *[("axk2", key) for key in ("hidden_size", "q_lora_rank", "index_n_heads")],
        *[("deepseek_v4", key) for key in ("hidden_size", "compress_rate_csa", "head_dim")],
        *[("qwen4", key) for key in ("hidden_size", "indexer_n_heads", "num_hidden_layers")],
        *[("longcat_flash", key) for key in ("num_layers", "qk_rope_head_dim")],
    ],
)
def test_an_absurd_size_is_refused_before_anything_is_allocated(kind, key, size):
    share = {"partial_rotary_factor": 0.125} if key == "head_dim" else {}
    with pytest.raises(DSAError, match=key):
        IndexerFrontEnd(config_of(kind, **{key: size}, **share))


def test_a_config_that_is_nested_too_deeply_is_refused(tmp_path):
    (tmp_path / "config.json").write_text("[" * 100_000)
    with pytest.raises(DSAError, match=r"cannot read .*config\.json"):
        load(tmp_path)
