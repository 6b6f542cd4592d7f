"""Which models and settings `VLLM_BATCH_INVARIANT=1` admits, and what it fixes in vLLM's code."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from bench.engines.invariance.models import MODELS
from bench.engines.invariance.refused import REFUSED
from dsa_runtime import DSAError
from dsa_runtime.adapters.engines.patches import release_of
from dsa_runtime.adapters.finding import find
from dsa_runtime.adapters.vllm import invariance
from tests.adapters.engines.batches import bare
from tests.adapters.engines.flash_mla import plain_attention, plain_flash_mla
from tests.adapters.engines.vllm.modules import make_layer, model_of, start, worker

pytestmark = pytest.mark.skipif(
    release_of("vllm") not in invariance.FIXED_CHOICES.tested, reason="needs the newest vllm"
)
REFUSAL = ["batch invariance not supported"]


@pytest.fixture
def config(native, monkeypatch):
    """The config of a worker for V3.2 on a Hopper GPU, in the mode."""
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    monkeypatch.setattr(invariance, "capability_of", lambda device: (9, 0))
    for backend in map(find, invariance.BACKENDS):  # undone after the test
        monkeypatch.setattr(backend, "supports_batch_invariance", backend.supports_batch_invariance)
    with worker() as config:
        config.model_config.architecture = "DeepseekV32ForCausalLM"
        yield config


def v32(config):
    model = bare(find(invariance._MODEL))
    model.layers = model_of(make_layer(config))
    model.projection = bare(find(invariance._PROJECTION), _use_min_latency_gemm=True)
    return model


def attention_on_a_gpu():
    attention = object.__new__(find(invariance.ATTENTION))
    vars(attention).update(_sm_count=132, pcp_dcp_kv_gather=False, softmax_scale=1.0)
    return attention


def vllms_objections():
    """Why vLLM would not choose FLASHMLA_SPARSE for V3.2's attention on a Hopper GPU."""
    from vllm.platforms.interface import DeviceCapability
    from vllm.v1.attention.selector import AttentionSelectorConfig

    wanted = AttentionSelectorConfig(
        576, torch.bfloat16, "auto", None, use_mla=True, use_sparse=True, use_batch_invariant=True
    )
    asked = wanted._asdict() | {"device_capability": DeviceCapability(9, 0)}
    return find(invariance.BACKENDS[0]).validate_configuration(**asked)


@pytest.mark.parametrize("name", MODELS)
def test_both_families_are_admitted_and_start_up_says_what_was_fixed(native, config, caplog, name):
    (config.model_config.architecture,) = MODELS[name]["architectures"]
    native()
    assert vllms_objections() == REFUSAL
    start(config, model := v32(config))
    assert vllms_objections() == []
    assert find(invariance.BACKENDS[1]).supports_batch_invariance()
    assert config.attention_config.sparse_mla_force_mqa
    assert not config.attention_config.sparse_mla_shard_q
    assert not model.projection._use_min_latency_gemm
    assert "no longer follow the batch:\n  dense or sparse attention" in caplog.text


def test_nothing_changes_outside_the_mode(native, config, monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "0")
    kernel = find(invariance.ATTENTION)._fp8_flash_mla_kernel
    native()
    start(config, model := v32(config))
    assert find(invariance.ATTENTION)._fp8_flash_mla_kernel is kernel
    assert model.projection._use_min_latency_gemm
    assert not config.attention_config.sparse_mla_force_mqa


@pytest.mark.parametrize("name", REFUSED)
def test_another_family_keeps_vllms_refusal(native, config, caplog, name):
    (architecture,) = REFUSED[name]["architectures"]
    config.model_config.architecture = architecture
    config.model_config.hf_text_config.hc_mult = 4
    native()
    start(config, v32(config))
    assert vllms_objections() == REFUSAL
    assert f"only for DeepSeek V3.2 and GLM-5, and not for {architecture}" in caplog.text
    assert "the kernel tf32_hc_prenorm_gemm" in caplog.text
    assert ("linear attention" in caplog.text) == (name == "glm-5.3-flash")


OTHER_BACKEND = SimpleNamespace(name="FLASH_ATTN_MLA_SPARSE")


