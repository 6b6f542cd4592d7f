"""The indexer's gradient beside cuDNN's, and beside the TileLang kernel in Megatron-Core.

Each call starts from the target and the softmax of the scores, as cuDNN's does, and returns the
gradients of the queries, keys and weights. It needs megatron-core, tilelang and
nvidia-cudnn-frontend.
"""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from bench.collectives.table import Row
from bench.training.meters import milliseconds, peak_bytes, random_inputs
from bench.training.sizes import K, spread_indices
from dsa_runtime.adapters.finding import find
from dsa_runtime.training import selected_scores

_TILELANG = (
    "megatron.core.transformer.experimental_attention_variant.ops.tilelang_indexer_bwd"
    ":indexer_bwd_interface"
)
_CUDNN = "cudnn:DSA.indexer_backward_wrapper"


def peer_rows(tokens: int, heads: int, device: torch.device, runs: int) -> list[Row]:
    """Memory is the peak beyond the inputs. "difference" is relative to our gradients."""
    queries, keys, weights = inputs = random_inputs(tokens, heads, device)
    leaves = [each.detach().requires_grad_() for each in inputs]
    indices = spread_indices(torch.arange(1, tokens + 1, device=device))
    target = torch.randn(tokens, K, device=device).masked_fill_(indices < 0, -torch.inf).softmax(1)
    scores = selected_scores(*leaves, indices)
    predicted, one = scores.detach().softmax(1), torch.ones(1, device=device)

    def to_scores() -> Tensor:
        return (predicted - target).div_(tokens)

    def ours() -> Sequence[Tensor]:
        return torch.autograd.grad(scores, leaves, to_scores(), retain_graph=True)

    def tilelang() -> Sequence[Tensor]:
        found = find(_TILELANG)(queries, weights, keys, indices, to_scores())
        return found[0], found[2], found[1]

    def cudnn(deterministic: bool) -> Sequence[Tensor]:
        given = queries, weights, keys, target.clone(), predicted, indices  # it edits the target
        found = find(_CUDNN)(*(each[None] for each in given), one, deterministic=deterministic)
        return found["d_index_q"][0], found["d_index_k"][0], found["d_weights"][0]

    calls: dict[str, Callable[[], Sequence[Tensor]]] = {
        "ours": ours,
        "cuDNN": partial(cudnn, False),
        "cuDNN, deterministic": partial(cudnn, True),
        "TileLang": tilelang,
    }
    expected, rows = ours(), list[Row]()
    for name, call in calls.items():
        found = call()
        errors = [
            (a.float() - b).norm() / b.float().norm() for a, b in zip(found, expected, strict=True)
        ]
        rows.append(
            {
                "heads": heads,
                "kernel": name,
                "ms": milliseconds(call, device, runs),
                "MB": peak_bytes(call, device) / 1e6,
                "repeats": "yes" if all(map(torch.equal, call(), found)) else "no",
                "difference": f"{torch.stack(errors).max():.1e}",
            }
        )
    return rows
