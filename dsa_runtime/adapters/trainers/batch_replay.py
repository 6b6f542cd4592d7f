"""`BatchReplay`: the state of one replay block, and `ReplayReport`: what the block has done."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from dsa_runtime.recordings.recording import Recording


@dataclass
class ReplayReport:
    """What a replay block has done so far. A row is one token in one layer that selects.

    Padding and the layers that backward runs again are not counted.
    """

    replayed_rows: int = 0
    selected_rows: int = 0
    """The rows that selected for themselves: last tokens, and sequences without a recording."""
    _recorded: Counter[int] = field(default_factory=Counter, repr=False)
    _shared: Counter[int] = field(default_factory=Counter, repr=False)

    @property
    def overlap(self) -> float | None:
        """The share of the replayed positions that the model would have selected too.

        None unless the block was opened with `overlap=True` and has replayed a position.
        """
        recorded = self._recorded.total()
        return self._shared.total() / recorded if recorded else None

    @property
    def overlap_by_layer(self) -> dict[int, float]:
        """`overlap` for each layer that has replayed a position."""
        return {layer: self._shared[layer] / n for layer, n in self._recorded.items() if n}

    def add_overlap(self, layer: int, recorded: Tensor, own: Tensor) -> None:
        """Both are `[rows, k]`: distinct positions, and -1 for none."""
        both = torch.cat([recorded, own], 1).sort().values
        self._shared[layer] += int(((both[:, 1:] == both[:, :-1]) & (both[:, 1:] >= 0)).sum())
        self._recorded[layer] += int((recorded >= 0).sum())


@dataclass(eq=False)
class BatchReplay:
    """One replay block. Megatron also stores on this object the selections that layers share."""

    recordings: Sequence[Recording | None]
    lengths: Sequence[int] | None
    """The number of real tokens in each sequence, if the user gave them."""
    k: int
    measures_overlap: bool = False
    report: ReplayReport = field(default_factory=ReplayReport)
    is_used: bool = False
    """Whether the attached model has run with these recordings."""
    wrong_last_tokens: dict[tuple[int, int], str] = field(default_factory=dict)
    """By sequence and length: why the last token's row was not replayed."""
