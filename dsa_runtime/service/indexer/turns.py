"""Runs each sequence's steps one at a time, in the order in which their bodies arrived.

A long body takes seconds to parse, and a short one that came later must not overtake it. So a step
joins its sequence's line first, by the `sequence_id` found in its text, and is parsed afterwards.
"""

import asyncio
import json
import re
from weakref import WeakValueDictionary

from dsa_runtime.service.indexer.step import sequence_name
from dsa_runtime.service.model import BULKY_VALUES, Call

_KEY = b'"sequence_id"'
_VALUE = re.compile(rb'\s*:\s*("[ !#-~]{1,256}"|0|-?[1-9][0-9]{0,19})[\s,}]')


class Turns:
    """Relies on asyncio's locks, which serve their waiters in order."""

    def __init__(self) -> None:
        self._door = asyncio.Lock()
        self._lines: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    async def line_for(self, call: Call) -> asyncio.Lock:
        """The lock of the request's sequence. Acquire it before awaiting anything else."""
        async with self._door:
            text = await call.text()
            name = _plain_name(text) if len(text) > BULKY_VALUES else None
            if name is None:  # it may be any sequence's, so all wait until it is known
                name = sequence_name(await call.request())
        if (line := self._lines.get(name)) is None:
            line = self._lines[name] = asyncio.Lock()
        return line


def _plain_name(text: bytearray) -> str | None:
    """The `sequence_id`, if the JSON leaves no doubt about it without being parsed."""
    at = text.find(_KEY)
    if at < 0 or at != text.rfind(_KEY) or b"\\" in text or b"\0" in text:  # escapes, or UTF-16
        return None
    found = _VALUE.match(text, at + len(_KEY))
    return None if found is None else str(json.loads(found[1]))
