"""The error of `selected_scores`, `indexer_loss` and their gradients, beside float64."""

import torch
from torch import Tensor

from bench.collectives.table import Row
from bench.training.sizes import K, spread_indices
from dsa_runtime.training import indexer_loss, selected_scores

_INPUTS = "queries", "keys", "weights"
_ROWS, _KEYS = 128, 8192  # the float64 products of 64 heads take 0.5 GB
# What the loss is multiplied by. Unscaled, the gradients are among float16's denormals.
_SCALES = {torch.bfloat16: (1e-25, 1.0, 1e30), torch.float16: (1.0, 1e3, 1e6)}


def accuracy_rows(heads: int, device: torch.device) -> list[Row]:
    """Each error is `norm(ours - exact) / norm(exact)`.

    "rounding" is the error of the exact gradient of the keys, once rounded to the inputs' dtype.
    """
    indices = spread_indices(torch.linspace(K // 2, _KEYS, _ROWS, device=device).long())
    target = torch.randn(_ROWS, K, device=device).masked_fill_(indices < 0, -torch.inf).softmax(1)
    shapes = (_ROWS, heads, 128), (_KEYS, 128), (_ROWS, heads)
    queries, keys, weights = (torch.randn(shape, device=device) for shape in shapes)
    weights /= (heads * 128) ** 0.5
    rows: list[Row] = []
    for dtype, scales in _SCALES.items():
        inputs = [each.to(dtype).requires_grad_() for each in (queries, keys, weights)]
        exact_scores, exact_loss, *exact = _in_float64(inputs, indices, target)
        scores = selected_scores(*inputs, indices).masked_fill(indices < 0, 0)
        for scale in scales:
            loss = indexer_loss(*inputs, indices, target)
            found = torch.autograd.grad(loss * scale, inputs)
            pairs = {"scores": (scores, exact_scores), "loss": (loss, exact_loss)}
            for name, ours, wanted in zip(_INPUTS, found, exact, strict=True):
                pairs[name] = ours, wanted * scale
            pairs["rounding"] = pairs["keys"][1].to(dtype), pairs["keys"][1]
            errors = {name: f"{(a - b).norm() / b.norm():.1e}" for name, (a, b) in pairs.items()}
            rows.append({"heads": heads, "dtype": str(dtype), "scale": f"{scale:.0e}", **errors})
    return rows


def _in_float64(inputs: list[Tensor], indices: Tensor, target: Tensor) -> list[Tensor]:
    """The scores with 0 for padding, the loss and its gradients, by the dense formula."""
    queries, keys, weights = leaves = [each.detach().double().requires_grad_() for each in inputs]
    dense, padding = torch.einsum("rh,rhn->rn", weights, (queries @ keys.T).relu()), indices < 0
    scores = dense.gather(1, indices.clamp(min=0).long()).masked_fill(padding, 0)
    logs = scores.masked_fill(padding, -torch.inf).log_softmax(1).masked_fill(padding, 0)
    wanted = torch.nn.functional.normalize(target.double(), p=1)
    loss = torch.nn.functional.kl_div(logs, wanted, reduction="batchmean")
    return [scores, loss, *torch.autograd.grad(loss, leaves)]