@pytest.mark.parametrize(
    ("part", "name", "value", "said"),
    [
        ("attention", "backend", OTHER_BACKEND, "FLASH_ATTN_MLA_SPARSE: use FLASHMLA_SPARSE"),
        ("attention", "backend_per_kind", {"mla_attention": OTHER_BACKEND}, "FLASH_ATTN_MLA"),
        ("attention", "hisparse_config", object(), "hisparse_config"),
        ("parallel", "decode_context_parallel_size", 2, "--decode-context-parallel-size 2: use"),
        ("parallel", "prefill_context_parallel_size", 4, "--prefill-context-parallel-size 4"),
        ("parallel", "enable_dbo", True, "--enable-dbo"),
        ("kernel", "monokernel", True, "--monokernel: leave it out"),
        (None, "speculative_config", object(), "--speculative-config"),
    ],
)
def test_a_flag_that_was_not_shown_is_refused_before_loading(
    native, config, part, name, value, said
):
    native()
    owner = getattr(config, f"{part}_config") if part else config
    with mock.patch.object(owner, name, value), pytest.raises(DSAError, match=said):
        start(config, None)
    assert vllms_objections() == REFUSAL


def test_every_cause_is_named_at_once(native, config, monkeypatch):
    monkeypatch.setattr(invariance, "capability_of", lambda device: (10, 0))
    native(scorer="engine")
    with pytest.raises(DSAError, match=r"sm_100 GPU: use a Hopper.*\n.*SCORER=engine: unset it"):
        start(config, None)


def test_an_untested_release_is_refused(native, config, untested):
    native()
    with pytest.raises(DSAError, match=r"install vllm 0\.36\.0"):
        start(config, None)


def test_a_model_is_refused_unless_we_score_in_vllms_own_implementation(native, config):
    native()
    with pytest.raises(DSAError, match="Sequential: use vLLM's own implementation"):
        start(config, model_of(make_layer(config)))
    model = v32(config)
    model.layers[0].indexer_op.use_fp4_cache = True
    with pytest.raises(DSAError, match=r"own indexer \(the keys are mxfp4\)"):
        start(config, model)


def test_the_kernel_does_not_follow_the_size_of_the_step(native, config):
    from vllm.platforms import current_platform

    attention = attention_on_a_gpu()

    def choices():
        with mock.patch.object(current_platform, "is_device_capability_family", return_value=True):
            small = {attention._should_use_bf16_small_head_kernel(n, 16) for n in (1, 4096)}
        return small, attention._compute_fp8_mixed_batch(128, config, None)

    native()
    assert choices() == ({False, True}, False)
    start(config, v32(config))
    assert choices() == ({True}, True)


@pytest.mark.parametrize("heads", [16, 128])
def test_the_fp8_kernel_gets_fixed_splits(native, config, heads):
    from vllm.v1.attention.backends.mla import flashmla_sparse as module

    def kernel(q, indices, tile_scheduler_metadata, **others):
        given = tile_scheduler_metadata
        return flash_mla(q, indices, given.tile_scheduler_metadata, given.num_splits)

    native()
    start(config, v32(config))
    step = module.FlashMLASparseMetadata.FP8KernelMetadata(SimpleNamespace(), None, None)
    keys, queries = torch.randn(64, 576), torch.randn(1, 3, heads, 576)
    indices = torch.randint(64, (1, 3, 2048), dtype=torch.int32)
    with (
        plain_flash_mla(keys) as flash_mla,
        mock.patch.object(module, "flash_mla_with_kvcache", kernel),
    ):
        output, lse = attention_on_a_gpu()._fp8_flash_mla_kernel(
            q=queries,
            kv_c_and_k_pe_cache=torch.zeros(1, 64, 656, dtype=torch.uint8),
            topk_indices=indices,
            kernel_metadata=step,
        )
    torch.testing.assert_close((output, lse.mT), plain_attention(keys, queries, indices))


@pytest.mark.gpu
@pytest.mark.parametrize("heads", [8, 16, 32, 64, 128])
def test_the_bf16_kernel_gives_a_row_the_same_bits_for_any_share_of_the_heads(heads):
    """The whole engines reach only some of the head counts that tensor parallelism leaves."""
    from vllm.v1.attention.ops.flashmla import flash_mla_sparse_fwd

    torch.manual_seed(heads)
    with torch.device("cuda"):
        cache, queries = torch.randn(9000, 1, 576), torch.randn(700, heads, 576)
        indices = torch.randint(9000, (700, 1, 2048), dtype=torch.int32)
        lengths = torch.randint(1, 4096, (700,), dtype=torch.int32).clamp(max=2048)

    def attend(rows):
        given = queries[rows].bfloat16(), cache.bfloat16(), indices[rows], 576**-0.5
        return flash_mla_sparse_fwd(*given, topk_length=lengths[rows].clone())[0]

    together = attend(slice(None))
    assert together.isfinite().all()
    for rows in (slice(0, 1), slice(3, 20), slice(100, 233), slice(699, 700)):
        assert torch.equal(attend(rows), together[rows])
