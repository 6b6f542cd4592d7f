"""A group's ranks and their key-value store, whether we made the group or an engine did."""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from dsa_comm import torch_private
from dsa_comm.bootstrap.rendezvous import rendezvous
from dsa_comm.bootstrap.slow_waits import log_if_slow
from dsa_comm.bootstrap.store import prefixed
from dsa_comm.errors import CommError, SetupError
from dsa_comm.topology import name_ranks

# Ranks reach start-up at very different times, so a short call timeout does not apply to it.
_LEAST_STARTUP_SECONDS = 120.0


def startup_seconds(timeout: float) -> float:
    return max(timeout, _LEAST_STARTUP_SECONDS)


@dataclass(frozen=True)
class Members:
    """`ranks` are global and `index` is this process's place among them."""

    ranks: tuple[int, ...]
    index: int
    store: Any = None
    process_group: Any = None
    """The caller's process group, which we use but never destroy. If None, we make our own."""
    coordinator: Any = None
    """The engine's object that held `process_group`. It may hold communicators of its own."""
    default_is_ours: bool = False
    """True if we started torch's default process group, and it runs on gloo."""

    @property
    def size(self) -> int:
        return len(self.ranks)

    @property
    def rank(self) -> int:
        """This process's global rank."""
        return self.ranks[self.index]

    @property
    def on_nccl(self) -> bool:
        """Whether torch carries this group's CUDA tensors over NCCL, as in a group that we make."""
        if self.process_group is None:
            return True
        # torch has several NCCL backends: nccl, nccl2, nccl-lazy and nccl-legacy.
        return (self.backend_for("cuda") or "").startswith("nccl")

    def backend_for(self, device_type: str) -> str | None:
        """The name of the backend that `process_group` has for a kind of device, if any."""
        if self.process_group is None:
            return None
        pairs = (pair.split(":") for pair in dist.get_backend_config(self.process_group).split(","))
        return dict(pairs).get(device_type)

    def fresh_store(self, purpose: str, timeout: float) -> Any:
        """Wait for every rank, then return a part of the store that nobody has written to."""
        store = prefixed(f"dsa_comm/{purpose}", self.store)
        try:
            prefix = rendezvous(store, self.ranks, self.index, startup_seconds(timeout))
        except CommError:
            raise
        except RuntimeError as error:
            raise CommError(
                f"the job's store failed; its torchrun or rank 0 may have ended: {error}"
            ) from error
        return prefixed(f"{prefix}/group", store)

    def connecting(self, over: str) -> AbstractContextManager[None]:
        """Wraps a wait for connections between the ranks, to log it if it takes long."""
        others = name_ranks([rank for rank in self.ranks if rank != self.rank])
        return log_if_slow(f"rank {self.rank}", f"its {over} connections to {others}")

    def open_gloo(self, purpose: str, timeout: float) -> Any:
        """A private gloo group. Unlike `new_group`, it needs no rank outside `ranks`."""
        return self.connect_gloo(self.fresh_store(purpose, timeout), timeout)

    def connect_gloo(self, fresh_store: Any, timeout: float) -> Any:
        options: Any = timedelta(seconds=startup_seconds(timeout))
        try:
            if self.default_is_ours:
                options = torch_private.gloo_options_beside_default_group(options)
            with self.connecting("gloo"):
                return dist.ProcessGroupGloo(fresh_store, self.index, self.size, options)
        except RuntimeError as error:
            raise CommError(
                f"ranks {list(self.ranks)} could not connect over gloo: {error}. "
                "GLOO_SOCKET_IFNAME picks the network interface"
            ) from error


def members_of(group: Any) -> Members:
    """Read a `ProcessGroup`, or an engine's coordinator whose `device_group` is one."""
    if isinstance(group, Members):
        return group
    if isinstance(group, int) and group == dist.GroupMember.NON_GROUP_MEMBER:
        raise SetupError("this rank is not a member of the group that was passed")
    process_group = getattr(group, "device_group", group)
    if not isinstance(process_group, dist.ProcessGroup):
        if getattr(group, "world_size", None) == 1:
            return Members(tuple(getattr(group, "ranks", (0,))), 0)
        raise SetupError(
            "group must be a ProcessGroup, or a coordinator whose device_group is one, "
            f"got {type(group).__name__}"
        )
    try:
        ranks = tuple(dist.get_process_group_ranks(process_group))
        store = torch_private.store_of(process_group)
    except (KeyError, ValueError) as error:
        raise SetupError(
            "group was destroyed, or was not made by init_process_group or new_group"
        ) from error
    coordinator = None if group is process_group else group
    return Members(ranks, process_group.rank(), store, process_group, coordinator)
