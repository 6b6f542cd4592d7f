"""Heartbeats between every pair of a group's ranks, over gloo, which show who has gone silent."""

import contextlib
import enum
import struct
import time
from datetime import timedelta
from typing import Any, NamedTuple

import torch

from dsa_comm.bootstrap.members import Members

_WIRE = struct.Struct("<Bq1015s")


class State(enum.IntEnum):
    RUNNING = 0
    REPORTING = 1
    """The rank is running, and the text is an error report."""
    CLOSED = 2
    FAILED = 3
    """The rank has given up on the group, and the text says why."""
    LOST = 4
    """Never sent. It stands for a heartbeat that did not arrive."""


class Heartbeat(NamedTuple):
    state: State
    calls: int
    text: str = ""


class HeartbeatChannel:
    """For one thread. A peer is dropped once it has closed or failed, or sends nothing."""

    def __init__(self, members: Members, timeout: float) -> None:
        self._gloo = members.open_gloo("heartbeat", timeout)
        self._timeout = timeout
        self._peers = {
            index: rank for index, rank in enumerate(members.ranks) if index != members.index
        }

    def exchange(self, mine: Heartbeat) -> dict[int, Heartbeat]:
        """Send our heartbeat to each peer, and return the peers' heartbeats by global rank."""
        packed = _WIRE.pack(mine.state, mine.calls, mine.text.encode(errors="replace"))
        outgoing = torch.frombuffer(bytearray(packed), dtype=torch.uint8)
        inboxes = {index: bytearray(_WIRE.size) for index in self._peers}
        transfers: dict[int, list[Any]] = {}
        for index, inbox in inboxes.items():
            incoming = torch.frombuffer(inbox, dtype=torch.uint8)
            with contextlib.suppress(RuntimeError):  # a closed connection: reported below
                transfers[index] = [self._gloo.recv([incoming], index, 0)]
                transfers[index].append(self._gloo.send([outgoing], index, 0))
        deadline = time.monotonic() + self._timeout
        theirs = {}
        for index, inbox in inboxes.items():
            rank = self._peers[index]
            if _completed(transfers.get(index, []), deadline):
                state, calls, text = _WIRE.unpack(inbox)
                theirs[rank] = Heartbeat(
                    State(state), calls, text.rstrip(b"\0").decode(errors="ignore")
                )
            elif time.monotonic() < deadline:
                theirs[rank] = Heartbeat(State.LOST, 0, "died or lost its connection")
            else:
                # gloo closes every connection after a timeout, so the rest would tell us nothing.
                self._peers.clear()
                silence = f"stopped: it sent no heartbeat for {self._timeout:g} s"
                return {rank: Heartbeat(State.LOST, 0, silence)}
            if theirs[rank].state >= State.CLOSED:
                del self._peers[index]
        return theirs

    def close(self) -> None:
        self._gloo = None


def _completed(transfers: list[Any], deadline: float) -> bool:
    try:
        for transfer in transfers:
            transfer.wait(timedelta(seconds=max(deadline - time.monotonic(), 0) + 0.05))
    except RuntimeError:
        return False
    return len(transfers) == 2
