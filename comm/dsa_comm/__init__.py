"""Moves tensors between the ranks of a group, eagerly or in a CUDA graph, and never hangs."""

from dsa_comm.broadcaster import Broadcaster
from dsa_comm.errors import CommError, DivergenceError, PeerError, SetupError
from dsa_comm.topology import Topology

__all__ = ["Broadcaster", "CommError", "DivergenceError", "PeerError", "SetupError", "Topology"]
