"""`assemble`: a request's recording from the rows that its cache slots hold, each one checked."""

from collections.abc import Sequence

import numpy as np
import torch

from dsa_runtime.adapters.recording.ring import HEADER_BYTES, code_bytes
from dsa_runtime.recordings.builder import RecordingBuilder
from dsa_runtime.recordings.errors import RecordingError
from dsa_runtime.recordings.packed_layer import PackedLayer
from dsa_runtime.recordings.recorded_model import RecordedModel
from dsa_runtime.recordings.recording import Recording
from dsa_runtime.recordings.rice import Integers

KeptRow = tuple[int, int, bytes | None]
"""A token's id, its position, and its records. None: the ring had no room for them."""


def assemble(
    model: RecordedModel, token_ids: Integers, rows: Sequence[KeptRow | None]
) -> Recording:
    """Raises `RecordingError` unless every row is known to be that token's."""
    records = _records_of(token_ids, rows)
    selecting, tokens, k = model.selecting, len(records), model.k
    headers = np.zeros((tokens, len(selecting), HEADER_BYTES), np.uint8)
    for token, own in enumerate(records):
        headers[token] = np.frombuffer(own, np.uint8).reshape(len(selecting), -1)[:, :HEADER_BYTES]
    widths = np.array([len(own) for own in records], np.int64) // len(selecting)
    builder = RecordingBuilder(model)
    for column, layer in enumerate(selecting):
        checked = _checked(headers[:, column].view(np.int32), layer, k)
        low_sizes, high_sizes = code_bytes(checked)
        verbatim = torch.empty(0, k, dtype=torch.int32)
        starts = widths * column + HEADER_BYTES
        low = _joined(records, starts, low_sizes)
        high = _joined(records, starts + low_sizes, high_sizes)
        builder.append(layer, PackedLayer(checked[:, :3].T.copy(), low, high, verbatim))
    return builder.finish(torch.from_numpy(token_ids.astype(np.int64)))


def _records_of(token_ids: Integers, rows: Sequence[KeptRow | None]) -> list[bytes]:
    records = []
    for position, (token, row) in enumerate(zip(token_ids.tolist(), rows, strict=True)):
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


def _checked(headers: Integers, layer: int, k: int) -> Integers:
    """An engine may attend densely, and not select, where a token sees at most k keys."""
    headers = headers.copy()
    counts, ends, windows = headers[:, 0], headers[:, 3], np.arange(1, len(headers) + 1)
    dense = (counts == 0) & (windows <= k)
    counts[dense] = ends[dense] = windows[dense]
    if len(wrong := np.flatnonzero((counts != np.minimum(windows, k)) | (ends > windows))):
        token = int(wrong[0])
        fault = (
            "is not k ascending positions in its window" if counts[token] else "did not reach us"
        )
        raise RecordingError(
            f"the selection of token {token} in layer {layer} {fault}; "
            "the engine ran that step with its own kernels, or divided it among its ranks"
        )
    return headers


def _joined(records: Sequence[bytes], starts: Integers, sizes: Integers) -> torch.Tensor:
    parts = zip(records, starts.tolist(), (starts + sizes).tolist(), strict=True)
    joined = bytearray().join([own[start:stop] for own, start, stop in parts])
    return torch.from_numpy(np.frombuffer(joined, np.uint8))
