"""`assemble`: a request's recording from the rows that its cache slots hold, each one checked."""

from collections.abc import Sequence

import numpy as np
import torch

from dsa_runtime.adapters.recording.ring import HEADER_BYTES, code_bytes
from dsa_runtime.cache.grouping import Grouping
from dsa_runtime.recordings.builder import RecordingBuilder
from dsa_runtime.recordings.errors import RecordingError
from dsa_runtime.recordings.packed_layer import PackedLayer
from dsa_runtime.recordings.recorded_model import RecordedModel
from dsa_runtime.recordings.recording import Recording
from dsa_runtime.recordings.rice import Integers

SlotRow = tuple[int, int, bytes | None]
"""What a cache slot was last filled with: a token's id, its position, and its records from the
ring, one for each selecting layer. The records are None if the ring had no room for them."""


def assemble(
    model: RecordedModel,
    grouping: Grouping,
    token_ids: Integers,
    rows: Sequence[SlotRow | None],
    start: int,
) -> Recording:
    """The recording of the tokens from position `start` on.

    `grouping` says how many keys each token can select from.

    Raises:
        RecordingError: some row is not known to be the selection of its token.
    """
    records, layers, k = _records_of(token_ids, rows, start), model.selecting, model.k
    headers = np.zeros((len(records), len(layers), HEADER_BYTES), np.uint8)
    for token, own in enumerate(records):
        headers[token] = np.frombuffer(own, np.uint8).reshape(len(layers), -1)[:, :HEADER_BYTES]
    record_bytes = np.array([len(own) for own in records], np.int64) // len(layers)
    windows = grouping.keys_seen(np.arange(len(records), dtype=np.int32) + start + 1)
    builder, no_verbatim_rows = RecordingBuilder(model), torch.empty(0, k, dtype=torch.int32)
    for column, layer in enumerate(layers):
        checked = _checked(headers[:, column].view(np.int32), windows, k, layer, start)
        low_sizes, high_sizes = code_bytes(checked)
        offsets = record_bytes * column + HEADER_BYTES
        low = _joined(records, offsets, low_sizes)
        high = _joined(records, offsets + low_sizes, high_sizes)
        builder.append(layer, PackedLayer(checked[:, :3].T.copy(), low, high, no_verbatim_rows))
    return builder.finish(torch.from_numpy(token_ids.astype(np.int64)), start)


def _records_of(token_ids: Integers, rows: Sequence[SlotRow | None], start: int) -> list[bytes]:
    records = []
    for position, (token, row) in enumerate(zip(token_ids.tolist(), rows, strict=True), start):
        if row is None or row[:2] != (token, position):
            raise RecordingError(
                f"the keys of token {position} were not computed from that token by a step that "
                "was recorded"
            )
        if row[2] is None:
            raise RecordingError(
                f"the step that computed token {position} was not recorded, since the recorder "
                "had fallen behind or the step had too many tokens"
            )
        records.append(row[2])
    return records


def _checked(headers: Integers, windows: Integers, k: int, layer: int, start: int) -> Integers:
    """A copy of one layer's headers, each known to fit its token's window of keys.

    Where a window has at most k keys, an engine may attend densely and never select. Such a token
    gets the row of its whole window.
    """
    headers = headers.copy()
    counts, ends = headers[:, 0], headers[:, 3]
    dense = (counts == 0) & (windows <= k)
    counts[dense] = ends[dense] = windows[dense]
    if len(wrong := np.flatnonzero((counts != np.minimum(windows, k)) | (ends > windows))):
        row = int(wrong[0])
        fault = "is not k ascending positions in its window" if counts[row] else "did not reach us"
        raise RecordingError(
            f"the selection of token {start + row} in layer {layer} {fault}; "
            "the engine ran that step with its own kernels, or divided it among its ranks"
        )
    return headers


def _joined(records: Sequence[bytes], offsets: Integers, sizes: Integers) -> torch.Tensor:
    """uint8: `sizes[n]` bytes of each `records[n]`, from `offsets[n]` on."""
    parts = zip(records, offsets.tolist(), (offsets + sizes).tolist(), strict=True)
    joined = bytearray().join([own[start:stop] for own, start, stop in parts])
    return torch.from_numpy(np.frombuffer(joined, np.uint8))
