"""Runs each sequence's steps one at a time, in the order in which their bodies finished arriving.

A long body takes seconds to parse, and a short one that came later must not overtake it. A long
step therefore finds its `sequence_id` by searching its text, queues on that sequence's lock, and
is parsed only then. This relies on asyncio's locks, which serve their waiters in order.
"""

import asyncio
import json
import re
from weakref import WeakValueDictionary

from dsa_runtime.service.indexer.step import read_name
from dsa_runtime.service.model import THREAD_THRESHOLD, Call

_KEY = b'"sequence_id"'
_VALUE = re.compile(rb'\s*:\s*("[ !#-~]{1,256}"|0|-?[1-9][0-9]{0,19})[\s,}]')


class SequenceLocks:
    def __init__(self) -> None:
        self._finding_name = asyncio.Lock()
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    async def lock_for(self, call: Call) -> asyncio.Lock:
        """The lock of the request's sequence. Acquire it before awaiting anything else."""
        async with self._finding_name:  # until its name is known, a step could be any sequence's
            text = await call.text()
            name = _search_name(text) if len(text) > THREAD_THRESHOLD else None
            if name is None:
                name = read_name(await call.request(), "sequence_id")
        return self._locks.setdefault(name, asyncio.Lock())


def _search_name(text: bytearray) -> str | None:
    """The `sequence_id`, if a search of the unparsed JSON leaves no doubt about it."""
    at = text.find(_KEY)
    if at < 0 or at != text.rfind(_KEY) or b"\\" in text or b"\0" in text:  # escapes, or UTF-16
        return None
    found = _VALUE.match(text, at + len(_KEY))
    return None if found is None else str(json.loads(found[1]))
