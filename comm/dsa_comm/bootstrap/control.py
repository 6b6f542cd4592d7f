"""Small JSON messages between all the ranks of a group, over gloo. Nothing is pickled."""

import json
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch

from dsa_comm.bootstrap.members import Members
from dsa_comm.errors import CommError
from dsa_comm.torch_private import all_gather_options
from dsa_comm.waiting import await_work

# A call's header fits one round of this size; a longer message takes a second round.
_FIRST_ROUND_BYTES = 256
_LENGTH_BYTES = 4


class Control:
    """A private channel, so its traffic never meets that of the group it was opened for."""

    def __init__(self, members: Members, timeout: float) -> None:
        self._size = members.size
        self._gloo = members.open_gloo("control", timeout) if members.size > 1 else None

    def exchange(
        self, message: Any, timeout: float, check: Callable[[], None] | None = None
    ) -> list[Any]:
        """Give one message and get every rank's, in group order. A collective."""
        body = json.dumps(message).encode()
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
        try:
            await_work(self._gloo, self._gloo.allgather([parts], [mine], options), timeout, check)
        except CommError:
            raise
        except (RuntimeError, TimeoutError) as error:
            raise CommError(f"the ranks could not exchange a message: {error}") from error
        return [part.numpy().tobytes() for part in parts]
