"""Forming a runtime's group. Whatever stops one rank here stops them all, with the cause."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, Generic, NamedTuple, TypeVar

import torch

from dsa_comm import Broadcaster, Topology
from dsa_comm.control import Control
from dsa_comm.job import Job, allow_shared_gpus, gpu_identity, local_gpu, world_size
from dsa_comm.members import Members, members_of, startup_seconds
from dsa_comm.topology import name_ranks
from dsa_runtime import errors
from dsa_runtime.config import RuntimeConfig
from dsa_runtime.errors import ConfigError, GroupError, UnavailableError

_T = TypeVar("_T")


class Placement(NamedTuple):
    """Where this rank is. `shares_gpu`: some ranks of the job are on one GPU."""

    topology: Topology
    group_index: int
    group: Broadcaster
    shares_gpu: bool


class Startup(Generic[_T]):
    """`prepare` is this rank's own set-up on its device; what must be closed goes on `cleanup`."""

    prepared: _T

    def __init__(
        self, config: RuntimeConfig, prepare: Callable[[torch.device], _T], cleanup: ExitStack
    ) -> None:
        self._config, self._prepare, self._cleanup = config, prepare, cleanup

    def form_groups(self) -> Placement:
        """Split the whole job by `tp` and `dp`."""
        topology = Topology(world_size(), self._config.tp, self._config.dp)
        job = Job(self._config.timeout)
        self._cleanup.callback(job.close)
        device, gpus = self._agree(job.world, local_gpu)
        shared = device.type == "cuda" and allow_shared_gpus(job.world.index, gpus)
        if device.type == "cuda" and topology.world_size > 1:
            torch.cuda.set_device(device)
        group = self._open(job.group(topology), device)
        return Placement(topology, topology.group_of(job.world.index), group, shared)

    def adopt(self, theirs: Any) -> Placement:
        """Use a group that exists. Only its members take part."""
        if isinstance(theirs, Broadcaster):
            self._agree_over(theirs.ranks, theirs.exchange, lambda: self._device_of(theirs))
            return Placement(Topology(theirs.size, theirs.size), 0, theirs, False)
        members = members_of(theirs)
        device, gpus = self._agree(
            members, lambda: torch.device("cuda", torch.cuda.current_device())
        )
        shared = device.type == "cuda" and len({gpu for _, gpu in gpus}) < len(gpus)
        group = self._open(members, device)
        return Placement(Topology(members.size, members.size), 0, group, shared)

    def _open(self, members: Members, device: torch.device) -> Broadcaster:
        config = self._config
        group = Broadcaster(members, device, transport=config.transport, timeout=config.timeout)
        return self._cleanup.enter_context(group)

    def _device_of(self, group: Broadcaster) -> torch.device:
        wanted = self._config.device
        if wanted not in ("auto", group.device.type, str(group.device)):
            raise ConfigError(f"device is {wanted!r}, but the group is on {group.device}")
        return group.device

    def _agree(
        self, members: Members, default_gpu: Callable[[], torch.device]
    ) -> tuple[torch.device, list[Any]]:
        patience = startup_seconds(self._config.timeout)
        control = Control(members, patience)
        try:
            return self._agree_over(
                members.ranks,
                lambda message: control.exchange(message, patience),
                lambda: _resolve_device(self._config.device, default_gpu),
            )
        finally:
            control.close()

    def _agree_over(
        self,
        ranks: tuple[int, ...],
        exchange: Callable[[Any], list[Any]],
        find_device: Callable[[], torch.device],
    ) -> tuple[torch.device, list[Any]]:
        """Set this rank up, and return its device and every rank's GPU."""
        try:
            device = find_device()
            self.prepared = self._prepare(device)
            gpu = gpu_identity(device) if device.type == "cuda" else None
        except Exception as error:
            exchange({"error": [type(error).__name__, str(error)]})
            raise
        hellos = exchange({"gpu": gpu})
        _raise_peer_errors(ranks, [hello.get("error") for hello in hellos])
        gpus = [hello["gpu"] for hello in hellos]
        if any(gpus) and not all(gpus):
            without = [rank for rank, each in zip(ranks, gpus, strict=True) if not each]
            raise ConfigError(
                f"{name_ranks(without)} would run on the CPU and the others on GPUs; "
                "give every rank a GPU, or set device to 'cpu' on all"
            )
        return device, gpus


def _raise_peer_errors(ranks: tuple[int, ...], reports: list[Any]) -> None:
    if first := next(filter(None, reports), None):
        failed = [rank for rank, report in zip(ranks, reports, strict=True) if report == first]
        kind = getattr(errors, first[0], GroupError)
        raise kind(f"{name_ranks(failed)} could not start: {first[1]}")


def _resolve_device(name: str, default_gpu: Callable[[], torch.device]) -> torch.device:
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    kind, colon, index = str(name).partition(":")
    if name != "auto" and (kind != "cuda" or (colon and not index.isdecimal())):
        raise ConfigError(f"device must be auto, cpu, cuda or cuda:N, got {name!r}")
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if int(index or 0) >= count:
        raise UnavailableError(
            f"device is {name!r}, but torch {torch.__version__} sees {count} GPUs; "
            "use 'cpu' or 'auto'"
        )
    return torch.device("cuda", int(index)) if index else default_gpu()
