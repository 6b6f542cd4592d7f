"""Which models and flags `--enable-deterministic-inference` admits, and what it fixes in SGLang."""

import json
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from bench.engines.invariance.kernels import INTERFACES
from bench.engines.invariance.models import MODELS
from dsa_runtime import DSAError
from dsa_runtime.adapters.finding import find
from dsa_runtime.adapters.sglang import invariance
from tests.adapters.engines.batches import HEADS, Requests, bare
from tests.adapters.engines.flash_mla import plain_attention, plain_flash_mla
from tests.adapters.engines.sglang.modules import make_backend, make_layer, server, start


@pytest.fixture
def resolve(native, tmp_path_factory, monkeypatch):
    """Runs SGLang's own handling of its flags in the mode, as on a Hopper GPU."""
    from sglang.srt.server_args import ServerArgs

    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: (9, 0))

    def resolved(config=MODELS["v3.2"], **flags):
        folder = tmp_path_factory.mktemp("model")  # SGLang remembers a folder's config
        (folder / "config.json").write_text(json.dumps(config))
        flags = {"enable_deterministic_inference": True, "skip_tokenizer_init": True} | flags
        given = ServerArgs(model_path=str(folder), device="cuda", **flags)
        given.resolve_once()
        return find(invariance._VIEW)(given)

    with mock.patch.dict("os.environ"):  # SGLang passes some flags on as variables
        yield resolved


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(
    ("cache", "kernel"),
    [("auto", "flashmla_sparse"), ("bf16", "flashmla_sparse"), ("fp8_e4m3", "flashmla_kv")],
)
def test_both_families_get_one_kernel_and_keep_the_prefix_cache(
    native, resolve, name, cache, kernel
):
    with pytest.raises(ValueError, match="explicitly specified 'dsa'"):
        resolve(MODELS[name], kv_cache_dtype=cache)
    native()
    flags = resolve(MODELS[name], kv_cache_dtype=cache)
    assert (flags.dsa_prefill_backend, flags.dsa_decode_backend) == (kernel, kernel)
    assert (flags.attention_backend, flags.disable_radix_cache) == ("dsa", False)


def test_nothing_changes_outside_the_mode(native, resolve):
    native()
    assert resolve(enable_deterministic_inference=False).dsa_decode_backend == "fa3"


def test_another_family_keeps_sglangs_refusal(native, resolve, caplog):
    native()
    resolve()
    with pytest.raises(ValueError, match="explicitly specified 'dsa'"):
        resolve(MODELS["v3.2"] | {"architectures": ["DeepseekV3ForCausalLM"]})
    assert "only for DeepSeek V3.2 and GLM-5, and not for DeepseekV3ForCausalLM" in caplog.text


def test_an_untested_release_keeps_sglangs_refusal(native, resolve, untested):
    native()
    with pytest.raises(ValueError, match="explicitly specified 'dsa'"):
        resolve()


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ({"dsa_decode_backend": "fa3"}, "fa3 for a bfloat16 cache: use flashmla_sparse"),
        (
            {"dsa_prefill_backend": "flashmla_sparse", "kv_cache_dtype": "fp8_e4m3"},
            "--dsa-prefill-backend flashmla_sparse for a fp8_e4m3 cache: use flashmla_kv",
        ),
        ({"speculative_algorithm": "EAGLE"}, "--speculative-algorithm: leave it out"),
        ({"enable_torch_compile": True}, "--enable-torch-compile"),
        ({"bf16_gemm_backend": "gemv"}, "--bf16-gemm-backend gemv"),
        ({"cuda_graph_backend_decode": "breakable"}, "decode breakable: use full"),
        ({"enable_two_batch_overlap": True}, "--enable-two-batch-overlap"),
        ({"attention_backend": "dsa", "decode_attention_backend": "fa3"}, "--decode-attention"),
    ],
)
def test_a_flag_that_was_not_shown_is_refused(native, resolve, flags, said):
    native()
    with pytest.raises(DSAError, match=said):
        resolve(**flags)


@pytest.fixture
def started(native, monkeypatch):
    """A layer and its attention backend, once a scheduler in the mode has started."""
    monkeypatch.setattr(invariance, "ARCHITECTURES", mock.MagicMock(__contains__=lambda *_: True))
    native()
    with server(enable_deterministic_inference=True, attention_backend="dsa"):
        layer = make_layer()
        layer.attention = bare(find(invariance.ATTENTION), _use_min_latency_q_b_gemm=None)
        yield layer, start(layer, backend=make_backend(Requests([1], [1]))).attn_backend


