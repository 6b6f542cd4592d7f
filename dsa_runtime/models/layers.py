"""Batch-invariant norms and pooling.

torch's reductions choose their order of addition by the tensor's shape. The functions here always
add in one order, so a pooled key has the same bits whether a prefill or a decode step completes it.
"""

import torch
from torch import Tensor, nn


class RmsNorm(nn.Module):
    """Computes in float32, and multiplies by `offset + weight`."""

    def __init__(self, size: int, epsilon: float, offset: int = 0) -> None:
        super().__init__()
        self.eps, self.offset = epsilon, offset
        self.weight = nn.Parameter(torch.full((size,), 1.0 - offset, dtype=torch.float32))

    def forward(self, vectors: Tensor) -> Tensor:
        values = vectors.float()
        mean_square = ordered_sum(values * values, -1)[..., None] / values.shape[-1]
        normed = values / (mean_square + self.eps).sqrt() * (self.weight.float() + self.offset)
        return normed.to(vectors.dtype)


def gated_mean(values: Tensor, gates: Tensor) -> Tensor:
    """Average `[keys, tokens, channels]` over tokens, weighted by each channel's softmax of gates.

    A token whose gate is -inf is left out, whatever its value.
    """
    shares = (gates - gates.amax(1, keepdim=True)).exp()
    return ordered_sum(shares * values.where(gates > -torch.inf, 0), 1) / ordered_sum(shares, 1)


def ordered_sum(values: Tensor, dim: int) -> Tensor:
    """Sum over `dim` by adding the second half to the first until one entry is left."""
    while (size := values.shape[dim]) > 1:
        first, second, odd = values.split([size // 2, size // 2, size % 2], dim)
        values = torch.cat([first + second, odd], dim) if size % 2 else first + second
    return values.squeeze(dim)
