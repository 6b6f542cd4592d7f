"""The scores of selected keys, their loss and the gradients: launches the Triton kernels."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import triton
from torch import Tensor

from dsa_runtime.training import fused_kernels
from dsa_runtime.training.divergence_kernel import write_divergence
from dsa_runtime.training.selected_keys import Gradients, find_padding
from dsa_runtime.training.triton_support import OPTIONS

# Bytes for a chunk of rows. With fewer there are more launches, and the GPU is partly idle at the
# end of each.
_CHUNK_BYTES = 2**28
_INDEX_BYTES = 16  # for each index: its score, the score's gradient, and copies of strided inputs
# Bytes for the terms of the keys' gradient. With fewer, each key's sum is read and written oftener.
_TERM_BYTES = 2**29
_SORT_BYTES = 48  # for each term: its factor, its key, and the sort's results and scratch
_SMALLEST_TILE = 16  # that tensor cores take

# Larger tiles and more stages keep more loads in flight, but fewer programs fit a multiprocessor.
_SCORES = {"KEY_TILE": 64, "num_warps": 4, "num_stages": 3}
_ROW_GRADIENTS = {"KEY_TILE": 128, "num_warps": 4, "num_stages": 3}
# Few rows' terms fit at once, so several programs share a row, each with `COLUMNS` of its indices.
_KEY_TERMS = {"KEY_TILE": 64, "COLUMNS": 512, "num_warps": 4, "num_stages": 3}
_KEY_SUMS = {"TERM_TILE": 32, "num_warps": 1}
_DIVERGENCE = {"TILE": 2048, "num_warps": 4}


@dataclass(frozen=True)
class FusedRows:
    """A chunk of rows, with the methods of `PlainRows`. Each method gathers the keys again."""

    rows: slice
    queries: Tensor
    keys: Tensor
    weights: Tensor
    indices: Tensor

    @property
    def padding(self) -> Tensor:
        return find_padding(self.indices, len(self.keys))

    def scores(self, out: Tensor | None = None) -> Tensor:
        if out is None:
            out = torch.empty_like(self.indices, dtype=torch.float32)
        self._launch(fused_kernels.write_scores, _SCORES, slice(None), out)
        return out

    def losses(self, target: Tensor) -> tuple[Tensor, Tensor]:
        losses = target.new_empty(len(target), dtype=torch.float32)
        filled = torch.empty_like(losses, dtype=torch.bool)
        self._compare(target, losses, filled, None, None)
        return losses, filled

    def loss_gradient(self, target: Tensor, scale: Tensor) -> Tensor:
        to_scores = torch.empty_like(self.indices, dtype=torch.float32)
        self._compare(target, None, None, scale, to_scores)
        return to_scores

    def backpropagate(self, to_scores: Tensor, gradients: Gradients) -> None:
        to_scores = _aligned(to_scores)
        if gradients.queries is not None or gradients.weights is not None:
            outputs = (
                torch.empty_like(given) if whole is None else whole[self.rows]
                for given, whole in [
                    (self.queries, gradients.queries),
                    (self.weights, gradients.weights),
                ]
            )
            largest = torch.linalg.vector_norm(to_scores, torch.inf, dim=1)
            kernel = fused_kernels.write_row_gradients
            self._launch(kernel, _ROW_GRADIENTS, slice(None), to_scores, largest, *outputs)
        if gradients.keys is not None:
            rows, k = self.indices.shape
            term_bytes = torch.float16.itemsize * self.keys.shape[1] + _SORT_BYTES
            for own in _split_rows(rows, _TERM_BYTES // (k * term_bytes)):
                self._add_to_keys(own, to_scores[own], gradients.keys)

    def _compare(self, target: Tensor, *others: Tensor | None) -> None:
        """Run `write_divergence` on the scores and `target`."""
        (rows, k), inputs = self.indices.shape, (self.scores(), _aligned(target), self.indices)
        with torch.cuda.device_of(target):
            write_divergence[(rows,)](*inputs, len(self.keys), k, *others, **_DIVERGENCE, **OPTIONS)

    def _add_to_keys(self, own: slice, to_scores: Tensor, to_keys: Tensor) -> None:
        """Add the terms of the rows `own`, for each key in the order of the rows."""
        count, size = self.keys.shape
        terms = to_scores.new_empty(to_scores.numel(), size, dtype=torch.float16)
        factors = torch.empty_like(to_scores)
        self._launch(fused_kernels.write_key_terms, _KEY_TERMS, own, to_scores, terms, factors)
        order, edges = _list_by_key(self.indices[own].flatten(), count)
        with torch.cuda.device_of(terms):
            fused_kernels.add_key_terms[(count,)](
                terms, factors, order, edges, to_keys, SIZE=size, **_KEY_SUMS, **OPTIONS
            )

    def _launch(self, kernel: Any, tuning: dict[str, int], own: slice, *others: Tensor) -> None:
        """Run `kernel` on the rows `own`, with the arguments that all three kernels share."""
        queries, weights, indices = self.queries[own], self.weights[own], self.indices[own]
        (rows, heads, size), k = queries.shape, indices.shape[1]
        head_tile = max(triton.next_power_of_2(heads), _SMALLEST_TILE)
        options = {"HEADS": heads, "HEAD_TILE": head_tile, "SIZE": size, **tuning, **OPTIONS}
        with torch.cuda.device_of(queries):
            kernel[rows, triton.cdiv(k, tuning.get("COLUMNS", k))](
                queries, self.keys, weights, indices, len(self.keys), k, *others, **options
            )


def fused_chunks(
    queries: Tensor, keys: Tensor, weights: Tensor, indices: Tensor
) -> Iterator[FusedRows]:
    """Divide the rows into chunks. Inputs with other strides are copied a chunk at a time."""
    (rows, heads, size), k, keys = queries.shape, indices.shape[1], _aligned(keys)
    for own in _split_rows(rows, _CHUNK_BYTES // (k * _INDEX_BYTES + heads * size * 2)):
        yield FusedRows(
            own, _aligned(queries[own]), keys, _aligned(weights[own]), _aligned(indices[own])
        )


def _list_by_key(indices: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """`order` and `edges`: `order[edges[key]:edges[key + 1]]` are the ascending places of a key."""
    dtype = torch.int16 if count < 2**16 - 2 else torch.int32  # a sort takes a pass for each byte
    first = torch.iinfo(dtype).min + 1
    # Padding sorts before the first key or after the last, and so is in no key's list.
    shifted = torch.add(indices.clamp(-1, count), first, out=torch.empty_like(indices, dtype=dtype))
    owners, order = shifted.sort(stable=True)
    numbers = torch.arange(first, first + count + 1, dtype=dtype, device=indices.device)
    return order, torch.searchsorted(owners, numbers, out_int32=True)


def _split_rows(rows: int, most: int) -> Iterator[slice]:
    """Slices of up to `most` rows, in multiples of 8, so that each slice is aligned to 16 bytes."""
    step = max(most // 8, 1) * 8
    return (slice(first, first + step) for first in range(0, rows, step))


def _aligned(tensor: Tensor) -> Tensor:
    """`tensor`, contiguous from a multiple of 16 bytes.

    Triton compiles another kernel for other addresses, which might add in another order.
    """
    if tensor.is_contiguous() and tensor.data_ptr() % 16 == 0:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)
