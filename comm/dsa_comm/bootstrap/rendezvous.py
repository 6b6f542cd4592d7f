"""Waits until every rank of a process group has reached the store, and agrees on a key prefix.

torchrun's store outlives a restart, so it still holds the addresses of dead processes, and restart
counts can differ between nodes. The first rank therefore announces a random prefix, each rank
writes a random token under that prefix, and the first rank publishes the list of tokens. A rank
accepts only a list that holds its own token, which no earlier attempt of the job can have written.
"""

import json
import time
import uuid
from collections.abc import Sequence
from typing import Any

from dsa_comm.bootstrap.slow_waits import SlowWait
from dsa_comm.errors import CommError
from dsa_comm.topology import name_ranks

# The polling interval grows, so that prompt ranks lose little time and late ones cause no load.
_FIRST_PAUSE_SECONDS = 0.001
_LONGEST_PAUSE_SECONDS = 0.2


def rendezvous(store: Any, ranks: Sequence[int], index: int, seconds: float) -> str:
    """Return a new key prefix, the same on all `ranks`, once all have called this on `store`.

    `index` is this rank's place in `ranks`. After `seconds`, `CommError` names the missing ranks.
    """
    me, wait = _Participant(store, len(ranks), index), SlowWait(f"rank {ranks[index]}")
    while missing := [ranks[place] for place, token in enumerate(me.poll()) if not token]:
        awaited = f"{name_ranks(missing)} to join"
        if wait.seconds > seconds:
            raise CommError(
                f"rank {ranks[index]} gave up after {seconds:g} s of waiting for {awaited}. "
                "Every rank must take part in start-up; if one is only slow, raise the timeout"
            )
        wait.log_if_due(awaited)
        time.sleep(min(max(wait.seconds / 8, _FIRST_PAUSE_SECONDS), _LONGEST_PAUSE_SECONDS))
    return me.prefix


class _Participant:
    def __init__(self, store: Any, size: int, index: int) -> None:
        self._store, self._size, self._index = store, size, index
        self._token = uuid.uuid4().hex  # `random` would repeat itself in a seeded program
        self.prefix = ""
        if index == 0:
            self._join(self._token)
            store.set("latest", self.prefix)

    def poll(self) -> list[str]:
        """Read the store once. Returns each rank's token, or "" for a rank that has not joined."""
        if self._index == 0:
            tokens = [self._read(f"{self.prefix}/{place}") for place in range(self._size)]
            self._store.set(f"{self.prefix}/tokens", json.dumps(tokens))
            return tokens
        # Keep this order: between the reads, the first rank may finish and announce a new prefix.
        latest = self._read("latest")
        tokens = json.loads(self._read(f"{self.prefix}/tokens") or "[]")
        listed = self._token in tokens
        if latest != self.prefix and not (listed and all(tokens)):
            self._join(latest)
        return tokens if listed else [""]  # until the first rank lists us, we wait for that rank

    def _join(self, prefix: str) -> None:
        self.prefix = prefix
        self._store.set(f"{prefix}/{self._index}", self._token)

    def _read(self, key: str) -> str:
        return str(self._store.get(key).decode()) if self._store.check([key]) else ""
