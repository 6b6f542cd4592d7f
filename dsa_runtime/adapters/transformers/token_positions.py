"""Converts between the columns of a padded or packed batch and each sequence's token positions.

The attention mask alone says which sequence a query row belongs to, and which token it is: token
`t` sees `t + 1` keys. So a recording does not depend on padding, packing or the size of a call.
"""

from collections.abc import Iterator

import torch
from torch import Tensor


def visible_keys(scores: Tensor, mask: Tensor | None) -> Tensor:
    """Bool `[batch, queries, keys]`, from a boolean or additive `mask`, or else from -inf."""
    if mask is None:
        return scores != -torch.inf
    if mask.dtype != torch.bool:
        mask = mask > torch.finfo(mask.dtype).min / 2
    return mask.expand(scores.shape)


class QueryRows:
    """The `batch * queries` rows of one indexer call. The arguments are `visible_keys`'s."""

    def __init__(self, scores: Tensor, mask: Tensor | None) -> None:
        visible = visible_keys(scores, mask)
        self._visible = visible.flatten(0, 1)
        self._seen = self._visible.cumsum(1, dtype=torch.int32)
        counts = self._seen[:, -1].view(visible.shape[:2])
        first_key = visible.byte().argmax(2).masked_fill_(counts == 0, -1).cummax(1).values
        before = torch.nn.functional.pad(first_key[:, :-1], (1, 0), value=-1)
        opens = (first_key > before) & (before >= 0)  # the next sequence of a packed row
        opens[:, 0] = True
        # Padding sees nothing, or just what the token before it saw.
        real = (counts > 0) & (opens | (counts != counts.roll(1, 1)))
        if mask is not None:  # that token may be in the cache: then the row sees no new key
            last_key = self._seen.argmax(1).view(counts.shape)
            cached = (last_key - torch.arange(counts.shape[1], device=counts.device)).max()
            real &= last_key >= cached
        self._real, self._tokens = real.flatten().cpu(), counts.flatten().cpu().long() - 1
        self._owners = opens.flatten().cumsum(0).cpu() - 1
        self.sequences = int(self._owners[-1]) + 1

    def by_sequence(self) -> Iterator[tuple[int, Tensor, Tensor]]:
        """Each sequence with tokens here: its number, their rows and positions, on the CPU."""
        for sequence in range(self.sequences):
            rows = (self._real & (self._owners == sequence)).nonzero()[:, 0]
            if len(rows):
                yield sequence, rows, self._tokens[rows]

    def to_positions(self, columns: Tensor, k: int) -> Tensor:
        """`[rows, k]` token positions of the visible `columns`, then -1."""
        positions = self._seen.gather(1, columns) - 1
        positions.masked_fill_(~self._visible.gather(1, columns), -1)
        return torch.nn.functional.pad(positions, (0, k - columns.shape[1]), value=-1)

    def to_columns(self, positions: Tensor) -> Tensor:
        """The reverse; -1 stays."""
        return torch.searchsorted(self._seen, positions + 1).masked_fill_(positions < 0, -1)
