"""Forms a runtime's group. If one rank cannot start, every rank raises an error with the cause."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import Any, NamedTuple, cast

import torch

from dsa_comm import Broadcaster, SetupError, Topology
from dsa_comm.bootstrap.control import Control
from dsa_comm.bootstrap.job import Job, allow_shared_gpus, gpu_identity, local_gpu, world_size
from dsa_comm.bootstrap.members import Members, members_of, startup_seconds
from dsa_comm.devices import resolve_device
from dsa_comm.topology import name_ranks
from dsa_runtime import errors
from dsa_runtime.config.rules import check_config, check_same_settings, shared_settings
from dsa_runtime.config.settings import RuntimeConfig
from dsa_runtime.errors import ConfigError, GroupError, UnavailableError
from dsa_runtime.topk.registry import Backends, backend_classes, create_backends

_Exchange = Callable[[Any], list[Any]]


class Placement(NamedTuple):
    """This rank's place in the job. `shares_gpu` is true if several ranks are on one GPU."""

    topology: Topology
    group_index: int
    group: Broadcaster
    shares_gpu: bool


class Startup:
    """Forms the group. Whatever it opens goes on `cleanup`, in case a later step fails."""

    backends: Backends

    def __init__(self, config: RuntimeConfig, cleanup: ExitStack) -> None:
        self._config, self._cleanup = config, cleanup

    def form_groups(self) -> Placement:
        """Split the whole job by `tp` and `dp`."""
        config = self._config
        check_config(config, backend_classes(), world_size())
        topology = Topology(world_size(), config.tp, config.dp)
        job = Job(config.timeout)
        self._cleanup.callback(job.close)
        members = job.group(topology)
        with _startup_channel(job.world, config.timeout) as exchange:
            device, gpus = self._agree(
                job.world.ranks,
                members.index,
                exchange,
                lambda: _choose_device(config.device, local_gpu, topology.world_size > 1),
            )
        shared = device.type == "cuda" and allow_shared_gpus(job.world.index, gpus)
        group = self._open(members, device)
        return Placement(topology, topology.group_of(job.world.index), group, shared)

    def adopt(self, theirs: Any) -> Placement:
        """Use a group that exists. Only its members take part."""
        if isinstance(theirs, Broadcaster):
            group = theirs
            _, gpus = self._agree(
                group.ranks, group.rank_in_group, group.exchange, lambda: self._device_of(group)
            )
        else:
            members = members_of(theirs)
            with _startup_channel(members, self._config.timeout) as exchange:
                device, gpus = self._agree(members.ranks, members.index, exchange, self._own_device)
            group = self._open(members, device)
        shared = group.device.type == "cuda" and len({gpu for _, gpu in gpus}) < len(gpus)
        return Placement(Topology(group.size, group.size), 0, group, shared)

    def _open(self, members: Members, device: torch.device) -> Broadcaster:
        config = self._config
        group = Broadcaster(members, device, transport=config.transport, timeout=config.timeout)
        return self._cleanup.enter_context(group)

    def _own_device(self) -> torch.device:
        check_config(self._config, backend_classes())
        return _choose_device(self._config.device, _current_gpu, make_current=False)

    def _device_of(self, group: Broadcaster) -> torch.device:
        check_config(self._config, backend_classes(), device_type=group.device.type)
        wanted = self._config.device
        if wanted not in ("auto", group.device.type, str(group.device)):
            raise ConfigError(f"device is {wanted!r}, but the group is on {group.device}")
        return group.device

    def _agree(
        self,
        ranks: tuple[int, ...],
        rank_in_group: int,
        exchange: _Exchange,
        find_device: Callable[[], torch.device],
    ) -> tuple[torch.device, list[Any]]:
        """Set this rank up, and return its device and the GPU of each of `ranks`."""
        config = self._config
        try:
            device = find_device()
            selects = rank_in_group == 0 or config.sync != "broadcast"
            self.backends = create_backends(config, device, selects)
            gpu = gpu_identity(device) if device.type == "cuda" else None
        except Exception as error:
            exchange({"error": [type(error).__name__, str(error)]})
            raise
        reports = exchange({"gpu": gpu, "settings": shared_settings(config)})
        _raise_peer_errors(ranks, [report.get("error") for report in reports])
        check_same_settings(ranks, [report["settings"] for report in reports])
        gpus = [report["gpu"] for report in reports]
        if any(gpus) and not all(gpus):
            without = [rank for rank, each in zip(ranks, gpus, strict=True) if not each]
            raise ConfigError(
                f"{name_ranks(without)} would run on the CPU and the others on GPUs; "
                "give every rank a GPU, or set device to 'cpu' on all"
            )
        return device, gpus


@contextmanager
def _startup_channel(members: Members, timeout: object) -> Iterator[_Exchange]:
    """Open a channel for start-up. `timeout` is unchecked, so that its error is shared too."""
    sound = isinstance(timeout, int | float) and math.isfinite(timeout)
    patience = startup_seconds(cast(float, timeout) if sound else 0)
    with closing(Control(members, patience)) as control:
        yield lambda message: control.exchange(message, patience)


def _raise_peer_errors(ranks: tuple[int, ...], reports: list[Any]) -> None:
    if first := next(filter(None, reports), None):
        failed = [rank for rank, report in zip(ranks, reports, strict=True) if report == first]
        kind = getattr(errors, first[0], GroupError)
        raise kind(f"{name_ranks(failed)} could not start: {first[1]}")


def _current_gpu() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device())


def _choose_device(
    name: str, default_gpu: Callable[[], torch.device], make_current: bool
) -> torch.device:
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    try:
        device = resolve_device("cuda" if name == "auto" else name)
    except SetupError as error:
        raise UnavailableError(str(error)) from error
    if ":" not in name:
        device = default_gpu()
    if make_current:
        torch.cuda.set_device(device)
    return device
