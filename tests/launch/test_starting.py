"""A job that is stopped, killed or kept waiting before its ranks are ready."""

import contextlib
import signal
import subprocess
import sys

import psutil
import pytest
import torch.distributed as dist

from tests.launch.test_launchers import ENVIRONMENT
from tests.service.job import free_port, is_running, wait_until


@contextlib.contextmanager
def started(*words):
    """A Python process, and a set of it and its descendants that `ranks_of` adds to."""
    command = [sys.executable, "-m", *map(str, words)]
    process = psutil.Popen(command, env=ENVIRONMENT, stderr=subprocess.PIPE, text=True)
    family = {process}
    try:
        yield process, family
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            family.update(process.children(recursive=True))
        for member in family:
            with contextlib.suppress(psutil.NoSuchProcess):
                member.kill()
        process.communicate()


def ranks_of(process, family):
    ranks = []
    with contextlib.suppress(psutil.Error):
        family.update(descendants := process.children(recursive=True))
        ranks = [each for each in descendants if "LOCAL_RANK" in each.environ()]
    return ranks


def assert_all_end(family):
    wait_until(lambda: not any(map(is_running, family)), 60, "every process to end")


def test_a_stop_during_start_up_is_not_answered_with_a_restart():
    flags = ("--tp", 2, "--max-restarts", 2, "--port", 0, "--device", "cpu")
    with started("dsa_launch", "serve", *flags) as (launcher, family):
        wait_until(lambda: ranks_of(launcher, family), 100, "a rank")
        launcher.send_signal(signal.SIGINT)
        assert launcher.wait(60) == 128 + signal.SIGINT
        assert not any(map(is_running, family))
        assert "transport" not in launcher.stderr.read()  # no rank got as far as its group


def _imports(rank):
    return True


def _waits_in_start_up(rank):
    return any(each.pid == rank.pid and each.raddr for each in psutil.net_connections())


@pytest.mark.skipif(
    sys.platform != "linux", reason="only Linux tells a process of its parent's end"
)
@pytest.mark.parametrize("stage", [_imports, _waits_in_start_up])
def test_the_checkers_ranks_end_with_their_torchrun(stage):
    """As on a second node whose launcher died too: nobody clears up, and the store lives on."""
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    job = {"RANK": "1", "LOCAL_RANK": "0", "WORLD_SIZE": "2", "TORCHELASTIC_RUN_ID": "none"}
    job |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(store.port)}
    worker = (sys.executable, "-m", "dsa_launch.check.worker", "--tp", "2")
    settings = [f"{name}={value}" for name, value in job.items()]
    with started("tests.launch.parent_of", "env", *settings, *worker) as (torchrun, family):
        (rank,) = wait_until(lambda: ranks_of(torchrun, family), 100, "a rank")
        wait_until(lambda: stage(rank), 100, "the stage")
        torchrun.kill()
        assert_all_end(family)


def test_every_node_says_which_one_has_not_joined():
    address = f"127.0.0.1:{free_port()}"
    flags = ("dsa_launch", "check", "--tp", 3, "--nnodes", 3, "--rendezvous", address)
    with started(*flags) as (first, family), started(*flags, "--node-rank", 2) as (third, theirs):
        for number, launcher in ((0, first), (2, third)):
            line = next(
                each for each in launcher.stderr if f"for node 1 to join at {address}" in each
            )
            assert line.startswith(f"node {number} has waited")
            ranks_of(launcher, family)
        for launcher in (first, third):
            launcher.send_signal(signal.SIGINT)
        assert_all_end(family | theirs)
