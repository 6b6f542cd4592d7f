"""`TokenLayout`: which sequence and which token each query row of a batch is.

A recording counts a sequence's own tokens and keys, whereas a framework counts along its padded or
packed batch. Each framework describes its batch with this class, which converts between the two.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from dsa_runtime.recordings.errors import RecordingError


class TokenRun(NamedTuple):
    """Consecutive rows that are one sequence's tokens from position `first` on."""

    sequence: int
    rows: slice
    first: int
    length: int
    """The number of tokens that the whole sequence has so far."""

    @property
    def stop(self) -> int:
        return int(self.first + self.rows.stop - self.rows.start)


@dataclass
class TokenLayout:
    """Every tensor has one entry for each row of the flattened batch."""

    sequences: int
    owners: Tensor
    """On the CPU: the number of the row's sequence, or -1 for padding."""
    tokens: Tensor
    """On the CPU: the row's position in its sequence."""
    windows: Tensor
    """How many keys the row sees."""
    key_starts: Tensor
    """int32: the framework's index of the first of those keys."""
    lengths: Sequence[int] | None = None
    """Each sequence's tokens, on all ranks. Later rows are padding. None: not known."""
    ends_at_last_row: bool = True
    """Whether a sequence ends with its last row here, as a mask of the padding shows."""
    token_ids: Tensor | None = None
    """int64, on the CPU."""
    pad_ids: Mapping[int, bool] = field(default_factory=dict)
    """The token ids that the model declares to be padding, and whether each is also EOS."""
    is_decode_step: bool = False
    """Whether each sequence has one row, which is there to produce the next token."""
    has_new_cache: bool = False
    """Whether the call's cache of earlier tokens is one that the record block has not seen."""

    def runs(self, declared: Sequence[int] | None) -> list[TokenRun]:
        """The rows that are not padding. `declared` is the `lengths` that the user passed."""
        owners, tokens = self.owners, self.tokens
        if declared is not None and len(declared) != self.sequences:
            raise RecordingError(
                f"there are {len(declared)} lengths, but this batch has {self.sequences} sequences"
            )
        for number, most in enumerate(self.lengths or ()):
            if declared is not None and declared[number] > most:
                raise RecordingError(
                    f"lengths[{number}] is {declared[number]}, but that sequence has {most} tokens"
                )
        limits = [each for each in (self.lengths, declared) if each is not None]
        if self.ends_at_last_row:
            ends = tokens.new_zeros(self.sequences + 1)  # the first entry takes the padding
            limits.append(ends.scatter_reduce_(0, owners + 1, tokens + 1, "amax")[1:].tolist())
        lengths = [min(each) for each in zip(*limits, strict=True)]
        is_real = tokens < torch.tensor([*lengths, 0], device="cpu")[owners]
        owners = owners.where(is_real, -1)
        starts = torch.ones_like(is_real)
        starts[1:] = (owners.diff() != 0) | ((tokens.diff() != 1) & (owners[1:] >= 0))
        edges = [*starts.nonzero()[:, 0].tolist(), len(owners)]
        firsts = zip(owners[starts].tolist(), tokens[starts].tolist(), strict=True)
        return [
            TokenRun(owner, slice(*edges[number : number + 2]), first, lengths[owner])
            for number, (owner, first) in enumerate(firsts)
            if owner >= 0
        ]

    def to_positions(self, indices: Tensor) -> Tensor:
        """int32: where each of `[rows, k]` indices is in its row's window, or -1 if outside."""
        positions = indices.int() - self.key_starts[:, None]
        return positions.masked_fill_((positions < 0) | (positions >= self.windows[:, None]), -1)

    def to_indices(self, positions: Tensor) -> Tensor:
        """The reverse of `to_positions`. -1 stays -1."""
        return (positions + self.key_starts[:, None]).masked_fill_(positions < 0, -1)
