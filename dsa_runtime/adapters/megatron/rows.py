"""`BatchRows`: which keys each row of a Megatron batch sees, and which sequence it belongs to.

Megatron describes packed, padded and context-parallel batches alike, by each row's range of keys.
The start of that range names the row's sequence, and its length gives the token.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from dsa_runtime.adapters.finding import find
from dsa_runtime.adapters.trainers.layout import TokenLayout
from dsa_runtime.errors import ArgumentError

VARIANTS = "megatron.core.transformer.experimental_attention_variant"


@dataclass(frozen=True)
class BatchRows:
    """Tensors are int64 `[batch, rows]`, and count along one batch entry's keys."""

    token_starts: Tensor
    token_ends: Tensor
    starts: Tensor
    ends: Tensor
    """The same ranges in the indexer's keys, which are fewer if it pools tokens."""
    key_tokens: int
    """How many tokens a batch entry has, on all ranks together."""

    @classmethod
    def of(
        cls, queries: Tensor, keys: int, mask: Tensor | None, starts: Tensor, ends: Tensor
    ) -> "BatchRows":
        """From Megatron's additive `[batch, rows, keys]` mask, or else its `[rows]` bounds."""
        if mask is not None:
            starts, ends = _ranges(mask.isfinite())
        shape = queries.shape[1], queries.shape[0]
        starts, ends = (each.long().clamp(max=keys).expand(shape) for each in (starts, ends))
        return cls(starts, ends, starts, ends, keys)

    def pooled(self, first_tokens: Tensor, size: int) -> "BatchRows":
        """Key `g` stands for `size` tokens from `first_tokens[g]`. Unused keys, last, have -1."""
        firsts = first_tokens.masked_fill(first_tokens < 0, torch.iinfo(torch.int32).max)
        starts = torch.searchsorted(firsts, self.token_starts.contiguous())
        ends = torch.searchsorted(firsts + size, self.token_ends.contiguous(), right=True)
        return replace(self, starts=starts, ends=ends.maximum(starts))

    def layout(self, packing: Any, padding: Sequence[Tensor | None]) -> TokenLayout:
        """Describe the flattened batch. This waits for the device.

        Args:
            packing: Megatron's `PackedSeqParams`, or None if each batch entry is a sequence. Empty
                sequences and the rows after the last sequence do not count.
            padding: bool masks that the caller gave Megatron, which are true for padding.
        """
        starts, ends = torch.stack([self.token_starts, self.token_ends]).cpu()
        (batch, rows), is_padding = starts.shape, ends <= starts
        masks = [each for each in padding if each is not None and each.shape[-1] == rows]
        for mask in masks:
            is_padding = is_padding | mask.cpu().bool()
        if packing is None:
            owners = torch.arange(batch, device="cpu")[:, None].expand(-1, rows)
            lengths = [self.key_tokens] * batch
        else:
            edges, lengths = _packed_sequences(packing)
            owners = torch.searchsorted(edges, starts, right=True) - 1
        has_masks = bool(masks) or bool(packing is None and starts.any())
        return TokenLayout(
            sequences=len(lengths),
            owners=owners.masked_fill(is_padding | (owners >= len(lengths)), -1).flatten(),
            tokens=(ends - starts - 1).flatten(),
            windows=(self.ends - self.starts).flatten(),
            key_starts=self.starts.flatten().int(),
            lengths=lengths,
            ends_at_last_row=has_masks,
        )


def _packed_sequences(packing: Any) -> tuple[Tensor, list[int]]:
    """The rows at which the sequences that are not empty begin and end, and their real tokens."""
    edges = find(f"{VARIANTS}.dsa_layout:get_packed_qk_cu_seqlens")(packing)[0].cpu().long()
    unpadded = edges if packing.cu_seqlens_q is None else packing.cu_seqlens_q.cpu().long()
    return edges.unique(), unpadded.diff().minimum(edges.diff())[edges.diff() > 0].tolist()


def _ranges(visible: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's first visible key and the key after its last. This waits for the device."""
    starts = visible.byte().argmax(-1)
    ends = starts + visible.sum(-1)
    columns = torch.arange(visible.shape[-1], device=visible.device)
    if not torch.equal(visible, (columns >= starts[..., None]) & (columns < ends[..., None])):
        raise ArgumentError(
            "attention_mask hides keys between others that a row sees; "
            "each row must see one unbroken range"
        )
    return starts, ends
