"""`BatchReplay`: puts recorded rows in place of a batch's own selection, once they are checked."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from dsa_runtime.adapters.trainers.layout import TokenLayout, TokenRun
from dsa_runtime.recordings.errors import RecordingError
from dsa_runtime.recordings.recording import Recording
from dsa_runtime.recordings.replay_checks import check_length, checked_rows

SelectRows = Callable[[Tensor | None], Tensor]
"""The model's own `[n, k]` indices, for the rows that a bool CPU tensor marks. None: all rows."""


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
    _wrong_last_tokens: dict[tuple[int, int], str] = field(default_factory=dict)
    """By sequence and length: why the last token's row was not replayed."""

    def select(self, layer: int, layout: TokenLayout, own: SelectRows, is_repeat: bool) -> Tensor:
        """int32 `[rows, k]` indices. `own` selects only for the rows that have no recorded row."""
        self.is_used = True
        if layout.sequences != len(self.recordings):
            raise RecordingError(
                f"there are {len(self.recordings)} recordings, but this batch has "
                f"{layout.sequences} sequences; give None for a sequence that has no recording"
            )
        runs = layout.runs(self.lengths)
        positions = layout.key_starts.new_full((len(layout.owners), self.k), -1)
        lacking = torch.ones(len(positions), dtype=torch.bool, device="cpu")
        for run in runs:
            if (recording := self.recordings[run.sequence]) is not None:
                found = self._rows(recording, layer, layout, run)
                rows = slice(run.rows.start, run.rows.start + len(found))
                positions[rows], lacking[rows] = found, False
        indices = layout.to_indices(positions)
        if self.measures_overlap and not is_repeat:
            selected = own(None)
            self.report.add_overlap(layer, positions, layout.to_positions(selected))
            indices[lacking] = selected[lacking].int()
        elif lacking.any():
            indices[lacking] = own(lacking).int()
        if not is_repeat:
            replayed = int((~lacking).sum())
            self.report.replayed_rows += replayed
            self.report.selected_rows += sum(run.stop - run.first for run in runs) - replayed
        return indices

    def _rows(self, recording: Recording, layer: int, layout: TokenLayout, run: TokenRun) -> Tensor:
        """The recorded rows of the run's first tokens. The remaining tokens may lack a row."""
        name, ids = f"recording {run.sequence}", layout.token_ids
        ids, windows = None if ids is None else ids[run.rows], layout.windows[run.rows]
        if (cause := self._wrong_last_tokens.get((run.sequence, run.first))) is not None:
            raise RecordingError(cause)  # the sequence goes on, so that token was not its last
        if not _rest_is_padding(layout, run, recording.shape[0] + 1):
            check_length(name, recording, run.length)

        def rows_before(stop: int) -> Tensor:
            count = max(stop - run.first, 0)
            try:
                if ids is not None:
                    recording.check_tokens(ids[:count], run.first)
            except RecordingError as error:
                raise RecordingError(f"sequence {run.sequence}: {error}") from None
            return checked_rows(name, recording, layer, min(run.first, stop), windows[:count])

        stop = min(run.stop, recording.shape[0])
        try:
            return rows_before(stop)
        except RecordingError as error:
            if stop != run.length or layout.is_decode_step:
                raise
            cause = str(error)
        # The last token's row never matters: the sample may have been cut and closed with EOS.
        rows = rows_before(stop - 1)
        self._wrong_last_tokens[run.sequence, stop] = cause
        return rows


def _rest_is_padding(layout: TokenLayout, run: TokenRun, token: int) -> bool:
    """Whether the sequence holds only the model's pad ids from position `token` on."""
    if layout.token_ids is None or not layout.pad_ids or run.length <= token:
        return False
    rest = (layout.owners == run.sequence) & (layout.tokens >= token)
    return set(layout.token_ids[rest].tolist()) <= set(layout.pad_ids)
