"""`ReplayReport`: what a replay has done, for a training log."""

from collections import Counter
from dataclasses import dataclass, field

import torch
from torch import Tensor


@dataclass
class ReplayReport:
    """What a replay has done so far. A row is one token in one layer that selects.

    Padding is not counted, and a row that backward runs again counts once.
    """

    replayed_rows: int = 0
    selected_rows: int = 0
    """The rows that selected for themselves: last tokens, and sequences without a recording."""
    _recorded: Counter[int] = field(default_factory=Counter, repr=False)
    _shared: Counter[int] = field(default_factory=Counter, repr=False)

    @property
    def overlap(self) -> float | None:
        """The share of the replayed positions that the model would have selected too.

        None unless the replay was given `overlap=True` and has replayed a position.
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

    def __add__(self, other: "ReplayReport") -> "ReplayReport":
        """The report of both, such as of two micro-batches or two pipeline stages."""
        return ReplayReport(*(own + vars(other)[name] for name, own in vars(self).items()))
