"""A group's ranks and what they already share, whoever formed it."""

from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore

from dsa_comm.errors import CommError, SetupError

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
    """Someone else's group: used, never destroyed. None: we make our own."""
    pynccl: Any = None
    default_is_ours: bool = False
    """We started torch's default group, on gloo."""

    @property
    def size(self) -> int:
        return len(self.ranks)

    def fresh_store(self, purpose: str) -> Any:
        """A corner of the store that no earlier group, or earlier life of this job, wrote to."""
        generation = self.store.add(f"dsa_comm/{purpose}/opened/{self.index}", 1)
        return PrefixStore(f"dsa_comm/{purpose}/{generation}", self.store)

    def open_gloo(self, purpose: str, timeout: float) -> Any:
        """A private gloo group. Unlike `new_group`, it needs no rank outside `ranks`."""
        patience = timedelta(seconds=startup_seconds(timeout))
        try:
            options: Any = _beside_default_group(patience) if self.default_is_ours else patience
            return dist.ProcessGroupGloo(self.fresh_store(purpose), self.index, self.size, options)
        except RuntimeError as error:
            raise CommError(
                f"ranks {list(self.ranks)} could not connect over gloo: {error}. Every one of them "
                "must take part in start-up; GLOO_SOCKET_IFNAME picks the network interface"
            ) from error


def _beside_default_group(timeout: timedelta) -> Any:
    """Options for a gloo group that shares the default group's network thread.

    Every such thread wakes 100 times a second, which is most of what an idle rank costs.
    """
    world: Any = dist.group.WORLD
    gloo = world._get_backend(torch.device("cpu"))
    theirs = getattr(gloo, "wrapped_pg", gloo).options  # TORCH_DISTRIBUTED_DEBUG wraps it
    options = type(theirs)()
    options._devices, options._threads, options._timeout = theirs._devices, theirs._threads, timeout
    return options


def members_of(group: Any) -> Members:
    """Read a `ProcessGroup`, or an engine's coordinator with `device_group` and `pynccl_comm`."""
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
        store = dist.distributed_c10d._get_process_group_store(process_group)
    except (KeyError, ValueError) as error:
        raise SetupError(
            "group was destroyed, or was not made by init_process_group or new_group"
        ) from error
    pynccl = getattr(group, "pynccl_comm", None)
    return Members(ranks, process_group.rank(), store, process_group, pynccl)
