"""Which arithmetic a model's cache gets: a recording's, an engine's, or the checkpoint's."""

import pytest
import torch

from dsa_runtime import DSAError, IndexerFrontEnd, Recorder, Recording, RuntimeConfig, TopKRuntime
from dsa_runtime.cache.arithmetic import ARITHMETICS, choose_arithmetic
from dsa_runtime.models.families.registry import describe
from tests.models.configs import config_of, random_front_end, tokens
from tests.models.test_families import DOTS, HY_FLASH, V41
from tests.models.test_front_end import CONFIG

UE8M0 = {"quantization_config": {"quant_method": "fp8", "scale_fmt": "ue8m0"}}
GLM = CONFIG | {"model_type": "glm_moe_dsa", "indexer_rope_interleave": True}


@pytest.mark.parametrize(
    ("config", "sglang", "vllm", "with_ue8m0"),
    [
        (CONFIG, "sglang-unfused", "vllm-v3.2", "rotated-ue8m0"),
        (CONFIG | {"index_apply_hadamard": False}, "sglang-unfused-unrotated", *["vllm-v3.2"] * 2),
        (
            CONFIG | {"index_fused_neox_rope": True},
            *("sglang-fused-rotated", "vllm-v3.2", "rotated-ue8m0"),
        ),
        (GLM, "sglang-fused", "vllm-v3.2", "vllm-v3.2"),
        (config_of("hy_v4"), "sglang-fused", "vllm-hy4", "vllm-v3.2"),
        (DOTS, "sglang-fused", "vllm-hy4", "vllm-v3.2"),
        (config_of("deepseek_v4"), "sglang-v4", "vllm-v3.2", "rotated-ue8m0"),
        (V41, "sglang-v4.1", "vllm-v3.2", "sglang-v4.1"),
        (config_of("glm5_next"), *["rotated-ue8m0"] * 3),
        (HY_FLASH, *["hy4-flash"] * 3),
        (config_of("qwen4"), *["bf16"] * 3),
    ],
)
def test_each_engines_arithmetic_for_a_model(config, sglang, vllm, with_ue8m0):
    model = describe(config)
    assert [model.arithmetic(each) for each in ("SGLang", "vllm", None)] == [sglang, vllm, sglang]
    assert describe(config | UE8M0).arithmetic() == with_ue8m0
    assert describe(config | UE8M0).arithmetic("sglang") == sglang


def recording_of(front, **facts):
    rows = torch.full((1, 1, front.k), -1, dtype=torch.int32)
    return Recording(rows, model=front.description.facts() | facts)


def test_a_new_cache_takes_the_recordings_arithmetic_or_else_the_checkpoints():
    front = IndexerFrontEnd(CONFIG | UE8M0)
    for given, name in [
        (None, "rotated-ue8m0"),
        (recording_of(front), "rotated-ue8m0"),
        (recording_of(front, arithmetic="vllm-hy4"), "vllm-hy4"),
        ("sglang", "sglang-unfused"),
        ("mxfp4", "mxfp4"),
    ]:
        assert front.new_cache(1, arithmetic=given).quantisation == ARITHMETICS[name]


@pytest.mark.parametrize("options", [{"hadamard": True}, {"scale_format": "ue8m0"}])
def test_options_that_are_set_by_hand_mean_what_they_do_in_any_cache(options):
    cache = IndexerFrontEnd(CONFIG | UE8M0).new_cache(1, **options)
    assert cache.quantisation == choose_arithmetic(**options)


def test_an_arithmetic_that_is_unknown_or_of_another_model_is_refused():
    front = IndexerFrontEnd(CONFIG)
    for given, message in [
        ("vlm", "did you mean 'vllm'"),
        ([recording_of(front)], "if it is no Recording"),
        (recording_of(front, arithmetic="from-a-later-release"), "got 'from-a-later-release'"),
        (recording_of(front, heads=4), "a model with heads=4, but this model has heads=16"),
    ]:
        with pytest.raises(DSAError, match=message):
            front.new_cache(1, arithmetic=given)


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"arithmetic": "vllm"}, "vllm-v3.2"),
        ({"arithmetic": "sglang", "hadamard": False}, "sglang-unfused"),
        ({"arithmetic": "vllm", "hadamard": True}, None),
        ({"scale_format": "ue8m0"}, None),
    ],
)
def test_a_recorder_stores_the_name_of_its_caches_arithmetic(options, named):
    front = random_front_end("axk2")
    (queries, keys, weights), cache = front(*tokens("axk2", 12)), front.new_cache(1, **options)
    with TopKRuntime(RuntimeConfig(device="cpu")) as runtime:
        indexer = front.new_indexer(runtime)
        with indexer.recording(Recorder(12, 1, front.k)) as recorder:
            indexer.select(queries, weights, cache, cache.append("a", keys), layer=0)
    recording = recorder.take()
    assert recording.model.get("arithmetic") == named
    assert front.new_cache(1, arithmetic=recording).arithmetic == (named or "sglang-unfused")
