"""Collectives for a process group that work in CUDA graphs, and raise if a rank dies or stalls."""

from typing import TYPE_CHECKING, Any

from dsa_comm.errors import CommError, DivergenceError, PeerError, SetupError
from dsa_comm.topology import Topology

if TYPE_CHECKING:
    from dsa_comm.broadcaster import Broadcaster

__all__ = ["Broadcaster", "CommError", "DivergenceError", "PeerError", "SetupError", "Topology"]


def __getattr__(name: str) -> Any:
    """Import torch only for `Broadcaster`. The launchers need just `Topology`."""
    if name != "Broadcaster":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from dsa_comm.broadcaster import Broadcaster

    return Broadcaster
