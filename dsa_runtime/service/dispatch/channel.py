"""Carries rank 0's commands to a group's ranks, and their replies back, over gloo.

A message is a fixed-size frame of JSON, then any JSON that did not fit, then the bytes of each
array that the JSON describes. Before large arrays are sent, the receiver says whether it could
allocate them. Nothing is pickled.
"""

import enum
import json
import struct
from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

import numpy as np
import torch

from dsa_comm.bootstrap.members import Members
from dsa_runtime.errors import GroupError
from dsa_runtime.protocol.tensors import Array

HEARTBEAT_SECONDS = 0.5  # an idle group gets an IDLE command this often
_FRAME_BYTES = 4096
# Smaller arrays are sent without asking, which saves a round trip.
_LARGE_BYTES = 1 << 20
_ROOM_TAG = 1 << 10
_LENGTH = struct.Struct("<Q")


class Kind(enum.IntEnum):
    """Three commands, and the replies to them."""

    RUN, IDLE, STOP = range(3)
    DONE = 3
    REFUSED = 4  # the command failed, and the rank can go on
    SKIPPED = 5  # another rank refused
    BROKEN = 6  # the rank cannot go on


@dataclass(slots=True)
class Message:
    kind: Kind
    fields: dict[str, Any] = field(default_factory=dict)
    arrays: dict[str, Array] = field(default_factory=dict)
    memory_error: MemoryError | None = None  # set if the receiver could not allocate the arrays


class Channel:
    """Connects rank 0 to one data-parallel group. Creating it is a collective of `members`."""

    def __init__(self, members: Members, timeout: float) -> None:
        self._ranks = members.ranks
        self._timeout = timeout = timeout + HEARTBEAT_SECONDS
        self._group: Any = members.open_gloo("service", timeout) if members.size > 1 else None

    def close(self) -> None:
        self._group = None

    def send(self, rank: int, message: Message) -> None:
        layout = [(name, array.dtype.str, array.shape) for name, array in message.arrays.items()]
        large = sum(array.nbytes for array in message.arrays.values()) > _LARGE_BYTES
        text = json.dumps([message.kind, message.fields, layout, large]).encode()
        head = np.frombuffer(bytearray(_LENGTH.pack(len(text)) + text).ljust(_FRAME_BYTES), "u1")
        parts = [head[:_FRAME_BYTES], head[_FRAME_BYTES:], *message.arrays.values()]
        if not large:
            self._transfer(self._group.send, rank, parts, first_tag=0)
            return
        has_room = np.empty(1, bool)
        self._transfer(self._group.send, rank, parts[:2], first_tag=0)
        self._transfer(self._group.recv, rank, [has_room], first_tag=_ROOM_TAG)
        if has_room:
            self._transfer(self._group.send, rank, parts[2:], first_tag=2)

    def receive(self, rank: int) -> Message:
        frame = np.empty(_FRAME_BYTES, np.uint8)
        self._transfer(self._group.recv, rank, [frame], first_tag=0)
        head = frame.tobytes()
        end = _LENGTH.size + _LENGTH.unpack_from(head)[0]
        if end > _FRAME_BYTES:
            overflow = np.empty(end - _FRAME_BYTES, np.uint8)
            self._transfer(self._group.recv, rank, [overflow], first_tag=1)
            head += overflow.tobytes()
        kind, fields, layout, large = json.loads(head[_LENGTH.size : end])
        message = Message(Kind(kind), fields)
        try:
            message.arrays = {name: np.empty(shape, dtype) for name, dtype, shape in layout}
        except MemoryError as error:
            if not large:
                raise
            message.memory_error = error
        if large:
            self._transfer(
                self._group.send, rank, [np.array([not message.memory_error])], _ROOM_TAG
            )
        self._transfer(self._group.recv, rank, message.arrays.values(), first_tag=2)
        return message

    def _transfer(self, start: Any, rank: int, parts: Iterable[Array], first_tag: int) -> None:
        peer = self._ranks.index(rank)
        try:
            works = [
                start([torch.from_numpy(part.ravel().view(np.uint8))], peer, tag)
                for tag, part in enumerate(parts, first_tag)
                if part.size
            ]
            for work in works:
                work.wait(timedelta(seconds=self._timeout))
        except RuntimeError as error:
            silent = "timed out" in str(error).lower()
            state = f"has not answered for {self._timeout:g} s" if silent else "is gone"
            raise GroupError(f"rank {rank} {state}") from error
