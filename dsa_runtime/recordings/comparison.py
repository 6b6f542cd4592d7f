"""Where two recordings first differ, and how much of each layer's selection they share."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dsa_runtime.recordings.contents import Contents, PackedIndices
from dsa_runtime.recordings.errors import RecordingError
from dsa_runtime.recordings.packed_layer import blocks

_CPU = torch.device("cpu")
_ALMOST_ONE = 1 - 2**-24  # in float32, one position in millions would round away


@dataclass(frozen=True, eq=False)
class Difference:
    """What `Recording.compare` returns for recordings that are not equal."""

    token: int
    """The first token that differs in any layer, or that only one recording has."""
    layer: int
    """The first layer in which that token differs."""
    overlap: Tensor
    """float32 `[layers]`: of the positions selected for the tokens that both have, the share that
    both selected. It is 1 only if every row has the same positions, in whatever order."""


def compare(ours: Contents, theirs: Contents) -> Difference | None:
    """It unpacks a few rows at a time."""
    if ours.shape[1:] != theirs.shape[1:]:
        one, other = (f"{each.shape[1]} layers and k={each.shape[2]}" for each in (ours, theirs))
        raise RecordingError(f"cannot compare a recording of {one} with one of {other}")
    tokens = min(ours.shape[0], theirs.shape[0])
    firsts = [] if ours.shape == theirs.shape else [(tokens, 0)]
    known: dict[tuple[int, int], tuple[int | None, float]] = {}
    overlap = []
    for layer in range(ours.shape[1]):
        sources = _source(ours, layer), _source(theirs, layer)
        if sources not in known:
            known[sources] = _compare_layer(ours, theirs, layer, tokens)
        token, share = known[sources]
        overlap.append(share)
        if token is not None:
            firsts.append((token, layer))
    if not firsts:
        return None
    return Difference(*min(firsts), torch.tensor(overlap, dtype=torch.float32, device=_CPU))


def _source(contents: Contents, layer: int) -> int:
    return contents.sources[layer] if isinstance(contents, PackedIndices) else layer


def _compare_layer(
    ours: Contents, theirs: Contents, layer: int, tokens: int
) -> tuple[int | None, float]:
    """The first token that differs, if any, and the overlap."""
    if isinstance(ours, PackedIndices) and isinstance(theirs, PackedIndices):
        one, other = (each.stored[each.sources[layer]] for each in (ours, theirs))
        if one.same_as(other):
            return None, 1.0
    first, shared, selected = None, 0, 0
    for block in blocks(0, tokens, ours.shape[2], _CPU):
        a, b = (each.rows(layer, block.start, block.stop, _CPU).numpy() for each in (ours, theirs))
        differs = (a != b).any(1)
        if first is None and differs.any():
            first = block.start + int(differs.argmax())
        in_a, in_b = _distinct(a), _distinct(b[differs])
        in_either = _distinct(np.concatenate([a[differs], b[differs]], 1))
        shared += int(in_a.sum() + in_b.sum() - in_either.sum())
        selected += int(in_a[~differs].sum() + np.maximum(in_a[differs], in_b).sum())
    return first, 1.0 if shared == selected else min(shared / selected, _ALMOST_ONE)


def _distinct(rows: NDArray[np.int32]) -> NDArray[np.int64]:
    """How many different positions each row has."""
    rows = np.sort(rows)
    new = rows >= 0
    new[:, 1:] &= rows[:, 1:] != rows[:, :-1]
    counts: NDArray[np.int64] = new.sum(1)
    return counts
