"""`Blocks`: the open `record` and `replay` blocks of one attached model, and their effect."""

import threading
from collections.abc import Callable
from typing import Any

from torch import Tensor

from dsa_runtime.adapters.trainers.batch_recorder import BatchRecorder
from dsa_runtime.adapters.trainers.batch_replay import BatchReplay
from dsa_runtime.adapters.trainers.layer_replay import LayerReplay, SelectRows
from dsa_runtime.adapters.trainers.layout import TokenLayout
from dsa_runtime.adapters.trainers.recomputation import ForwardCalls, LayerCall, in_backward


class ThreadBlocks(threading.local):
    """A block applies only to the thread that opened it."""

    def __init__(self) -> None:
        self.recorder: BatchRecorder | None = None
        self.replay: BatchReplay | None = None
        # Compiled code reads these two and not the two above, or each block would recompile it.
        self.recording = self.replaying = False


class Blocks:
    def __init__(self) -> None:
        self.thread = ThreadBlocks()
        self.open_replays: list[BatchReplay] = []
        """Those of every thread, because on a GPU backward runs on a thread of torch's."""
        self.calls = ForwardCalls()

    def replays_for(self, call: LayerCall, may_repeat: bool) -> list[LayerReplay | None]:
        """The replay that applies to a call, or None if it selects for itself.

        In a backward pass, the list has several entries if several forward calls look like `call`.
        `may_repeat` says whether backward may run a forward call again.
        """
        if in_backward():
            return self.calls.recall(call, self.open_replays)
        replay = None
        if (block := self.thread.replay) is not None:
            replay = LayerReplay(block, call.layer)
            self.calls.has_replayed = True
        if may_repeat:
            self.calls.note(call, replay)
        return [replay]

    def select(
        self,
        call: LayerCall,
        replay: LayerReplay | None,
        own: SelectRows,
        describe_batch: Callable[[], TokenLayout],
    ) -> Tensor:
        """The call's `[rows, k]` indices: replayed or else `own`, and recorded if a block is open.

        `describe_batch` waits for the device, so it is called only inside a block.
        """
        recorder = None if in_backward() else self.thread.recorder
        if replay is None and recorder is None:
            return own(None)
        layout = describe_batch()
        indices = own(None) if replay is None else replay.select(layout, own)
        if recorder is not None:
            recorder.write(call.layer, layout, indices, call.hidden)
        return indices

    def __deepcopy__(self, memo: dict[int, Any]) -> "Blocks":
        """A copy of a model or of a cache takes no part in the original's blocks."""
        return Blocks()
