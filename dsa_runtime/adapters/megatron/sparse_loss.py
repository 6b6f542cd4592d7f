"""Megatron's sparse indexer loss, on given indices and without a `[rows, keys]` matrix.

Megatron's fused losses make their own selection, and its plain one holds that matrix for every
attention head. Neither can serve the replay of a long sequence.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from dsa_runtime.training.gradients import indexer_loss

# Floats of scratch. The CPU's stay in its cache; a GPU needs more to hide its launches.
_CPU_SCRATCH, _GPU_SCRATCH = 2**21, 2**27


def sparse_loss(given: Any, indices: Tensor) -> Tensor:
    """`given` has the arguments of `FusedDSAIndexerLoss`; `indices` is `[batch, rows, k]`."""
    batch, rows, _ = indices.shape
    indices = indices[..., : len(given.k)]  # any further columns are padding
    counted: Tensor | int = max(batch * rows, 1)
    if (real := given.query_valid_rows) is not None:
        indices, counted = indices.masked_fill(~real[..., None], -1), real.sum().clamp(min=1)
    with torch.no_grad(), torch.autocast(indices.device.type, enabled=False):
        target = indices.new_empty(indices.shape, dtype=torch.float32)
        for entry in range(batch):
            queries, keys = given.query[:, entry], given.key[:, entry]
            _attention_mass(queries, keys, given.softmax_scale, indices[entry], target[entry])
        if given.pg_collection.tp.size() > 1:  # each rank has some of the heads
            dist.all_reduce(target, group=given.pg_collection.tp)
    sums = [
        indexer_loss(given.q[:, entry], given.k[:, entry], given.weights[:, entry], own, wanted)
        * (own[:, 0] >= 0).sum()
        for entry, (own, wanted) in enumerate(zip(indices, target, strict=True))
    ]
    scale = given.loss_coeff / (1 if given.calculate_per_token_loss else counted)
    loss: Tensor = torch.stack(sums).sum() * scale
    return loss


def _attention_mass(
    queries: Tensor, keys: Tensor, scale: float, indices: Tensor, out: Tensor
) -> None:
    """Each head's softmax over a row's selected keys, summed over the heads, into `[rows, k]`.

    `queries` and `keys` are `[tokens, heads, size]`.
    """
    if keys.stride(1) == 0:  # latent attention has one key for all heads
        keys = keys[:, :1]
    keys = keys.float()
    (rows, heads, size), groups, k = queries.shape, keys.shape[1], indices.shape[1]
    scratch = _CPU_SCRATCH if keys.is_cpu else _GPU_SCRATCH
    step = max(scratch // (k * (groups * size + 2 * heads)), 1)
    for first in range(0, rows, step):
        own = slice(first, first + step)
        padding = indices[own] < 0
        grouped = queries[own].float().unflatten(1, (groups, -1))
        logits = torch.einsum("rghd,rkgd->rghk", grouped, keys[indices[own].clamp(min=0)])
        logits.mul_(scale).masked_fill_(padding[:, None, None], -torch.inf)
        out[own] = logits.softmax(-1).sum((1, 2)).masked_fill_(padding, 0)
