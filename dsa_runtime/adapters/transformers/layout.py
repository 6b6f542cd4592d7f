"""Reads a `TokenLayout` from the attention mask that a transformers indexer is given.

The mask alone says which sequence a query row belongs to, and which token it is. Recent releases
of transformers pass a running count of tokens as the mask, and early ones pass a dense mask.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from dsa_runtime.adapters.trainers.layout import TokenLayout
from dsa_runtime.models.description import ModelDescription
from dsa_runtime.recordings.errors import RecordingError


def visible_keys(scores: Tensor, mask: Tensor | None) -> Tensor:
    """Bool, in the shape of `scores`: from a boolean or additive `mask`, or else from -inf."""
    if mask is None:
        return scores != -torch.inf
    if mask.dtype != torch.bool:
        mask = mask > torch.finfo(mask.dtype).min / 2
    return mask.expand(scores.shape)


class CountedLayout(TokenLayout):
    """From a running count of real tokens, whose last `queries + 1` values bound the rows.

    Keys are stored without padding, so a window is a range of columns. Between packed sequences
    the count jumps to the start of a new key.
    """

    def __init__(self, batch: int, queries: int, counts: Tensor, model: ModelDescription) -> None:
        counts = counts[..., -queries - 1 :].expand(batch, -1)
        steps, counts = counts.diff(), counts[:, 1:]
        real, opens = steps > 0, steps > 1
        skipped = torch.where(opens, counts - 1, 0).cummax(1).values
        seen = torch.where(real, counts - skipped, 0)
        windows, key_starts = model.keys_seen(seen), skipped // model.tokens_per_key
        super().__init__(*_tokens(real, opens, seen), windows.flatten(), key_starts.flatten().int())


class MaskedLayout(TokenLayout):
    """From the arguments of `visible_keys`. Padding may lie between the keys that a row sees."""

    def __init__(self, scores: Tensor, mask: Tensor | None) -> None:
        visible = visible_keys(scores, mask)
        self._visible = visible.flatten(0, 1)
        self._ranks = self._visible.cumsum(1, dtype=torch.int32)
        seen = self._ranks[:, -1].view(visible.shape[:2])
        first_key = visible.byte().argmax(2).masked_fill_(seen == 0, -1).cummax(1).values
        before = pad(first_key[:, :-1], (1, 0), value=-1)
        opens = (first_key > before) & (before >= 0)  # the next sequence of a packed row
        opens[:, 0] = True
        # Padding sees nothing, or just what the token before it saw.
        real = (seen > 0) & (opens | (seen != seen.roll(1, 1)))
        if mask is not None:  # that token may be in the cache: then the row sees no new key
            last_key = self._ranks.argmax(1).view(seen.shape)
            cached = (last_key - torch.arange(seen.shape[1], device=seen.device)).max()
            real &= last_key >= cached
        super().__init__(*_tokens(real, opens, seen), seen.flatten(), first_key.flatten().int())

    def to_positions(self, indices: Tensor) -> Tensor:
        columns = indices.clamp(min=0).long()
        positions = self._ranks.gather(1, columns) - 1
        return positions.masked_fill_((indices < 0) | ~self._visible.gather(1, columns), -1)

    def to_indices(self, positions: Tensor) -> Tensor:
        columns = torch.searchsorted(self._ranks, positions + 1, out_int32=True)
        return columns.masked_fill_(positions < 0, -1)


def check_separated(layout: TokenLayout, first_tokens: Tensor) -> None:
    """Refuse a packed row that the model takes as one sequence.

    `first_tokens` is bool, and marks the rows at which the model's caller says a sequence starts.
    """
    merged = first_tokens & (layout.owners >= 0) & (layout.tokens > 0)
    if merged.any():
        row = int(merged.nonzero()[0])
        raise RecordingError(
            f"position_ids or cu_seq_lens_q start a new sequence at token "
            f"{int(layout.tokens[row])} of row {int(layout.owners[row])}, but transformers does "
            "not separate these packed sequences, so each attends to those before it; pass "
            "cu_seq_lens_q and cu_seq_lens_k, or pad the batch if the model ignores them, as "
            "DeepSeek V4 does"
        )


def _tokens(real: Tensor, opens: Tensor, seen: Tensor) -> tuple[int, Tensor, Tensor]:
    """The first three fields of a `TokenLayout`, from three `[batch, queries]` tensors.

    Args:
        real: false for padding.
        opens: true where a packed row's next sequence starts.
        seen: how many tokens the row's sequence has, up to the row's own.
    """
    numbers = pad(opens[:, 1:], (1, 0), value=True).flatten().cumsum(0).cpu() - 1
    owners = numbers.where(real.flatten().cpu(), -1)
    return int(numbers[-1]) + 1, owners, seen.flatten().cpu().long() - 1
