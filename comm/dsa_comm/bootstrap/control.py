"""Small JSON messages between all the ranks of a group, over gloo. Nothing is pickled."""

import json
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import numpy as np
import torch

from dsa_comm.bootstrap.members import Members
from dsa_comm.bootstrap.notices import Wait
from dsa_comm.errors import CommError
from dsa_comm.topology import name_ranks
from dsa_comm.torch_private import all_gather_options
from dsa_comm.waiting import await_work

# A call's header fits one round of this size; a longer message takes a second round.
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
    """A gloo group of its own, so that its messages never mix with the ranks' other collectives."""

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
        """Give one message and get every rank's, in group order. A collective.

        `check` may end the wait by raising. Without one, as at start-up, when no watchdog runs
        yet, a long wait is logged with the ranks that it is for.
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
        with torch.inference_mode(False):  # gloo's own thread writes to them
            parts = [torch.empty(size, dtype=torch.uint8, device="cpu") for _ in range(self._size)]
        options = all_gather_options()
        options.timeout = timedelta(seconds=timeout + 1)
        self._rounds += 1
        late = _LateRanks(self._members, self._store, self._rounds)
        try:
            work = self._gloo.allgather([parts], [mine], options)
            await_work(self._gloo, work, timeout, check or late.look)
        except CommError:
            raise
        except (RuntimeError, TimeoutError) as error:
            raise CommError(
                f"the ranks could not exchange a message: {error}{late.remark}"
            ) from error
        return [part.numpy().tobytes() for part in parts]


class _LateRanks:
    """Finds the ranks that have not reached a round: those that have waited long say so."""

    def __init__(self, members: Members, store: Any, round_number: int) -> None:
        self._members, self._store, self._round = members, store, round_number
        self._me = members.ranks[members.index]
        self._wait = Wait(f"rank {self._me}")
        self.remark = ""
        """For the end of an error's message."""

    def look(self) -> None:
        if not self._wait.is_long:
            return
        keys = {rank: f"waiting/{self._round}/{rank}" for rank in self._members.ranks}
        self._store.set(keys[self._me], "")
        if late := [rank for rank, key in keys.items() if not self._store.check([key])]:
            self.remark = f" (the wait was for {name_ranks(late)})"
            self._wait.note(f"a message from {name_ranks(late)}")
