"""Waits on a store until every rank of a group is there, and gives them a key prefix of their own.

torchrun's store outlives a restart, so it still holds the addresses of dead processes, and restart
counts can differ between nodes. So the first rank announces a random name, each rank answers with
a random token, and the first rank publishes the tokens. A rank accepts only a list that holds its
own token, which no earlier attempt of the job can have written.
"""

import json
import time
import uuid
from collections.abc import Sequence
from typing import Any

from dsa_comm.bootstrap.notices import Wait
from dsa_comm.errors import CommError
from dsa_comm.topology import name_ranks

# The pause between looks at the store grows: prompt ranks lose little, late ones cause no load.
_FIRST_PAUSE_SECONDS = 0.001
_LONGEST_PAUSE_SECONDS = 0.2


def call_roll(store: Any, ranks: Sequence[int], index: int, seconds: float) -> str:
    """Return a new name, the same on all `ranks`, once they have all called this on `store`.

    `index` is this rank's place in `ranks`. After `seconds`, `CommError` names the absent.
    """
    roll, wait = _Roll(store, len(ranks), index), Wait(f"rank {ranks[index]}")
    while absent := roll.absent():
        awaited = f"{name_ranks([ranks[place] for place in absent])} to join"
        if wait.seconds > seconds:
            raise CommError(
                f"rank {ranks[index]} gave up after {seconds:g} s of waiting for {awaited}. "
                "Every rank must take part in start-up; if one is only slow, raise the timeout"
            )
        wait.note(awaited)
        time.sleep(min(max(wait.seconds / 8, _FIRST_PAUSE_SECONDS), _LONGEST_PAUSE_SECONDS))
    return roll.name


class _Roll:
    """One rank's part in a roll call."""

    def __init__(self, store: Any, size: int, index: int) -> None:
        self._store, self._size, self._index = store, size, index
        self._token = uuid.uuid4().hex  # unlike `random`, not repeated by a seeded program
        self.name = ""
        if index == 0:
            self._answer(self._token)
            store.set("latest", self.name)

    def absent(self) -> list[int]:
        """Look at the store once, and return the places in the group that are still empty."""
        tokens = self._collect() if self._index == 0 else self._follow()
        return [place for place, token in enumerate(tokens) if not token]

    def _collect(self) -> list[str]:
        tokens = [self._read(f"{self.name}/{place}") for place in range(self._size)]
        self._store.set(f"{self.name}/roll", json.dumps(tokens))
        return tokens

    def _follow(self) -> list[str]:
        # Read in this order: the first rank may end this roll call and begin the next in between.
        latest = self._read("latest")
        tokens: list[str] = json.loads(self._read(f"{self.name}/roll") or "[]")
        heard = self._token in tokens
        if latest != self.name and not (heard and all(tokens)):
            self._answer(latest)
        return tokens if heard else [""]  # until it has heard us, the first rank is the one awaited

    def _answer(self, name: str) -> None:
        self.name = name
        self._store.set(f"{name}/{self._index}", self._token)

    def _read(self, key: str) -> str:
        return str(self._store.get(key).decode()) if self._store.check([key]) else ""
