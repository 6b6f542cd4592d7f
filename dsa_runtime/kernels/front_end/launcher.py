"""Launches rope.cu and layers.cu. Each launch takes a contiguous output as its last tensor."""

from typing import NamedTuple

import torch
from torch import Tensor

from dsa_runtime.config.settings import KernelConfig
from dsa_runtime.jit.gpu import describe_gpu
from dsa_runtime.jit.launch import Launch, Launcher
from dsa_runtime.jit.loader import Grid, Kernel, KernelSource
from dsa_runtime.kernels.common.floats import float_bits, float_defines
from dsa_runtime.kernels.common.sources import cuda_struct, kernel_source

APPLY_ROPE = kernel_source("front_end/rope.cu", "apply_rope")
RMS_NORM = kernel_source("front_end/layers.cu", "rms_norm")
GATED_MEAN = kernel_source("front_end/layers.cu", "gated_mean")
_Rows = cuda_struct("front_end/layers.cu", "Rows")
_POSITION_TYPES = (torch.int32, torch.int64, torch.float32)  # in the order of rope.cu


class Rotation(NamedTuple):
    first_channel: int
    interleaved: bool
    gain: float
    backwards: bool = False
    """Turn by the opposite angles, which is the transpose of the rotation."""


@Launcher
def launch_rope(tensors: tuple[Tensor, Tensor, Tensor, Tensor], rotation: Rotation) -> Launch:
    """Takes the arguments of `Rope.forward`, and its `[axes, pairs]` frequencies."""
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
    per_call = "vectors", "positions", "frequencies", "out"
    return Launch(_load(APPLY_ROPE, vectors), Grid(tokens, channels), arguments, per_call)


@Launcher
def launch_rms_norm(tensors: tuple[Tensor, Tensor, Tensor], settings: tuple[float, int]) -> Launch:
    """Takes `[tokens, heads, size]` vectors and a float32 weight, then epsilon and the offset."""
    (vectors, _, _), (epsilon, offset) = tensors, settings
    tokens, heads, size = vectors.shape
    arguments = RMS_NORM.arguments(
        vectors=_Rows(None, *vectors.stride()),
        heads=heads,
        offset=offset,
        epsilon_bits=float_bits(epsilon),
    )
    kernel = _load(RMS_NORM, vectors, DSA_TERMS=size)
    return Launch(kernel, Grid(tokens * heads, size), arguments, ("vectors.data", "weight", "out"))


@Launcher
def launch_gated_mean(tensors: tuple[Tensor, Tensor, Tensor], _settings: None) -> Launch:
    """Takes float32 `[keys, tokens, channels]` values and gates."""
    values, gates, _ = tensors
    keys, tokens, channels = values.shape
    arguments = GATED_MEAN.arguments(_Rows(None, *values.stride()), _Rows(None, *gates.stride()))
    kernel = _load(GATED_MEAN, values, DSA_TERMS=tokens)
    return Launch(kernel, Grid(keys, channels), arguments, ("values.data", "gates.data", "out"))


def _load(source: KernelSource, values: Tensor, **defines: int) -> Kernel:
    gpu = describe_gpu(values.get_device(), KernelConfig())
    return source.load(gpu, float_defines(values.dtype) | defines)
