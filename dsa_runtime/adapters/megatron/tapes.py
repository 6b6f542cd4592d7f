"""Moving selections between a batch's rows and its sequences' recordings."""

from collections.abc import Sequence

import torch
from torch import Tensor

from dsa_runtime.adapters.megatron.rows import BatchRows, TokenRun
from dsa_runtime.recordings.contents import PackedIndices
from dsa_runtime.recordings.packed_layer import PackedLayer
from dsa_runtime.recordings.possible_rows import check_rows
from dsa_runtime.recordings.recording import Recording, RecordingError

Sequences = tuple[int, list[TokenRun]]
"""What `BatchRows.sequences` returns."""


def replay(
    recordings: Sequence[Recording | None],
    layer: int,
    rows: BatchRows,
    sequences: Sequences,
    token_ids: Tensor | None,
    out: Tensor,
) -> Tensor:
    """Fill the recorded rows of `[batch * rows, k]`. Returns which they are, on the CPU."""
    count, runs = sequences
    if count != len(recordings):
        raise RecordingError(
            f"there are {len(recordings)} recordings, but this batch has {count} sequences; "
            "give None for one that is only padding"
        )
    starts, lengths = rows.starts.flatten(), (rows.ends - rows.starts).flatten()
    filled = torch.zeros(len(out), dtype=torch.bool, device="cpu")
    for sequence, own, first in runs:
        if (recording := recordings[sequence]) is None or first >= recording.shape[0]:
            continue
        stop = min(first + own.stop - own.start, recording.shape[0])
        own = slice(own.start, own.start + stop - first)
        if token_ids is not None:
            try:
                recording.check_tokens(token_ids[own], first)
            except RecordingError as error:
                raise RecordingError(f"sequence {sequence}: {error}") from None
        found = recording.rows(layer, first, stop, out.device)
        check_rows(f"recording {sequence}", found, layer, first, lengths[own])
        out[own], filled[own] = _shifted(found, starts[own]), True
    return filled


class BatchTape:
    """One batch's selections, packed a layer at a time."""

    def __init__(self, k: int) -> None:
        self._k = k
        self._layers: dict[int, list[PackedLayer]] = {}
        self._token_ids: list[Tensor | None] = []

    def add(
        self,
        layer: int,
        rows: BatchRows,
        sequences: Sequences,
        token_ids: Tensor | None,
        indices: Tensor,
    ) -> None:
        count, runs = sequences
        if layer in self._layers:
            raise RecordingError(f"layer {layer} ran twice; record one micro-batch in each block")
        if [(run.sequence, run.first) for run in runs] != [(each, 0) for each in range(count)]:
            raise RecordingError(
                "cannot record: this rank does not have each sequence's tokens once and in order; "
                "record without context parallelism, and pad on the right or pack"
            )
        positions = _shifted(indices, -rows.starts.flatten())
        self._layers[layer] = [PackedLayer.pack(positions[run.rows]) for run in runs]
        self._token_ids = [
            None if token_ids is None else token_ids[run.rows].to("cpu", torch.int64, copy=True)
            for run in runs
        ]

    def recordings(self, sources: Sequence[int | None]) -> list[Recording]:
        """`sources` names, for each layer, the one that selects for it. Others hold -1."""
        found = []
        for sequence, ids in enumerate(self._token_ids):
            own = {layer: each[sequence] for layer, each in self._layers.items()}
            tokens = next(iter(own.values())).table.shape[1]
            nothing = PackedLayer.pack(torch.tensor(-1, dtype=torch.int32).expand(tokens, self._k))
            layers = [nothing if each is None else own.get(each, nothing) for each in sources]
            found.append(Recording.from_contents(PackedIndices.of(layers), ids))
        return found


def _shifted(indices: Tensor, by: Tensor) -> Tensor:
    return indices.where(indices < 0, indices + by.int()[:, None])
