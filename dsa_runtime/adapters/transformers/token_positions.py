"""Converts between the columns of a padded or packed batch and positions in each sequence.

The attention mask alone says which sequence a query row belongs to, and which token it is. So a
recording does not depend on padding, packing or the size of a call. Releases have two kinds of
mask: counts of tokens, and before those, a dense one.
"""

import abc
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import pad

from dsa_runtime.models.description import ModelDescription


def visible_keys(scores: Tensor, mask: Tensor | None) -> Tensor:
    """Bool, in the shape of `scores`: from a boolean or additive `mask`, or else from -inf."""
    if mask is None:
        return scores != -torch.inf
    if mask.dtype != torch.bool:
        mask = mask > torch.finfo(mask.dtype).min / 2
    return mask.expand(scores.shape)


class QueryRows(abc.ABC):
    """The `batch * queries` rows of one indexer call.

    Args:
        real: bool `[batch, queries]`, false for padding.
        opens: the same, true where a sequence's rows begin.
        tokens: each row's position in its sequence.
        lengths: how many keys each row sees.
    """

    def __init__(self, real: Tensor, opens: Tensor, tokens: Tensor, lengths: Tensor) -> None:
        self._real, self._tokens = real.flatten().cpu(), tokens.flatten().cpu().long()
        self._owners = opens.flatten().cumsum(0).cpu() - 1
        self.sequences = int(self._owners[-1]) + 1
        self.lengths = lengths.flatten()

    def by_sequence(self) -> Iterator[tuple[int, Tensor, Tensor]]:
        """Each sequence with tokens here: its number, their rows and positions, on the CPU."""
        for sequence in range(self.sequences):
            rows = (self._real & (self._owners == sequence)).nonzero()[:, 0]
            if len(rows):
                yield sequence, rows, self._tokens[rows]

    @abc.abstractmethod
    def to_positions(self, columns: Tensor) -> Tensor:
        """int32: where each of the `[rows, n]` columns is in its row's window; -1 if outside."""

    @abc.abstractmethod
    def to_columns(self, positions: Tensor) -> Tensor:
        """The reverse; -1 stays."""


class CountedRows(QueryRows):
    """From a running count of real tokens, whose last `queries + 1` values bound the rows.

    Keys are stored without padding, so a window is a run of columns. In a packed row the count
    jumps between sequences, to where a new key begins.
    """

    def __init__(self, scores: Tensor, counts: Tensor, model: ModelDescription) -> None:
        batch, queries, _ = scores.shape
        counts = counts[..., -queries - 1 :].expand(batch, -1)
        steps, counts = counts.diff(), counts[:, 1:]
        real, opens = steps > 0, steps > 1
        skipped = torch.where(opens, counts - 1, 0).cummax(1).values
        opens[:, 0] = True
        own = torch.where(real, counts - skipped, 0)
        super().__init__(real, opens, own - 1, model.keys_seen(own))
        self._starts = (skipped // model.tokens_per_key).reshape(-1, 1)

    def to_positions(self, columns: Tensor) -> Tensor:
        positions = (columns - self._starts).int()
        return positions.masked_fill_((positions < 0) | (positions >= self.lengths[:, None]), -1)

    def to_columns(self, positions: Tensor) -> Tensor:
        return (positions + self._starts).masked_fill_(positions < 0, -1)


class MaskedRows(QueryRows):
    """From what `visible_keys` takes. Each key is a token, so token `t` sees `t + 1` of them."""

    def __init__(self, scores: Tensor, mask: Tensor | None) -> None:
        visible = visible_keys(scores, mask)
        self._visible = visible.flatten(0, 1)
        self._seen = self._visible.cumsum(1, dtype=torch.int32)
        counts = self._seen[:, -1].view(visible.shape[:2])
        first_key = visible.byte().argmax(2).masked_fill_(counts == 0, -1).cummax(1).values
        before = pad(first_key[:, :-1], (1, 0), value=-1)
        opens = (first_key > before) & (before >= 0)  # the next sequence of a packed row
        opens[:, 0] = True
        # Padding sees nothing, or just what the token before it saw.
        real = (counts > 0) & (opens | (counts != counts.roll(1, 1)))
        if mask is not None:  # that token may be in the cache: then the row sees no new key
            last_key = self._seen.argmax(1).view(counts.shape)
            cached = (last_key - torch.arange(counts.shape[1], device=counts.device)).max()
            real &= last_key >= cached
        super().__init__(real, opens, counts - 1, counts)

    def to_positions(self, columns: Tensor) -> Tensor:
        positions = self._seen.gather(1, columns) - 1
        return positions.masked_fill_(~self._visible.gather(1, columns), -1)

    def to_columns(self, positions: Tensor) -> Tensor:
        return torch.searchsorted(self._seen, positions + 1).masked_fill_(positions < 0, -1)