def test_start_up_says_what_was_fixed(started, caplog):
    said = "\n".join(record.getMessage() for record in caplog.get_records("setup"))
    assert "follow the batch:\n  dense or sparse attention: always sparse\n" in said
    assert not find("sglang.srt.layers.attention.dsa_backend:_supports_dsa_mha_one_shot")(90)


def test_a_small_step_gets_no_query_projection_of_its_own(started):
    attention = started[0].attention
    vars(attention).update(_q_b_proj_verified_shape=True, num_local_heads=1, qk_head_dim=4)
    attention.q_b_proj, attention.fused_a_gemm_backend = lambda x: (x + 1, None), "auto"
    with mock.patch("sglang.srt.models.deepseek_v2.fused_a_gemm_weight_eligible"):
        assert torch.equal(attention.q_b_proj_forward(torch.zeros(2, 4)), torch.ones(2, 1, 4))


@pytest.mark.parametrize("heads", [16, 128])
def test_the_fp8_kernel_gets_fixed_splits_and_no_schedule_is_computed(started, heads):
    _, backend = started
    cache_format = {"kv_cache_dim": 656, "flashmla_kv_format": "V32", "physical_page_size": 64}
    vars(backend).update(cache_format, dsa_kv_cache_store_fp8=True, dsa_index_topk=2048)
    backend.num_q_heads, lengths = heads, torch.ones(3, dtype=torch.int32)
    keys, queries = torch.randn(64, 576), torch.randn(3, heads, 576)
    indices = torch.randint(64, (3, 2048), dtype=torch.int32)

    def kernel(q, indices, tile_scheduler_metadata, num_splits, **others):
        return flash_mla(q, indices, tile_scheduler_metadata, num_splits)

    library = SimpleNamespace(flash_mla_with_kvcache=kernel)
    with (
        plain_flash_mla(keys) as flash_mla,
        mock.patch.dict(sys.modules, {INTERFACES["sglang"]: library}),
    ):
        schedule = backend._compute_flashmla_metadata(lengths, 1, heads)
        schedule.slice(slice(0, 3)).copy_(backend._compute_flashmla_metadata(lengths[:2], 1, heads))
        step = SimpleNamespace(dsa_cache_seqlens_int32=lengths, flashmla_metadata=schedule)
        layer = SimpleNamespace(tp_q_head_num=heads, head_dim=576)
        given = queries, torch.zeros(64, 656), 512, 1.0, layer, step, indices, None
        output = backend._forward_flashmla_kv(*given)
    torch.testing.assert_close(output[:, 0], plain_attention(keys, queries, indices)[0])


def test_the_head_weights_come_from_the_batch_invariant_product(started, monkeypatch):
    """DeepGEMM takes that product only if both operands are contiguous along the sum."""
    layer, _ = started
    x, weight = torch.randn(32, 5).bfloat16().t(), torch.randn(HEADS, 32).bfloat16()
    layer.weights_proj = torch.nn.ParameterDict({"weight": weight})
    layer.bf16_head_gate, calls = False, []

    def product(a, b, out_dtype):
        calls.append((torch.compiler.is_compiling(), a.is_contiguous(), b.t().is_contiguous()))
        return a.to(out_dtype) @ b.to(out_dtype)

    monkeypatch.setattr(invariance.PRODUCT.replace(":", "."), product)
    gates, scales = layer._project_and_scale_head_gates(x), torch.rand(5, HEADS, 1)
    assert gates.dtype == torch.float32
    assert torch.equal(gates, x.float().contiguous() @ weight.float().t() * HEADS**-0.5)
    layer._apply_q_scale_and_softmax_scale = lambda weights, scale: weights[..., None] * scale
    assert torch.equal(layer._get_logits_head_gate(x, scales), gates[..., None] * scales)
    assert calls == [(False, True, True)] * 2


def test_bfloat16_head_weights_stay_sglangs_and_are_not_compiled(started):
    layer, _ = started
    products, scales = torch.randn(5, HEADS).bfloat16(), torch.rand(5, HEADS, 1)
    layer.bf16_head_gate, compiling = True, []

    def project(x):
        compiling.append(torch.compiler.is_compiling())
        return products

    layer._project_head_gates = project
    gates = layer._project_and_scale_head_gates(None)
    assert gates.dtype == torch.float32
    assert torch.equal(gates, products * HEADS**-0.5)
    layer._apply_q_scale_and_softmax_scale = lambda weights, scale: weights[..., None] * scale
    assert torch.equal(layer._get_logits_head_gate(None, scales), gates[..., None] * scales)
    assert compiling == [False, False]
