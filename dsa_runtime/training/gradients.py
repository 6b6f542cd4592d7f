"""`selected_scores` and `indexer_loss`: the differentiable part of an indexer."""

from collections.abc import Callable, Iterator
from typing import Any, Protocol

import torch
from torch import Tensor

from dsa_runtime.arguments import FLOAT_DTYPES, INDEX_DTYPES, check_device, check_tensor
from dsa_runtime.errors import ArgumentError
from dsa_runtime.tracing import between_graphs
from dsa_runtime.training.selected_keys import Gradients, plain_chunks
from dsa_runtime.training.triton_support import runs_triton

_Inputs = tuple[Tensor, Tensor, Tensor, Tensor]
# What the fused kernels take. A row's query and its gradient must fit a program's registers.
_FUSED_DTYPES, _FUSED_HEAD_SIZES, _MOST_FUSED_HEADS = (torch.bfloat16, torch.float16), (64, 128), 64


@between_graphs
def selected_scores(queries: Tensor, keys: Tensor, weights: Tensor, indices: Tensor) -> Tensor:
    """`sum over h of weights[row, h] * relu(queries[row, h] . keys[indices[row, j]])`.

    Nothing is quantised. The gradients of the queries, keys and weights repeat bit for bit.
    On a GPU, an index outside `keys` counts as -1; the CPU refuses it. Queries and keys that are
    both bfloat16 or both float16, with up to 64 heads of size 64 or 128, run on tensor cores.

    Args:
        queries: `[rows, heads, head_size]`, of any sizes.
        keys: `[keys, head_size]`.
        weights: `[rows, heads]`. These three are each float32, bfloat16 or float16.
        indices: `[rows, k]` into `keys`, in any order, with -1 for padding.

    Returns:
        float32 `[rows, k]`, with -inf for padding.
    """
    inputs = _check_inputs(queries, keys, weights, indices)
    with _without_autocast(inputs[0]):
        scores: Tensor = _Scores.apply(*inputs)
    return scores


@between_graphs
def indexer_loss(
    queries: Tensor, keys: Tensor, weights: Tensor, indices: Tensor, target: Tensor
) -> Tensor:
    """KL(`target`, softmax of `selected_scores`), averaged over the rows that have an index.

    Args:
        queries, keys, weights, indices: as in `selected_scores`.
        target: `[rows, k]`, the attention that each selected key gets. Each row is scaled to add up
            to 1, and a row of zeros has no loss. Where an index is -1, the target may be anything.
            The target gets no gradient.

    Returns:
        A float32 scalar; 0 if no row has an index.
    """
    inputs = _check_inputs(queries, keys, weights, indices)
    indices = inputs[3]
    target = check_tensor("target", target, FLOAT_DTYPES, indices.shape, indices.device).detach()
    if target.is_cpu and target.numel() and not 0 <= target.min() <= target.max() < torch.inf:
        wrong = ((target < 0) | ~target.isfinite()) & (indices >= 0)
        _refuse("target", target, wrong, "is no probability")
    with _without_autocast(target):
        loss: Tensor = _Loss.apply(*inputs, target)
    return loss


class _Chunk(Protocol):
    """Some of the rows, as `PlainRows` or `FusedRows`. The first of those documents the members."""

    @property
    def rows(self) -> slice: ...

    @property
    def padding(self) -> Tensor: ...

    def scores(self, out: Tensor | None = None) -> Tensor: ...

    def losses(self, target: Tensor) -> tuple[Tensor, Tensor]: ...

    def loss_gradient(self, target: Tensor, scale: Tensor) -> Tensor: ...

    def backpropagate(self, to_scores: Tensor, gradients: Gradients) -> None: ...


def _chunks(queries: Tensor, keys: Tensor, weights: Tensor, indices: Tensor) -> Iterator[_Chunk]:
    """Divide the rows, for the fused kernels if those take the inputs."""
    if (
        queries.dtype == keys.dtype
        and queries.dtype in _FUSED_DTYPES
        and queries.shape[1] <= _MOST_FUSED_HEADS
        and queries.shape[2] in _FUSED_HEAD_SIZES
        and all(each.numel() for each in (queries, keys, indices))
        and runs_triton(queries.device)
    ):
        from dsa_runtime.training.fused_keys import fused_chunks

        return fused_chunks(queries, keys, weights, indices)
    return plain_chunks(queries, keys, weights, indices)


