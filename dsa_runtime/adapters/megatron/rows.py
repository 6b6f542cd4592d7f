"""`BatchRows`: which keys each row of a Megatron batch sees, and which sequence it belongs to.

Megatron describes packed, padded and context-parallel batches alike, by each row's range of keys.
The start of that range names the row's sequence, and its length gives the token.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from dsa_runtime.errors import ArgumentError


class TokenRun(NamedTuple):
    """Rows that are one sequence's tokens from `first` on."""

    sequence: int
    rows: slice
    first: int


@dataclass(frozen=True)
class BatchRows:
    """Tensors are int64 `[batch, rows]`, and count along one batch entry's keys."""

    token_starts: Tensor
    token_ends: Tensor
    starts: Tensor
    ends: Tensor
    """The same ranges in the indexer's keys, which are fewer if it pools tokens."""

    @classmethod
    def of(
        cls, queries: Tensor, keys: int, mask: Tensor | None, starts: Tensor, ends: Tensor
    ) -> "BatchRows":
        """From Megatron's additive `[batch, rows, keys]` mask, or else its `[rows]` bounds."""
        if mask is not None:
            starts, ends = _ranges(mask.isfinite())
        shape = queries.shape[1], queries.shape[0]
        starts, ends = (each.long().clamp(max=keys).expand(shape) for each in (starts, ends))
        return cls(starts, ends, starts, ends)

    def pooled(self, first_tokens: Tensor, size: int) -> "BatchRows":
        """Key `g` stands for `size` tokens from `first_tokens[g]`. Unused keys, last, have -1."""
        firsts = first_tokens.masked_fill(first_tokens < 0, torch.iinfo(torch.int32).max)
        starts = torch.searchsorted(firsts, self.token_starts.contiguous())
        ends = torch.searchsorted(firsts + size, self.token_ends.contiguous(), right=True)
        return replace(self, starts=starts, ends=ends.maximum(starts))

    def sequences(self, boundaries: Tensor | None) -> tuple[int, list[TokenRun]]:
        """How many there are, and their rows in the flattened batch. It waits for the device.

        Args:
            boundaries: a packed batch's `cu_seqlens`. Empty sequences and the rows after the last
                do not count. None: each batch entry is a sequence.
        """
        starts, ends = torch.stack([self.token_starts, self.token_ends]).cpu()
        batch, rows = starts.shape
        if boundaries is None:
            count, owners = batch, torch.arange(batch, device="cpu")[:, None].expand(-1, rows)
        else:
            edges = boundaries.cpu().long().unique()
            count, owners = len(edges) - 1, torch.searchsorted(edges, starts, right=True) - 1
        owners = owners.masked_fill((ends <= starts) | (owners >= count), -1)
        return count, list(_runs(owners.flatten(), (ends - starts - 1).flatten()))


def _runs(owners: Tensor, tokens: Tensor) -> Iterator[TokenRun]:
    breaks = ((owners.diff() != 0) | (tokens.diff() != 1)).nonzero()[:, 0].add(1).tolist()
    for start, stop in zip([0, *breaks], [*breaks, len(owners)], strict=True):
        if start < stop and owners[start] >= 0:
            yield TokenRun(int(owners[start]), slice(start, stop), int(tokens[start]))


def _ranges(visible: Tensor) -> tuple[Tensor, Tensor]:
    """It waits for the device."""
    starts = visible.byte().argmax(-1)
    ends = starts + visible.sum(-1)
    columns = torch.arange(visible.shape[-1], device=visible.device)
    if not torch.equal(visible, (columns >= starts[..., None]) & (columns < ends[..., None])):
        raise ArgumentError(
            "attention_mask hides keys between others that a row sees; "
            "each row must see one unbroken range"
        )
    return starts, ends
