"""Where two recordings first differ, and how much of each layer's selection they share."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dsa_runtime.recordings.contents import Contents, PackedIndices
from dsa_runtime.recordings.errors import RecordingError, needing_memory
from dsa_runtime.recordings.packed_layer import blocks

_CPU = torch.device("cpu")
_ALMOST_ONE = 1 - 2**-24  # float32 would round one differing position in millions up to 1


@dataclass(frozen=True, eq=False)
class Difference:
    """What `Recording.compare` returns for recordings that are not equal."""

    token: int
    """The position of the first token that differs in any layer, or that only one recording has."""
    layer: int
    """The first layer in which that token differs."""
    overlap: Tensor
    """float32 `[layers]`: of the positions selected for the tokens that both have, the share that
    both selected. It is 1 only if every row has the same positions, in whatever order."""


def compare(ours: Contents, theirs: Contents, starts: tuple[int, int]) -> Difference | None:
    """Unpacks a few rows at a time. `starts` has the position of each one's first token.

    One recording may have one token more at its end: a rollout has no row for its last token,
    which it never feeds to the model, while a trainer has one.
    """
    if ours.shape[1:] != theirs.shape[1:]:
        one, other = (f"{each.shape[1]} layers and k={each.shape[2]}" for each in (ours, theirs))
        raise RecordingError(f"cannot compare a recording of {one} with one of {other}")
    stops = starts[0] + ours.shape[0], starts[1] + theirs.shape[0]
    common = range(max(starts), min(stops))
    differences = []
    if starts[0] != starts[1]:
        differences.append((min(starts), 0))
    elif abs(stops[0] - stops[1]) > 1:
        differences.append((common.stop, 0))
    by_sources: dict[tuple[int, int], tuple[int | None, float]] = {}
    overlap = []
    for layer in range(ours.shape[1]):
        sources = _source(ours, layer), _source(theirs, layer)
        if sources not in by_sources:
            with needing_memory(f"compare recordings of k={ours.shape[2]}"):
                by_sources[sources] = _compare_layer(ours, theirs, starts, layer, common)
        token, share = by_sources[sources]
        overlap.append(share)
        if token is not None:
            differences.append((token, layer))
    if not differences:
        return None
    return Difference(*min(differences), torch.tensor(overlap, dtype=torch.float32, device=_CPU))


def _source(contents: Contents, layer: int) -> int:
    return contents.sources[layer] if isinstance(contents, PackedIndices) else layer


def _compare_layer(
    ours: Contents, theirs: Contents, starts: tuple[int, int], layer: int, tokens: range
) -> tuple[int | None, float]:
    """The first of `tokens` that differs, if any, and the overlap."""
    if isinstance(ours, PackedIndices) and isinstance(theirs, PackedIndices):
        one, other = (
            each.stored[each.sources[layer]][tokens.start - start :][: len(tokens)]
            for each, start in zip((ours, theirs), starts, strict=True)
        )
        if one.same_as(other):
            return None, 1.0
    first, shared, selected = None, 0, 0
    for block in blocks(tokens.start, tokens.stop, ours.shape[2], _CPU):
        a, b = (
            each.rows(layer, block.start - start, block.stop - start, _CPU).numpy()
            for each, start in zip((ours, theirs), starts, strict=True)
        )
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
