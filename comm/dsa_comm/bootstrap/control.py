"""Small JSON messages between all the ranks of a group, over gloo. Nothing is pickled."""

import json
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import numpy as np
import torch

from dsa_comm.bootstrap.members import Members
from dsa_comm.bootstrap.slow_waits import SlowWait
from dsa_comm.errors import CommError
from dsa_comm.topology import name_ranks
from dsa_comm.torch_private import all_gather_options
from dsa_comm.waiting import await_work

# Most messages fit one all-gather of this size. A longer message takes a second all-gather.
_FIRST_ROUND_BYTES = 256
_LENGTH_BYTES = 4


def encode(message: Any) -> bytes:
    """`message` as JSON, in which NumPy's scalars become Python's."""
    return _ENCODER.encode(message).encode()


def _plain_scalar(value: Any) -> Any:
    if isinstance(value, np.bool_ | np.integer | np.floating):
        return float(value) if isinstance(value, np.floating) else value.item()
    raise TypeError(f"JSON has no {type(value).__name__}")


_ENCODER = json.JSONEncoder(default=_plain_scalar)


class Control:
    """Uses a private gloo group, so that messages never mix with the ranks' other collectives."""

    def __init__(self, members: Members, timeout: float) -> None:
        self._members, self._size = members, members.size
        self._gloo: Any = None
        self._rounds = 0
        if members.size > 1:
            self._store = members.fresh_store("control", timeout)
            self._gloo = members.connect_gloo(self._store, timeout)

    def exchange(
        self, message: Any, timeout: float, check: Callable[[], None] | None = None
    ) -> list[Any]:
        """All-gather one message from each rank, in group order.

        `check` may end the wait by raising. At start-up no watchdog runs yet and there is no
        `check`; a long wait then logs which ranks are late.
        """
        body = encode(message)
        if self._size == 1:
            return [json.loads(body)]
        frame = len(body).to_bytes(_LENGTH_BYTES, "little") + body
        frames = self._gather(frame, _FIRST_ROUND_BYTES, timeout, check)
        ends = [_LENGTH_BYTES + int.from_bytes(each[:_LENGTH_BYTES], "little") for each in frames]
        if max(ends) > _FIRST_ROUND_BYTES:
            frames = self._gather(frame, max(ends), timeout, check)
        return [json.loads(each[_LENGTH_BYTES:end]) for each, end in zip(frames, ends, strict=True)]

    def close(self) -> None:
        self._gloo = None

    def _gather(
        self, frame: bytes, size: int, timeout: float, check: Callable[[], None] | None
    ) -> list[bytes]:
        if self._gloo is None:
            raise CommError("the group is closed")
        mine = torch.frombuffer(bytearray(frame[:size].ljust(size)), dtype=torch.uint8)
        with torch.inference_mode(False):  # gloo's own thread writes to these tensors
            parts = [torch.empty(size, dtype=torch.uint8, device="cpu") for _ in range(self._size)]
        options = all_gather_options()
        options.timeout = timedelta(seconds=timeout + 1)
        self._rounds += 1
        members, late = self._members, list[int]()
        wait = SlowWait(f"rank {members.rank}")

        def log_late_ranks() -> None:
            """Each rank that has waited long writes a key. The ranks without one are late."""
            if wait.is_long:
                keys = {rank: f"waiting/{self._rounds}/{rank}" for rank in members.ranks}
                self._store.set(keys[members.rank], "")
                late[:] = [rank for rank, key in keys.items() if not self._store.check([key])]
                if late:
                    wait.log_if_due(f"a message from {name_ranks(late)}")

        try:
            work = self._gloo.allgather([parts], [mine], options)
            await_work(self._gloo, work, timeout, check or log_late_ranks)
        except CommError:
            raise
        except (RuntimeError, TimeoutError) as error:
            who = f" (the wait was for {name_ranks(late)})" if late else ""
            raise CommError(f"the ranks could not exchange a message: {error}{who}") from error
        return [part.numpy().tobytes() for part in parts]
