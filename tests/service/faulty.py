"""The server, with faults that a request's k sets off: `torchrun -m tests.service.faulty`."""

import signal
import sys

import torch

from dsa_runtime import serve
from dsa_runtime.service.topk.executor import TopKExecutor

FOLLOWER_OUT_OF_MEMORY, LEADER_OUT_OF_MEMORY, WIDE_OUT_OF_MEMORY, DISAGREE = 101, 102, 103, 104
WIDE = 500


def _prepare(self, fields, arrays, prepare=TopKExecutor.prepare):
    k, leader = fields["options"]["k"], bool(arrays)
    if (
        (k == FOLLOWER_OUT_OF_MEMORY and not leader)
        or (k == LEADER_OUT_OF_MEMORY and leader)
        or (k == WIDE_OUT_OF_MEMORY and fields["columns"] >= WIDE)
    ):
        raise torch.OutOfMemoryError("injected")
    launch = prepare(self, fields, arrays)
    return (lambda: launch() + 1) if k == DISAGREE and not leader else launch


if __name__ == "__main__":
    TopKExecutor.prepare = _prepare
    signal.signal(signal.SIGUSR1, lambda *_: print("handled", flush=True))  # as a profiler might
    sys.exit(serve.main())
