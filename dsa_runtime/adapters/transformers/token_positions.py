"""Between a padded or packed batch's columns and each sequence's own token positions.

A row is named by its sequence and by how many keys it sees, so nothing here depends on the
padding, on how a sequence is cut into calls, or on how often a layer is run again.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from dsa_runtime.training.recording import Recording, RecordingError

_MARK_WIDTH = 8  # values of a token's embedding that tell it from other tokens


class Rows:
    """The query rows of one call, from `visible`, the `[batch, queries, keys]` that each sees."""

    def __init__(self, visible: Tensor) -> None:
        self._visible = visible.flatten(0, 1)
        self._seen = self._visible.cumsum(1, dtype=torch.int32)
        counts = self._seen[:, -1].view(visible.shape[:2])
        first_key = visible.byte().argmax(2).masked_fill_(counts == 0, -1).cummax(1).values
        before = torch.nn.functional.pad(first_key[:, :-1], (1, 0), value=-1)
        opens = (first_key > before) & (before >= 0)  # the next sequence of a packed row
        opens[:, 0] = True
        # Padding sees nothing, or just what the token before it saw.
        real = (counts > 0) & (opens | (counts != counts.roll(1, 1)))
        self._real, self._tokens = real.flatten().cpu(), counts.flatten().cpu().long() - 1
        self._owners = opens.flatten().cumsum(0).cpu() - 1
        self.sequences = int(self._owners[-1]) + 1

    def by_sequence(self) -> Iterator[tuple[Tensor, Tensor]]:
        """For each sequence, its real rows and those tokens' positions, on the CPU."""
        for sequence in range(self.sequences):
            rows = (self._real & (self._owners == sequence)).nonzero()[:, 0]
            yield rows, self._tokens[rows]

    def to_positions(self, columns: Tensor, k: int) -> Tensor:
        """`[rows, k]` token positions of the visible `columns`, then -1."""
        positions = self._seen.gather(1, columns) - 1
        positions.masked_fill_(~self._visible.gather(1, columns), -1)
        return torch.nn.functional.pad(positions, (0, k - columns.shape[1]), value=-1)

    def to_columns(self, positions: Tensor) -> Tensor:
        """The reverse; -1 stays."""
        return torch.searchsorted(self._seen, positions + 1).masked_fill_(positions < 0, -1)


class Tape:
    """What the selecting layers chose, kept on the CPU by sequence and token."""

    def __init__(self, layers: int, k: int) -> None:
        self._layers, self._k = layers, k
        self._parts: list[dict[int, list[tuple[Tensor, Tensor]]]] = []
        self._first_layer: int | None = None
        self._marks: defaultdict[int, list[list[float]]] = defaultdict(list)

    def write(self, layer: int, rows: Rows, columns: Tensor, inputs: Tensor) -> None:
        """Keep `columns`. `inputs` are the layer's, a row for each of `rows`."""
        self._parts = self._parts or [{} for _ in range(rows.sequences)]
        if rows.sequences != len(self._parts):
            raise RecordingError(
                f"the recording began with {len(self._parts)} sequences, but this call has "
                f"{rows.sequences}; record one batch at a time"
            )
        if self._first_layer in (None, layer):
            self._first_layer = layer
            self._check_continues(rows, inputs[:, :_MARK_WIDTH].float().cpu())
        positions = rows.to_positions(columns, self._k).cpu()
        for parts, (own, tokens) in zip(self._parts, rows.by_sequence(), strict=True):
            if len(own):
                parts.setdefault(layer, []).append((tokens, positions[own]))

    def recordings(self) -> list[Recording]:
        """A layer that reuses an earlier one's selection repeats it."""
        recordings = []
        for parts in self._parts:
            count = max((int(each[-1][0][-1]) + 1 for each in parts.values()), default=0)
            indices = torch.full((count, self._layers, self._k), -1, dtype=torch.int32)
            for layer in range(self._layers):
                if layer and layer not in parts:
                    indices[:, layer] = indices[:, layer - 1]
                for tokens, positions in parts.get(layer, ()):  # a token run again overwrites
                    indices[tokens[tokens < count], layer] = positions[tokens < count]
            recordings.append(Recording(indices))
        return recordings

    def _check_continues(self, rows: Rows, marks: Tensor) -> None:
        """A sequence may take back its last tokens, as a draft does, or be run again whole."""
        for sequence, (own, tokens) in enumerate(rows.by_sequence()):
            if not len(own):
                continue
            seen, first, new = self._marks[sequence], int(tokens[0]), marks[own]
            if first > len(seen):
                raise RecordingError(
                    f"sequence {sequence} goes on at token {first}, but {len(seen)} are recorded; "
                    "fill its cache inside the record block"
                )
            if first == 0 and seen and not _starts_with(new, torch.tensor(seen).to(new)):
                raise RecordingError(
                    f"row {sequence} now holds another sequence than the one recorded; "
                    "record one batch at a time, and no beam search"
                )
            seen[first:] = new.tolist()


def _starts_with(marks: Tensor, start: Tensor) -> bool:
    """Up to rounding, which on a GPU depends on the batch's shape."""
    return len(marks) >= len(start) and marks[: len(start)].allclose(start, 0.02, 1e-4, True)


def replay(recordings: Sequence[Recording], layer: int, rows: Rows, columns: Tensor) -> Tensor:
    """`columns`, with each real row replaced by what was recorded for its token."""
    if rows.sequences != len(recordings):
        raise RecordingError(
            f"there are {len(recordings)} recordings, but this call has {rows.sequences} sequences"
        )
    width = columns.shape[1]
    positions = torch.full(columns.shape, -1, dtype=torch.int32)
    for sequence, (own, tokens) in enumerate(rows.by_sequence()):
        recorded = recordings[sequence].indices
        # Generation never feeds its last token back, so that one selects for itself.
        if len(own) and tokens[-1] > len(recorded):
            raise RecordingError(
                f"recording {sequence} has {len(recorded)} tokens, "
                f"but its sequence has {int(tokens[-1]) + 1}"
            )
        own, tokens = own[tokens < len(recorded)], tokens[tokens < len(recorded)]
        found = recorded[tokens, layer].cpu()
        valid = torch.arange(found.shape[1]) <= tokens[:, None]
        wrong = ((found >= 0) != valid) | (found > tokens[:, None])
        if wrong.any():
            raise RecordingError(
                f"recording {sequence} does not match this run: token "
                f"{int(tokens[wrong.any(1)][0])} of layer {layer} holds no selection "
                "among the tokens up to it"
            )
        positions[own] = found[:, :width]
    # A row with fewer than k tokens takes them all, so its masked columns are the same as ever.
    replayed = rows.to_columns(positions.to(columns.device))
    return torch.where(replayed < 0, columns, replayed)
