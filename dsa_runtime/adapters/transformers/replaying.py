"""Puts recorded selections in place of an indexer's own, once they are known to fit the batch."""

from collections.abc import Sequence

import torch
from torch import Tensor

from dsa_runtime.adapters.transformers.token_positions import QueryRows
from dsa_runtime.recordings.possible_rows import check_rows
from dsa_runtime.recordings.recording import Recording, RecordingError


def check_tokens(recordings: Sequence[Recording], rows: QueryRows, token_ids: Tensor) -> None:
    """Refuse recordings of other tokens than `token_ids`, which has one for each of `rows`."""
    _check_count(recordings, rows)
    for sequence, own, tokens in rows.by_sequence():
        try:
            recordings[sequence].check_tokens(token_ids[own], int(tokens[0]))
        except RecordingError as error:
            raise RecordingError(f"sequence {sequence}: {error}") from None


def replay(recordings: Sequence[Recording], layer: int, rows: QueryRows, columns: Tensor) -> Tensor:
    """`columns`, with each real row replaced by what was recorded for its token."""
    _check_count(recordings, rows)
    positions = torch.full_like(columns, -1, dtype=torch.int32)
    for sequence, own, tokens in rows.by_sequence():
        recorded = recordings[sequence].shape[0]
        # Generation never feeds its last token back, so that one selects for itself.
        if tokens[-1] > recorded:
            raise RecordingError(
                f"recording {sequence} has {recorded} tokens, "
                f"but its sequence has {int(tokens[-1]) + 1}"
            )
        own, tokens = own[tokens < recorded], tokens[tokens < recorded]
        if len(own):
            first = int(tokens[0])
            found = recordings[sequence].rows(layer, first, first + len(own), columns.device)
            check_rows(f"recording {sequence}", found, layer, first, rows.lengths[own])
            positions[own] = found[:, : columns.shape[1]]
    # A row with fewer than k keys takes them all, so its masked columns are the same as ever.
    replayed = rows.to_columns(positions)
    return torch.where(replayed < 0, columns, replayed)


def _check_count(recordings: Sequence[Recording], rows: QueryRows) -> None:
    if rows.sequences != len(recordings):
        raise RecordingError(
            f"there are {len(recordings)} recordings, but this call has {rows.sequences} sequences"
        )
