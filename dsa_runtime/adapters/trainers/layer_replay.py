"""`LayerReplay`: puts recorded rows in place of a layer's own selection, once they are checked."""

from collections.abc import Callable

import torch
from torch import Tensor

from dsa_runtime.adapters.trainers.batch_replay import BatchReplay
from dsa_runtime.adapters.trainers.layout import TokenLayout, TokenRun
from dsa_runtime.recordings.errors import RecordingError
from dsa_runtime.recordings.recording import Recording
from dsa_runtime.recordings.replay_checks import check_length, checked_rows

SelectRows = Callable[[Tensor | None], Tensor]
"""The model's own `[n, k]` indices, for the rows that a bool CPU tensor marks. None: all rows."""


class LayerReplay:
    """The replay in one call of one layer.

    Args:
        stops: for a call that backward repeats, the `stops` of the forward call. The repeat may
            lack the token ids and masks that decided which rows the forward call replayed.
    """

    def __init__(self, block: BatchReplay, layer: int, stops: dict[int, int] | None = None) -> None:
        self.block, self._layer, self._is_repeat = block, layer, stops is not None
        self.stops = {} if stops is None else stops
        """For each sequence, the token after the last one that was replayed."""
        self._found: tuple[Tensor, Tensor] | None = None

    def rows_to_score(self, layout: TokenLayout) -> Tensor | None:
        """The rows for which `select` will ask for the model's own selection. None: all rows."""
        _, lacking = self._read(layout)
        return None if self.block.measures_overlap else lacking

    def select(self, layout: TokenLayout, own: SelectRows) -> Tensor:
        """int32 `[rows, k]` indices: the recorded ones, and `own` for the rows that lack them."""
        positions, lacking = self._read(layout)
        indices = layout.to_indices(positions)
        if self.block.measures_overlap:
            selected = own(None)
            indices[lacking] = selected[lacking].int()
            if not self._is_repeat:
                self.block.report.add_overlap(self._layer, positions, layout.to_positions(selected))
        elif lacking.any():
            indices[lacking] = own(lacking).int()
        return indices

    def _read(self, layout: TokenLayout) -> tuple[Tensor, Tensor]:
        """The recorded `[rows, k]` positions, and on the CPU, which rows have none."""
        if self._found is not None:
            return self._found
        block = self.block
        block.is_used = True
        if layout.sequences != len(block.recordings):
            raise RecordingError(
                f"there are {len(block.recordings)} recordings, but this batch has "
                f"{layout.sequences} sequences; give None for a sequence that has no recording"
            )
        runs = layout.runs(block.lengths)
        positions = layout.key_starts.new_full((len(layout.owners), block.k), -1)
        lacking = torch.ones(len(positions), dtype=torch.bool, device="cpu")
        for run in runs:
            if (recording := block.recordings[run.sequence]) is None:
                continue
            if self._is_repeat:
                found = self._rows(recording, layout, run, self.stops.get(run.sequence, 0))
            elif len(found := self._fitting_rows(recording, layout, run)):
                stop = run.first + len(found)
                self.stops[run.sequence] = max(self.stops.get(run.sequence, 0), stop)
            rows = slice(run.rows.start, run.rows.start + len(found))
            positions[rows], lacking[rows] = found, False
        if not self._is_repeat:
            replayed = int((~lacking).sum())
            block.report.replayed_rows += replayed
            block.report.selected_rows += sum(run.stop - run.first for run in runs) - replayed
        self._found = positions, lacking
        return self._found

    def _fitting_rows(self, recording: Recording, layout: TokenLayout, run: TokenRun) -> Tensor:
        """The rows of the run's first tokens, if the remaining tokens may lack a row."""
        wrong_last_tokens = self.block.wrong_last_tokens
        if (cause := wrong_last_tokens.get((run.sequence, run.first))) is not None:
            raise RecordingError(cause)  # the sequence goes on, so that token was not its last
        is_declared = self.block.lengths is not None
        length = run.length if is_declared else _length_without_pad_ids(layout, run)
        check_length(f"recording {run.sequence}", recording, length)
        # If the pad id is also EOS, the first pad may be the sample's own last token.
        last = length if length < run.length and any(layout.pad_ids.values()) else length - 1
        stop = min(run.stop, recording.shape[0])
        try:
            return self._rows(recording, layout, run, stop)
        except RecordingError as error:
            if stop <= last or layout.is_decode_step:
                raise
            cause = str(error)
        # The last token's row never matters: the sample may have been cut and closed with EOS.
        rows = self._rows(recording, layout, run, max(last, 0))
        wrong_last_tokens[run.sequence, run.length] = cause
        return rows

    def _rows(self, recording: Recording, layout: TokenLayout, run: TokenRun, stop: int) -> Tensor:
        """The checked rows of the run's tokens before position `stop`."""
        first, count = min(run.first, stop), max(stop - run.first, 0)
        if layout.token_ids is not None:
            try:
                recording.check_tokens(layout.token_ids[run.rows][:count], first)
            except RecordingError as error:
                raise RecordingError(f"sequence {run.sequence}: {error}") from None
        windows = layout.windows[run.rows][:count]
        return checked_rows(f"recording {run.sequence}", recording, self._layer, first, windows)


def _length_without_pad_ids(layout: TokenLayout, run: TokenRun) -> int:
    """The sequence's length without the pad ids at its end. 0 if this call has only pads."""
    if layout.token_ids is None or not layout.pad_ids:
        return run.length
    if run.stop == run.length and int(layout.token_ids[run.rows.stop - 1]) not in layout.pad_ids:
        return run.length
    is_pad = torch.isin(layout.token_ids, torch.tensor(list(layout.pad_ids), device="cpu"))
    tokens = layout.tokens[(layout.owners == run.sequence) & (layout.tokens < run.length) & ~is_pad]
    return int(tokens.max()) + 1 if len(tokens) else 0
