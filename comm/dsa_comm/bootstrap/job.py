"""Joining a torchrun job. The only module of dsa_comm that touches the environment."""

import os
import socket
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from dsa_comm.bootstrap.members import Members, startup_seconds
from dsa_comm.bootstrap.slow_waits import log_if_slow
from dsa_comm.bootstrap.store import check_torchrun_lives, open_store, prefixed
from dsa_comm.errors import CommError, SetupError
from dsa_comm.topology import Topology
from dsa_comm.torch_private import store_of


def world_size() -> int:
    """The size of the job that this process is in, or would join; 1 outside torchrun."""
    if dist.is_initialized():
        return dist.get_world_size()
    return _number("WORLD_SIZE") or 1 if "RANK" in os.environ else 1


def keep_on_loopback() -> None:
    """If all ranks are on this machine, keep gloo's and NCCL's open ports off the network.

    For programs that own their process. An interface that the user has named is left as it is.
    """
    if sys.platform == "linux" and (_number("LOCAL_WORLD_SIZE") or 1) == world_size():
        for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            os.environ[name] = os.environ.get(name) or "lo"


def local_rank() -> int | None:
    """This process's number among the ranks of its machine; None outside torchrun."""
    return _number("LOCAL_RANK")


def local_gpu() -> torch.device:
    """This rank's GPU. With fewer GPUs than local ranks, the ranks take them round-robin."""
    if (number := local_rank()) is None:
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cuda", number % torch.cuda.device_count())


def gpu_identity(device: torch.device) -> list[str]:
    """The host and the physical GPU, whatever CUDA_VISIBLE_DEVICES calls it."""
    return [socket.gethostname(), str(torch.cuda.get_device_properties(device).uuid)]


def allow_shared_gpus(rank: int, identities: Sequence[Sequence[str]]) -> bool:
    """If some ranks have the same GPU, prepare NCCL for that and return True.

    NCCL refuses two ranks on one device of one host, so each rank claims to be a host of its own
    and they connect through sockets. This must come before the process first uses NCCL.
    """
    if len({gpu for _, gpu in identities}) == len(identities):
        return False
    os.environ["NCCL_HOSTID"] = f"dsa-comm-rank-{rank}"
    os.environ.setdefault("NCCL_IB_DISABLE", "1")
    if len({host for host, _ in identities}) == 1:
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    return True


@contextmanager
def without_torchs_nccl_error_handling() -> Iterator[None]:
    """torch would end the process when a peer dies. For groups made here, our watchdog raises."""
    name = "TORCH_NCCL_ASYNC_ERROR_HANDLING"
    before = os.environ.get(name)
    os.environ[name] = "0"
    try:
        yield
    finally:
        if before is None:
            del os.environ[name]
        else:
            os.environ[name] = before


class Job:
    """The torchrun job that this process is in. It starts torch.distributed if nobody has.

    If we started torch.distributed, the last `Job` to close shuts it down. Otherwise none does.
    """

    _holders = 0  # open `Job`s that use a default process group which we started

    def __init__(self, timeout: float) -> None:
        self._holding = False
        self.world = Members((0,), 0)
        if dist.is_initialized():
            self._holding = Job._holders > 0
        elif "RANK" in os.environ and "WORLD_SIZE" in os.environ:
            _start_default_group(timeout)
            self._holding = True
        else:
            return
        Job._holders += self._holding
        store = store_of(dist.group.WORLD)
        ranks = tuple(range(dist.get_world_size()))
        ours = self._holding and dist.get_backend() == "gloo"
        self.world = Members(ranks, dist.get_rank(), store, default_is_ours=ours)

    def group(self, topology: Topology) -> Members:
        """The members of this rank's group."""
        return self.members(topology.groups[topology.group_of(self.world.index)])

    def members(self, ranks: tuple[int, ...]) -> Members:
        """The given ranks of the job, which must include this rank."""
        if len(ranks) == 1:
            return Members(ranks, 0)
        store = prefixed(f"dsa_comm/{'-'.join(map(str, ranks))}", self.world.store)
        return replace(self.world, ranks=ranks, index=ranks.index(self.world.index), store=store)

    def close(self) -> None:
        if self._holding:
            self._holding = False
            Job._holders -= 1
            if not Job._holders and dist.is_initialized():
                dist.destroy_process_group()


def _start_default_group(timeout: float) -> None:
    seconds = startup_seconds(timeout)
    try:
        rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        if not 0 <= rank < size:
            raise ValueError(f"RANK must be from 0 to WORLD_SIZE - 1 = {size - 1}, got {rank}")
        world = Members(tuple(range(size)), rank, _job_store(rank, seconds))
        store, limit = world.fresh_store("world", timeout), timedelta(seconds=seconds)
        with world.connecting("gloo"):
            dist.init_process_group("gloo", None, limit, size, rank, store)
    except (RuntimeError, ValueError) as error:
        raise CommError(f"could not join the job that the environment names: {error}") from error


def _job_store(rank: int, seconds: float) -> Any:
    """The store that `env://` names. We open it, since torch logs nothing while it waits."""
    host, port = os.environ.get("MASTER_ADDR"), _number("MASTER_PORT")
    if not host or port is None or port >= 2**16:
        raise ValueError(
            f"MASTER_ADDR and MASTER_PORT must be a host and a port, got {host!r} and {port}"
        )
    under_torchrun = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    if under_torchrun:
        check_torchrun_lives(host, port)
    owner = "torchrun" if under_torchrun else "rank 0"
    with log_if_slow(f"rank {rank}", f"{owner} to answer at {host}:{port}"):
        libuv = os.environ.get("USE_LIBUV", "1") == "1"
        return open_store(host, port, seconds, serve=rank == 0 and not under_torchrun, libuv=libuv)


def _number(name: str) -> int | None:
    text = os.environ.get(name, "")
    if text and not text.isdecimal():
        raise SetupError(f"{name} must be a whole number, as torchrun sets it, got {text!r}")
    return int(text) if text else None
