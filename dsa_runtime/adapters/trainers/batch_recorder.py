"""`BatchRecorder`: sorts the rows that a batch selects into one recording for each sequence."""

from collections.abc import Sequence

import torch
from torch import Tensor

from dsa_runtime.adapters.trainers.layout import TokenLayout, TokenRun
from dsa_runtime.recordings.builder import RecordingBuilder
from dsa_runtime.recordings.errors import RecordingError
from dsa_runtime.recordings.file_format import UNKNOWN_TOKEN
from dsa_runtime.recordings.recorded_model import RecordedModel
from dsa_runtime.recordings.recording import Recording


class BatchRecorder:
    """Records one forward pass. A subclass may follow the sequences through several.

    Args:
        lengths: the number of real tokens in each sequence, if the user gave them.
    """

    def __init__(self, model: RecordedModel, lengths: Sequence[int] | None) -> None:
        self._model, self._lengths = model, lengths
        self._builders: list[RecordingBuilder] = []
        self._token_ids: list[list[int]] = []
        self._first_layer: int | None = None

    def write(self, layer: int, layout: TokenLayout, indices: Tensor, hidden: Tensor) -> None:
        """Keep a layer's `[rows, k]` indices. A token that already has a row keeps that row.

        `hidden` is the layer's input.
        """
        runs = layout.runs(self._lengths)
        if self._first_layer is None:
            self._builders = [RecordingBuilder(self._model) for _ in range(layout.sequences)]
            self._token_ids = [[] for _ in range(layout.sequences)]
        if self._first_layer in (None, layer):
            self._begin_pass(layer, layout, runs, hidden)
            self._first_layer = layer
        positions = layout.to_positions(indices)
        if layout.is_decode_step:  # one copy from the GPU, not one for each sequence
            positions = positions.cpu()
        for run in runs:
            builder = self._builders[run.sequence]
            if (held := builder.counts[layer]) < run.first:
                raise RecordingError(
                    f"layer {layer} goes on at token {run.first}, but has recorded {held}; "
                    "let every forward pass finish"
                )
            if held < run.stop:
                builder.append(layer, positions[run.rows][held - run.first :])

    def recordings(self) -> list[Recording]:
        found = []
        for builder, ids in zip(self._builders, self._token_ids, strict=True):
            is_known = any(each != UNKNOWN_TOKEN for each in ids)
            with torch.inference_mode(False):
                found.append(builder.finish(torch.tensor(ids, device="cpu") if is_known else None))
        return found

    def _begin_pass(
        self, layer: int, layout: TokenLayout, runs: list[TokenRun], hidden: Tensor
    ) -> None:
        """Take note of a forward pass's tokens at its first layer, or refuse the pass."""
        if self._first_layer is not None:
            raise RecordingError(f"layer {layer} ran twice; record one micro-batch in each block")
        if any((run.first, run.stop) != (0, run.length) for run in runs):
            raise RecordingError(
                "cannot record: this rank does not have each sequence's tokens once and in order; "
                "record without context parallelism, and pad on the right or pack"
            )
        if layout.token_ids is not None:
            for run in runs:
                self._token_ids[run.sequence] = layout.token_ids[run.rows].tolist()
