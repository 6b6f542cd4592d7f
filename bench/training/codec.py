"""The time of compressing a layer, and of replaying it.

Where the results are kept, each one takes host memory that the process has never touched.
Otherwise the allocator may hand out the last result's memory again.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from bench.collectives.table import Row
from bench.training.meters import milliseconds
from bench.training.sizes import K, spread_indices
from dsa_runtime import Recorder, Recording, Replay

_FEW_ROWS = 64


def codec_rows(tokens: int, device: torch.device, runs: int) -> list[Row]:
    lengths = torch.arange(1, tokens + 1, device=device)
    selected = spread_indices(lengths)
    recording, recorder = Recording(selected[:, None]), Recorder(tokens, 1, K, device)
    packed = recording.packed()
    replay, size = Replay(packed, device), packed.nbytes
    halves = torch.ones(size, dtype=torch.uint8, device=device).chunk(2)  # like the two streams
    kept: list[object] = []

    def copied() -> list[Tensor]:
        return [half.to("cpu", copy=True) for half in halves]

    def replayed(rows: int, windows: Tensor | None = None) -> Tensor:
        replay.seek(tokens - rows)
        return replay.next(0, rows, K, windows)

    def recorded() -> Recording:
        recorder.record(0, selected)
        return recorder.take()

    if not torch.equal(replayed(tokens, lengths), selected):
        raise SystemExit("the replay differs from the selection")
    last = lengths[-_FEW_ROWS:]
    calls: dict[str, Callable[[], object]] = {
        "Recording.packed": recording.packed,
        "Recorder.record and take": recorded,
        f"Tensor.cpu of the same {size / 1e6:.0f} MB": copied,
        "Replay.next": lambda: replayed(tokens),
        "Replay.next with lengths": lambda: replayed(tokens, lengths),
        "Recording.rows, from the host": lambda: packed.rows(0, device=device),
        "floor: copy the rows on the device": selected.clone,
        f"Replay.next, {_FEW_ROWS} rows": lambda: replayed(_FEW_ROWS),
        f"Replay.next, {_FEW_ROWS} rows with lengths": lambda: replayed(_FEW_ROWS, last),
        "Recording.packed, results kept": lambda: kept.append(recording.packed()),
        "Tensor.cpu, results kept": lambda: kept.append(copied()),
    }
    return [
        {"call": name, "ms": f"{milliseconds(call, device, runs):.3f}"}
        for name, call in calls.items()
    ]
