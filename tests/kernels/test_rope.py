"""The RoPE kernel gives the bits of the torch code, and the same derivatives."""

import pytest
import torch
from torch.autograd import forward_ad

from dsa_runtime.kernels.common.floats import float_defines
from dsa_runtime.kernels.rope.launcher import APPLY_ROPE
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
def test_the_kernel_compiles(arch, dtype, tmp_path):
    defines = {**float_defines(dtype), "DSA_HOPPER": arch != "sm_80"}
    assert APPLY_ROPE.compile(arch, defines, tmp_path).startswith(ELF)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("name", ROPES)
def test_results_and_gradients_equal_torchs(name, dtype):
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
