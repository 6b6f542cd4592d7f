"""When the event loop polls, on a clock that the test moves."""

import asyncio
from types import SimpleNamespace

import pytest

from dsa_runtime.service.http import polling


@pytest.mark.parametrize(
    ("seconds", "gap", "then", "polls"),
    [
        (1, 0.5, "nothing", True),
        (1, 1.5, "nothing", False),
        (0, 0, "nothing", False),
        (1, 0.5, "time passes", False),
        (1, 0.5, "work comes", False),
    ],
)
def test_it_polls_only_briefly_and_between_close_requests(monkeypatch, seconds, gap, then, polls):
    now, readings = [100.0], []
    clock = SimpleNamespace(perf_counter=lambda: readings.append(now[0]) or now[0])
    monkeypatch.setattr(polling, "time", clock)

    async def still_polls():
        poller = polling.Polling(seconds)
        poller.resume(now[0])
        now[0] += gap
        poller.resume(now[0])
        now[0] += 1.1 * (then == "time passes")
        if then == "work comes":
            poller.pause()
        await asyncio.sleep(0)
        readings.clear()
        await asyncio.sleep(0)
        return bool(readings)

    assert asyncio.run(still_polls()) == polls
