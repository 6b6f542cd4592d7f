"""A front end's kernels give the bits of its torch code, and the same derivatives."""

import pytest
import torch
from torch.autograd import forward_ad

from dsa_runtime.kernels.common.floats import float_defines
from dsa_runtime.kernels.front_end.launcher import APPLY_ROPE, GATED_MEAN, RMS_NORM
from dsa_runtime.models.layers import RmsNorm, gated_mean
from dsa_runtime.models.rope import Rope
from tests.indexer.cases import normal
from tests.jit.nvrtc import ELF, needs_nvrtc
from tests.models.configs import YARN

ROPES = {
    "halves, first": (64, False, False, YARN),
    "neighbours, last": (64, True, True, {}),
    "three pairs": (6, False, True, {}),
    "whole, three axes": (128, True, False, {"mrope_section": [14, 10, 8]}),
}


class InTorch(torch.Tensor):
    """`Rope` gives a subclass to torch's operators."""


@needs_nvrtc
@pytest.mark.parametrize(("arch", "dtype"), [("sm_80", torch.bfloat16), ("sm_100", torch.float32)])
def test_the_kernels_compile(arch, dtype, tmp_path):
    defines = {**float_defines(dtype), "DSA_TERMS": 8, "DSA_HOPPER": arch != "sm_80"}
    for source in (APPLY_ROPE, RMS_NORM, GATED_MEAN):
        assert source.compile(arch, defines, tmp_path).startswith(ELF)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("name", ROPES)
def test_rope_and_its_gradients_equal_torchs(name, dtype):
    *layout, settings = ROPES[name]
    rope, axes = Rope({"rope_theta": 1e4} | settings, *layout), 3 if "axes" in name else 1
    generator = torch.Generator().manual_seed(0)
    for tokens, heads, size, position_type in [
        (1, 1, 128, torch.int64),
        (333, 11, 256, torch.int32),
        (70, 64, 128, torch.float32),
        (0, 4, 128, torch.int64),
    ]:
        drawn = torch.randint(1 << 24, (tokens, axes), generator=generator)
        positions = drawn.to("cuda", position_type).T.squeeze(0)
        stored = normal(0, heads, tokens, 2 * size, device="cuda", dtype=dtype).requires_grad_()
        vectors = stored.transpose(0, 1)[..., 1::2]
        results = [rope(each, positions) for each in (vectors, vectors.as_subclass(InTorch))]
        assert torch.equal(*results)
        assert ("Rope" in type(results[0].grad_fn).__name__) == (tokens > 0)
        positions.zero_()
        above = normal(1, tokens, 1, size, device="cuda", dtype=dtype).expand(-1, heads, -1)
        assert torch.equal(*(torch.autograd.grad(each, vectors, above)[0] for each in results))


@pytest.mark.gpu
def test_second_and_forward_derivatives_are_rotations():
    rope, positions = Rope({"rope_theta": 1e4}, 64, True), torch.arange(500, 509, device="cuda")
    vectors, above, tangent = normal(0, 3, 9, 4, 128, device="cuda", dtype=torch.float32)
    vectors, above = vectors.clone().requires_grad_(), above.clone().requires_grad_()
    (gradient,) = torch.autograd.grad(rope(vectors, positions), vectors, above, create_graph=True)
    assert torch.equal(torch.autograd.grad(gradient, above, tangent)[0], rope(tangent, positions))
    with forward_ad.dual_level():
        result = rope(forward_ad.make_dual(vectors.detach(), tangent), positions)
        assert torch.equal(forward_ad.unpack_dual(result).tangent, rope(tangent, positions))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize(("shape", "offset"), [((700, 5, 128), 1), ((9, 256), 0), ((0, 128), 0)])
def test_the_norm_has_the_same_bits_with_and_without_gradients(shape, offset, dtype):
    norm = RmsNorm(shape[-1], 1e-2, offset).cuda()
    norm.weight.data = normal(0, shape[-1], device="cuda", dtype=torch.float32)
    vectors = normal(1, *shape[:-1], 2 * shape[-1], device="cuda", dtype=dtype)[..., 1::2]
    expected = norm(vectors)
    assert expected.requires_grad
    with torch.no_grad():
        assert torch.equal(norm(vectors), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 3, 8, 22])
def test_the_gated_mean_has_the_same_bits_with_and_without_gradients(tokens):
    both = normal(0, 300, tokens, 256, device="cuda", dtype=torch.float32) * 3
    both[::3, : tokens // 2] = -torch.inf
    both[1, 0, 5] = both[2, 0, 200] = torch.nan
    expected = gated_mean(*both.clone().requires_grad_().chunk(2, 2))
    assert expected.requires_grad
    assert expected.isnan().sum() == 2
    torch.testing.assert_close(
        gated_mean(*both.chunk(2, 2)), expected, rtol=0, atol=0, equal_nan=True
    )