class _Scores(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Tensor) -> Tensor:
        ctx.save_for_backward(*inputs)
        scores = inputs[0].new_empty(inputs[3].shape, dtype=torch.float32)
        for part in _chunks(*inputs):
            part.scores(out=scores[part.rows])
        return scores

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        def of_scores(part: _Chunk) -> Tensor:
            return gradient[part.rows].masked_fill(part.padding, 0)

        return *_backward(ctx, ctx.saved_tensors, of_scores), None


class _Loss(torch.autograd.Function):
    """This does not use `_Scores`, so that neither pass has to hold all `[rows, k]` scores."""

    @staticmethod
    def forward(ctx: Any, *given: Tensor) -> Tensor:
        *inputs, target = given
        losses = target.new_empty(len(target), dtype=torch.float64)
        filled = target.new_empty(len(target), dtype=torch.bool)
        for part in _chunks(*inputs):
            losses[part.rows], filled[part.rows] = part.losses(target[part.rows])
        count = filled.sum().clamp_(min=1)
        ctx.save_for_backward(*given, count)
        return (losses.sum() / count).float()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        *inputs, target, count = ctx.saved_tensors
        scale = gradient / count

        def of_scores(part: _Chunk) -> Tensor:
            return part.loss_gradient(target[part.rows], scale)

        return *_backward(ctx, inputs, of_scores), None, None


def _backward(
    ctx: Any, inputs: Any, of_scores: Callable[[_Chunk], Tensor]
) -> tuple[Tensor | None, ...]:
    """The gradients of the queries, keys and weights, from those of each chunk's scores."""
    if torch.is_grad_enabled():
        raise ArgumentError(
            "selected_scores and indexer_loss have no second derivative; "
            "run their backward pass without create_graph=True"
        )
    (queries, keys, weights, indices), wanted = inputs, ctx.needs_input_grad
    count, size = keys.shape
    gradients = Gradients(
        queries.new_empty(queries.shape) if wanted[0] else None,
        keys.new_zeros(count + indices.shape[1], size, dtype=torch.float32) if wanted[1] else None,
        weights.new_empty(weights.shape) if wanted[2] else None,
    )
    with _without_autocast(queries):
        for part in _chunks(*inputs):
            part.backpropagate(of_scores(part), gradients)
    to_keys = None if gradients.keys is None else gradients.keys[:count].to(keys.dtype)
    return gradients.queries, to_keys, gradients.weights


def _without_autocast(tensor: Tensor) -> torch.autocast:
    return torch.autocast(tensor.device.type, enabled=False)


def _check_inputs(queries: Tensor, keys: Tensor, weights: Tensor, indices: Tensor) -> _Inputs:
    queries = check_tensor("queries", queries, FLOAT_DTYPES, ["rows", "heads", "head size"], None)
    (rows, heads, size), device = queries.shape, check_device(queries.device)
    keys = check_tensor("keys", keys, FLOAT_DTYPES, ["keys", size], device)
    weights = check_tensor("weights", weights, FLOAT_DTYPES, [rows, heads], device)
    indices = check_tensor("indices", indices, INDEX_DTYPES, [rows, "k"], device)
    if indices.is_cpu and indices.numel() and (indices.min() < -1 or indices.max() >= len(keys)):
        outside = (indices < -1) | (indices >= len(keys))
        _refuse("indices", indices, outside, f"is neither -1 nor one of the {len(keys)} keys")
    return queries, keys, weights, indices


def _refuse(name: str, values: Tensor, wrong: Tensor, cause: str) -> None:
    """Name the first of `values` that is `wrong`, if there is one."""
    if wrong.any():
        row = int(wrong.any(1).nonzero()[0])
        column = int(wrong[row].nonzero()[0])
        raise ArgumentError(f"{name}[{row}, {column}] = {values[row, column].item()} {cause}")
