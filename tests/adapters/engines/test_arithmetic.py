"""Each engine's named arithmetic beside its own quantisers, and the name that a live model gets.

Triton kernels run in Triton's interpreter where there is no GPU. CUDA kernels need a GPU.
"""

from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch

from dsa_runtime import PagedKeyCache
from dsa_runtime.adapters.engines.arithmetic import arithmetic_in_use
from dsa_runtime.config import KernelConfig
from dsa_runtime.models.families.registry import describe
from tests.adapters.engines.batches import FP8, K, bare
from tests.adapters.engines.installed import skip_without
from tests.adapters.engines.sglang.modules import make_layer, server
from tests.models.configs import config_of
from tests.selection_checks import seeded

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
V32 = config_of("axk2") | {"model_type": "deepseek_v32"}


@pytest.fixture
def engine(installed, monkeypatch):
    """Imports an engine. The interpreter's narrowing casts do not round as a GPU's do."""

    def load(name):
        skip_without(name)
        from triton.runtime import interpreter

        def convert(values, source, target, rounding):
            kinds = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp8e4nv": FP8}
            raw = torch.from_numpy(np.ascontiguousarray(values).view(np.uint8).copy())
            cast = raw.view(kinds[source.name]).to(kinds[target.name]).view(torch.uint8)
            return cast.numpy().view(f"u{target.primitive_bitwidth // 8}").reshape(values.shape)

        monkeypatch.setattr(interpreter, "_convert_float", convert)

    return load


def vectors(rows=32):
    """From far below the least scale that an engine allows to far above 448."""
    sizes = torch.linspace(-24, 12, rows)[:, None].exp2()
    return (torch.randn(rows, 128, generator=seeded(0)) * sizes).bfloat16().to(DEVICE)


def our_queries(name, given, **options):
    """The bytes and the scale of each vector."""
    cache, ones = PagedKeyCache(1, arithmetic=name, **options), torch.ones(len(given), 1)
    into = torch.empty(len(given), 1, 128, dtype=FP8), torch.empty_like(ones)
    how = cache.quantisation, KernelConfig()
    cache.key_format.quantise_queries(given[:, None].cpu(), ones, into, *how)
    return into


def our_pages(name, given, **options):
    cache = PagedKeyCache(1, arithmetic=name, **options)
    cache.store(given.cpu(), torch.arange(len(given)))
    return cache.data.flatten()


def same(theirs, ours):
    a, b = ([x.cpu().flatten().view(torch.uint8) for x in each] for each in (theirs, ours))
    return torch.equal(torch.cat(a), torch.cat(b))


def test_sglangs_unfused_queries(engine):
    engine("sglang")
    from sglang.kernels.ops.quantization.act_quant_triton import act_quant

    theirs = act_quant(given := vectors(), 128, "ue8m0")
    assert same(theirs, our_queries(describe(V32).arithmetic("sglang"), given, hadamard=False))
    assert same(theirs, our_queries("sglang-unfused-unrotated", given))
    assert not same(theirs, our_queries("sglang-fused", given))


@pytest.mark.gpu
def test_sglangs_unfused_keys(engine):
    engine("sglang")
    from sglang.kernels.ops.kvcache.dsa_fused_store_index_cache import fused_store_index_k_cache

    given, page = vectors(64), torch.zeros(1, 64 * 132, dtype=torch.uint8, device="cuda")
    fused_store_index_k_cache(given, page, torch.arange(64, device="cuda"))
    assert same([page], [our_pages(describe(V32).arithmetic("sglang"), given, hadamard=False)])
    assert not same([page], [our_pages("vllm-v3.2", given)])


def test_vllms_v32_keys_and_queries(engine):
    engine("vllm")
    import triton
    from vllm.models.deepseek_v32.common import kernels

    globals().update(tl=triton.language, their_quantiser=kernels._fp8_ue8m0_quantize)

    @triton.jit
    def quantise(source, values, scales):
        places = tl.program_id(0) * 128 + tl.arange(0, 128)  # noqa: F821
        value, scale = their_quantiser(tl.load(source + places), 448.0, False)  # noqa: F821
        tl.store(values + places, value)  # noqa: F821
        tl.store(scales + tl.program_id(0), scale)  # noqa: F821

    given, name = vectors(64), describe(V32).arithmetic("vllm")
    theirs = torch.empty_like(given, dtype=FP8), torch.empty(64, device=DEVICE)
    quantise[(64,)](given, *theirs)
    assert same(theirs, our_queries(name, given))
    assert same(theirs, our_pages(name, given).split([64 * 128, 64 * 4]))
    assert not same(theirs, our_queries("vllm-hy4", given))


