"""A rank that dies, freezes, stalls or leaves is an error on the others, never a hang.

Where the default timeout of 300 s is left in place, the test also shows that nobody waits for it.
"""

import contextlib
import os
import signal
import time

import pytest
import torch

from dsa_comm import Broadcaster, CommError
from dsa_runtime import PeerError, RuntimeConfig, TopKRuntime
from dsa_runtime.errors import GroupError
from tests.comm.engine import engine_group
from tests.ranks import run_ranks
from tests.sync.inputs import assert_reference, batch

SCORES, LENGTHS = batch(0, 5, 200)
TIMEOUT = 3


def _suffer(fault, runtime):
    if fault == "dies":
        os.kill(os.getpid(), signal.SIGKILL)
    if fault == "freezes":
        os.kill(os.getpid(), signal.SIGSTOP)
    if fault == "leaves":
        runtime.close()
    time.sleep(600)


def _select_until_it_fails(runtime):
    while True:
        runtime.select(SCORES, LENGTHS, 16)
        time.sleep(0.02)


def _one_rank_is_lost(rank, fault, victim, settings):
    with TopKRuntime(RuntimeConfig(tp=3, device="cpu", **settings)) as runtime:
        runtime.select(SCORES, LENGTHS, 16)
        runtime.group.exchange("ready")
        if rank == victim:
            time.sleep(0.2)
            _suffer(fault, runtime)
        with pytest.raises(GroupError) as caught:
            _select_until_it_fails(runtime)
        assert not isinstance(caught.value, PeerError)
        for later in (runtime.check, lambda: runtime.select(SCORES, LENGTHS, 16)):
            with pytest.raises(GroupError, match=f"rank {victim}"):
                later()
        return str(caught.value)


@pytest.mark.parametrize(
    ("fault", "victim", "settings", "message"),
    [
        ("dies", 0, {}, "rank 0 died"),
        ("dies", 2, {"sync": "sharded"}, "rank 2 died"),
        ("dies", 1, {"sync": "replicated"}, "rank 1 died"),
        ("leaves", 0, {}, "rank 0 left the group"),
        ("stalls", 0, {"timeout": TIMEOUT}, "rank 0 stalled"),
        ("stalls", 2, {"timeout": TIMEOUT, "check_calls": True}, "rank 2 stalled"),
        ("freezes", 1, {"timeout": TIMEOUT, "sync": "sharded"}, "rank 1 st"),
    ],
)
def test_a_lost_rank_is_named_on_the_others(fault, victim, settings, message):
    messages = run_ranks(3, _one_rank_is_lost, fault, victim, settings, lost=[victim], seconds=60)
    assert all(message in text for rank, text in enumerate(messages) if rank != victim), messages


def _interrupted(rank):
    with contextlib.suppress(KeyboardInterrupt), TopKRuntime(RuntimeConfig(tp=2)) as runtime:
        if rank == 0:
            time.sleep(600)
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, 0.3)
        runtime.broadcast(torch.zeros(4))
        return "received"
    return "closed"


def test_a_rank_that_waits_in_a_collective_can_be_interrupted_and_closed():
    assert run_ranks(2, _interrupted, lost=[0], seconds=60)[1] == "closed"


def _slow_but_alive(rank):
    with TopKRuntime(RuntimeConfig(tp=4, dp=2, device="cpu", timeout=TIMEOUT)) as runtime:
        runtime.group.exchange("ready")
        if runtime.group_index == 0:  # its death is nothing to the other group
            os._exit(1)
        time.sleep(TIMEOUT + 0.5 + 0.5 * runtime.is_leader)
        assert_reference(runtime.select(SCORES, LENGTHS, 16), SCORES, LENGTHS, 16)
        runtime.check()


def test_idling_a_late_leader_and_another_groups_death_are_no_failure():
    run_ranks(4, _slow_but_alive, lost=[0, 1])


def _last_call_fails(rank):
    with Broadcaster(engine_group(rank, "gloo", [(0, 1)])) as group:
        if rank == 0:
            group.report("out of memory", joining=True)
        group.broadcast(torch.zeros(4))
        with pytest.raises(CommError, match="out of memory") if rank else contextlib.nullcontext():
            group.check_last_calls()
        group.check_last_calls()  # each failure is raised once


def test_a_failure_of_the_last_call_is_raised_before_closing():
    run_ranks(2, _last_call_fails)
