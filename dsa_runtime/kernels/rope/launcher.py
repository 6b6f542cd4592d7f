"""Launches rope.cu."""

from typing import NamedTuple

import torch
from torch import Tensor

from dsa_runtime.config.settings import KernelConfig
from dsa_runtime.jit.gpu import describe_gpu
from dsa_runtime.jit.launch import Launch, Launcher
from dsa_runtime.jit.loader import Grid
from dsa_runtime.kernels.common.floats import float_bits, float_defines
from dsa_runtime.kernels.common.sources import kernel_source

APPLY_ROPE = kernel_source("rope/rope.cu", "apply_rope")
_POSITION_TYPES = (torch.int32, torch.int64, torch.float32)  # in the order of rope.cu


class Rotation(NamedTuple):
    first_channel: int
    interleaved: bool
    gain: float
    backwards: bool = False
    """Turn by the opposite angles, which is the transpose of the rotation."""


@Launcher
def launch_rope(tensors: tuple[Tensor, Tensor, Tensor, Tensor], rotation: Rotation) -> Launch:
    """Takes the arguments of `Rope.forward`, its frequencies, and a contiguous output."""
    vectors, positions, frequencies, _ = tensors
    (tokens, heads, channels), (axes, pairs) = vectors.shape, frequencies.shape
    axis_stride, token_stride = positions.expand(axes, tokens).stride()
    arguments = APPLY_ROPE.arguments(
        token_stride=vectors.stride(0),
        head_stride=vectors.stride(1),
        channel_stride=vectors.stride(2),
        position_token_stride=token_stride * positions.element_size(),
        position_axis_stride=axis_stride * positions.element_size(),
        position_type=_POSITION_TYPES.index(positions.dtype),
        heads=heads,
        axes=axes,
        pairs=pairs,
        first_channel=rotation.first_channel,
        interleaved=rotation.interleaved,
        backwards=rotation.backwards,
        gain_bits=float_bits(rotation.gain),
    )
    gpu = describe_gpu(vectors.get_device(), KernelConfig())
    kernel = APPLY_ROPE.load(gpu, float_defines(vectors.dtype))
    per_call = "vectors", "positions", "frequencies", "out"
    return Launch(kernel, Grid(tokens, channels), arguments, per_call)
