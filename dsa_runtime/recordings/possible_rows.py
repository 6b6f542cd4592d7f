"""Checks that recorded rows can be a selection at all, so that a replay hands out no other rows.

A row holds distinct positions, in any order, and then -1. A window of `n` keys gives `min(n, k)`
positions, all below `n`. In messages, `name` is the recording and `first` the token of row 0.
"""

import numpy as np
import torch
from torch import Tensor

from dsa_runtime.kernels.packing.layers import launch_summarising
from dsa_runtime.recordings.errors import RecordingError
from dsa_runtime.tracing import between_graphs


def malformed(rows: Tensor) -> Tensor:
    """Which of the `[..., k]` rows are no selection from any window. This waits for the device."""
    before, after = rows[..., :-1], rows[..., 1:]
    wrong = (rows < -1).any(-1) | ((before < 0) & (after >= 0)).any(-1)
    # A row that ascends cannot repeat a position, so only the other rows need sorting.
    unordered = ((after <= before) & (after >= 0)).any(-1)
    ordered = rows[unordered].sort().values
    wrong[unordered] |= ((ordered[:, 1:] == ordered[:, :-1]) & (ordered[:, 1:] >= 0)).any(-1)
    return wrong


def check_form(name: str, rows: Tensor, layer: int, first: int, wrong: Tensor) -> None:
    """Refuse the first row that is `wrong`, which is the result of `malformed(rows)`."""
    if not wrong.any():
        return
    index = int(wrong.nonzero()[0])
    row = rows[index]
    positions, counts = row[row >= 0].unique(return_counts=True)
    if row.min() < -1:
        fault = f"holds {int(row.min())}, but padding is -1"
    elif counts.max() > 1:
        fault = f"holds position {int(positions[counts.argmax()])} more than once"
    else:
        fault = "has a position after a -1"
    raise RecordingError(
        f"{name} cannot be a selection: token {first + index} of layer {layer} {fault}; "
        "a row is distinct token positions and then -1"
    )


@between_graphs
def check_windows(name: str, rows: Tensor, layer: int, first: int, lengths: Tensor) -> None:
    """Refuse rows that cannot have come from windows of `lengths`. This waits for the device."""
    found, last = _summarise(rows).cpu().numpy()
    windows = np.maximum(lengths.cpu().numpy(), 0)
    wrong = (last >= windows) | (found != np.minimum(windows, rows.shape[1]))
    if wrong.any():
        row = int(wrong.argmax())
        held = f"{int(found[row])} positions up to {int(last[row])}" if found[row] else "nothing"
        raise RecordingError(
            f"{name} does not match this run: token {first + row} of layer {layer} has {held}, "
            f"but its window has {int(windows[row])} tokens"
        )


def check_rows(name: str, rows: Tensor, layer: int, first: int, lengths: Tensor) -> None:
    """Run both `check_windows` and `check_form`."""
    check_windows(name, rows, layer, first, lengths)
    check_form(name, rows, layer, first, malformed(rows))


def _summarise(rows: Tensor) -> Tensor:
    """int32 `[2, rows]`: how many positions each int32 row has, and its largest value."""
    if not (rows.is_cuda and rows.numel()):
        return torch.stack([(rows >= 0).sum(1, dtype=torch.int32), rows.amax(1)])
    launch_summarising(rows, summary := rows.new_empty(2, len(rows)))
    return summary
