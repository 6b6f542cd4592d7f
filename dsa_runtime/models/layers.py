"""Batch-invariant norms and pooling.

torch's reductions choose their order of addition by the tensor's shape. The functions here always
add in one order, so a pooled key has the same bits whether a prefill or a decode step completes it.
On a GPU, a call that needs no derivative is one launch of kernels/front_end, with the same bits.
"""

import torch
from torch import Tensor, nn
from torch.autograd.forward_ad import unpack_dual

from dsa_runtime.arguments import FLOAT_DTYPES
from dsa_runtime.kernels.front_end.launcher import launch_gated_mean, launch_rms_norm
from dsa_runtime.tracing import is_traced


def takes_kernel(values: Tensor) -> bool:
    """A tracer or a tensor subclass must see torch's operators. A compiler fuses those itself."""
    if is_traced() or type(values) not in (Tensor, nn.Parameter):
        return False
    return values.is_cuda and values.dtype in FLOAT_DTYPES and values.numel() > 0


def _takes_kernel_without_derivative(*tensors: Tensor) -> bool:
    return all(
        takes_kernel(each)
        and not (each.requires_grad and torch.is_grad_enabled())
        and unpack_dual(each).tangent is None
        for each in tensors
    )


class RmsNorm(nn.Module):
    """Computes in float32, and multiplies by `offset + weight`."""

    def __init__(self, size: int, epsilon: float, offset: int = 0) -> None:
        super().__init__()
        self.eps, self.offset = epsilon, offset
        self.weight = nn.Parameter(torch.full((size,), 1.0 - offset, dtype=torch.float32))

    def forward(self, vectors: Tensor) -> Tensor:
        """`vectors` is `[tokens, size]` or `[tokens, heads, size]`, and `size` a power of two."""
        weight = self.weight.float()
        if _takes_kernel_without_derivative(vectors, weight):
            by_head = vectors if vectors.dim() == 3 else vectors.reshape(-1, 1, weight.shape[0])
            out = vectors.new_empty(vectors.shape)
            launch_rms_norm((by_head, weight.contiguous(), out), (self.eps, self.offset))
            return out
        values = vectors.float()
        mean_square = ordered_sum(values * values, -1)[..., None] / values.shape[-1]
        normed = values / (mean_square + self.eps).sqrt() * (weight + self.offset)
        return normed.to(vectors.dtype)


def gated_mean(values: Tensor, gates: Tensor) -> Tensor:
    """Average `[keys, tokens, channels]` over tokens, weighted by each channel's softmax of gates.

    A token whose gate is -inf is left out, whatever its value.
    """
    float32 = values.dtype == gates.dtype == torch.float32
    if float32 and _takes_kernel_without_derivative(values, gates):
        out = values.new_empty(values.shape[::2])
        launch_gated_mean((values, gates, out), None)
        return out
    shares = (gates - gates.amax(1, keepdim=True)).exp()
    return ordered_sum(shares * values.where(gates > -torch.inf, 0), 1) / ordered_sum(shares, 1)


def ordered_sum(values: Tensor, dim: int) -> Tensor:
    """Sum over `dim` by adding the second half to the first until one entry is left."""
    while (size := values.shape[dim]) > 1:
        first, second, odd = values.split([size // 2, size // 2, size % 2], dim)
        values = torch.cat([first + second, odd], dim) if size % 2 else first + second
    return values.squeeze(dim)
