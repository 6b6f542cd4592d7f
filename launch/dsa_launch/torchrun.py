"""From `--tp`, `--dp` and the node flags to a torchrun command line."""

import argparse
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from dsa_comm import SetupError, Topology

_DEFAULT_PORT = 29500
_LAST_PORT = 65535


class Address(NamedTuple):
    host: str
    port: int


class NodeCommands(NamedTuple):
    """The commands that start one node's part of a job."""

    torchrun: list[str]
    until_ranks_start: list[str] | None
    """With several nodes: the program that says which of them have not joined."""


@dataclass(frozen=True)
class Nodes:
    """The machines of a job, and which of them this is."""

    count: int = 1
    rank: int = 0
    rendezvous: Address | None = None

    def __post_init__(self) -> None:
        if self.count < 1:
            raise SetupError(f"--nnodes must be at least 1, got {self.count}")
        if not 0 <= self.rank < self.count:
            raise SetupError(
                f"--node-rank must be from 0 to {self.count - 1} with --nnodes {self.count}, "
                f"got {self.rank}"
            )
        if self.count > 1 and self.rendezvous is None:
            raise SetupError(
                f"--nnodes {self.count} needs --rendezvous HOST:PORT, an address of node 0 that "
                "every node can reach"
            )

    def launch(self, world_size: int, program: Sequence[str], job: int = 0) -> NodeCommands:
        """What starts this node's share of `world_size` ranks.

        Each `job` of a series takes the next port, so that a quick node cannot join the last one.
        """
        if world_size % self.count:
            raise SetupError(f"{world_size} ranks cannot be shared equally by {self.count} nodes")
        placement, lookout = ["--standalone"], None
        if self.rendezvous is not None:
            host, port = self.rendezvous
            if port + job > _LAST_PORT:
                raise SetupError(f"job {job + 1} would meet on port {port + job}; use a lower port")
            placement = ["--nnodes", str(self.count), "--node-rank", str(self.rank)]
            placement += ["--master-addr", host, "--master-port", str(port + job)]
            if self.count > 1:
                lookout = [sys.executable, "-m", "dsa_launch.absent_nodes", host]
                lookout += map(str, (port + job, self.count, self.rank))
        per_node = ["--nproc-per-node", str(world_size // self.count)]
        torchrun = [sys.executable, "-m", "torch.distributed.run", *placement, *per_node, *program]
        return NodeCommands(torchrun, lookout)


def topology_for(tp: int, dp: int, replicas: bool) -> Topology:
    if not replicas and tp > 0 and dp > 0 and tp % dp:
        raise SetupError(
            f"--dp {dp} does not divide --tp {tp}; choose one that does, or add --replicas to "
            f"start {dp} groups of {tp} ranks"
        )
    return Topology(tp * dp if replicas else tp, tp, dp)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("placement").add_argument
    add("--tp", "--tp-size", type=int, help="tensor-parallel size, and number of ranks (default 1)")
    add("--dp", "--dp-size", type=int, help="data-parallel groups (default 1)")
    add("--replicas", action="store_true", help="start tp * dp ranks: dp groups of tp each")
    add("--nnodes", type=int, default=1, help="machines; run the same command on each")
    add("--node-rank", type=int, default=0, help="this machine's number, from 0")
    add(
        "--rendezvous",
        type=_address,
        metavar="HOST:PORT",
        help=f"where the nodes meet: an address of node 0 (default port {_DEFAULT_PORT})",
    )
    add("--dry-run", action="store_true", help="print the torchrun line and start nothing")


def split_of(arguments: argparse.Namespace) -> Topology:
    tp, dp = (1 if size is None else size for size in (arguments.tp, arguments.dp))
    return topology_for(tp, dp, arguments.replicas)


def nodes_of(arguments: argparse.Namespace) -> Nodes:
    return Nodes(arguments.nnodes, arguments.node_rank, arguments.rendezvous)


def _address(text: str) -> Address:
    host, colon, port = text.strip().rpartition(":")
    if not colon or text.strip().endswith("]"):
        host, port = text.strip(), str(_DEFAULT_PORT)
    plain = host.startswith("[") == host.endswith("]") == (":" in host) and "/" not in host
    if not (host and plain and port.isdecimal() and 0 < int(port) <= _LAST_PORT):
        raise argparse.ArgumentTypeError(
            f"expected HOST:PORT or [IPV6]:PORT with a port from 1 to {_LAST_PORT}, got {text!r}"
        )
    return Address(host, int(port))