def test_vllms_hy4_queries(engine):
    engine("vllm")
    from vllm.model_executor.layers import sparse_attn_indexer as module

    given = vectors()
    unrotated = torch.tensor([[1.0] * 32 + [0.0] * 32], device=DEVICE)  # cosines, then sines
    positions, ones = given.new_zeros(32, dtype=torch.int64), given.new_ones(32, 1)
    platform = SimpleNamespace(is_cuda=lambda: True, fp8_dtype=lambda: FP8)
    with mock.patch.object(module, "current_platform", platform):
        theirs = module.fused_indexer_q_rope_quant(
            positions, given[:, None], unrotated, ones, 1.0, 1.0, True
        )
    assert same(theirs, our_queries(describe(config_of("hy_v4")).arithmetic("vllm"), given))
    assert not same(theirs, our_queries("vllm-v3.2", given))


def test_vllms_glm_flash_queries(engine):
    engine("vllm")
    from vllm.models.glm5next.nvidia.ops.kpool_compress import fwht128_quant_fp8

    theirs = fwht128_quant_fp8(given := vectors())
    assert same(theirs, our_queries(describe(config_of("glm5_next")).arithmetic("vllm"), given))
    assert not same(theirs, our_queries("hy4-flash", given))


@pytest.mark.parametrize("fusion", [True, False])
@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"indexer_rope_interleave": True},
        {"index_fused_neox_rope": True},
        {"index_apply_hadamard": False},
    ],
    ids=str,
)
def test_a_live_sglang_indexer_gets_the_name_of_what_it_does(engine, monkeypatch, changes, fusion):
    engine("sglang")
    from sglang.srt.layers.attention.dsa import dsa_indexer
    from sglang.srt.runtime_context import get_context

    monkeypatch.setenv("SGLANG_DISABLE_DSA_INDEXER_FUSION", str(not fusion))
    monkeypatch.setattr(dsa_indexer, "_is_cuda", True)
    monkeypatch.setattr(dsa_indexer, "resolve_num_sms", lambda: 132)
    monkeypatch.setattr(dsa_indexer, "rotate_activation", lambda _: "rotated")
    options = {
        "config": SimpleNamespace(**changes),
        "is_neox_style": "interleave" not in str(changes),
    }
    with get_context().override_server_args(device="cuda"):
        layer = dsa_indexer.Indexer(16, 32, 128, 64, K, 16, 64, 1e4, 0, "ue8m0", **options)
    description = describe(V32 | changes)
    name = arithmetic_in_use("sglang", layer, description)
    assert ("unfused" not in name) == layer.use_dsa_indexer_fusion
    assert PagedKeyCache(1, arithmetic=name).quantisation.rotates == bool(layer._maybe_rotate(None))
    if fusion:
        assert name == description.arithmetic("sglang"), "the default is what the config implies"


@pytest.mark.parametrize(
    ("name", "switch", "expected"),
    [
        ("vllm", {"use_fp4_cache": False}, "vllm-v3.2"),
        ("vllm", {"use_fp4_cache": True}, "mxfp4"),
        ("sglang", {"use_fp4_indexer": False}, "sglang-v4"),
        ("sglang", {"use_fp4_indexer": True}, "sglang-v4-mxfp4"),
    ],
)
def test_an_fp4_cache_changes_the_name(name, switch, expected):
    model = torch.nn.Sequential(bare(torch.nn.Module, **switch))
    assert arithmetic_in_use(name, model, describe(config_of("deepseek_v4"))) == expected


@pytest.mark.parametrize(
    ("rotates", "expected"), [(True, "sglang-mxfp4-rotated"), (False, "sglang-v4.1")]
)
def test_sglangs_fp4_indexer_has_a_name(engine, rotates, expected):
    engine("sglang")
    from sglang.srt.layers.attention.dsa.dsa_fp4_indexer import Fp4Indexer

    with server():
        layer = make_layer(Fp4Indexer, index_apply_hadamard=rotates)
    assert arithmetic_in_use("sglang", layer, describe(V32)) == expected
