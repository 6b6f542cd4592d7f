"""Turns `--tp`, `--dp` and the node flags into a torchrun command line."""

import argparse
import re
import sys
from collections.abc import Sequence
from typing import NamedTuple

from dsa_comm import SetupError, Topology
from dsa_comm.numbers import index_below, positive_int

_DEFAULT_PORT = 29500
_LAST_PORT = 65535


class NodeCommands(NamedTuple):
    """The commands that start one node's part of a job."""

    torchrun: list[str]
    log_absent_nodes: list[str] | None
    """With several nodes: a program that runs until the ranks start, and logs who is missing."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("ranks and machines").add_argument
    add("--tp", "--tp-size", type=int, help="tensor-parallel size, and number of ranks (1)")
    add("--dp", "--dp-size", type=int, help="number of data-parallel groups (1)")
    add("--replicas", action="store_true", help="start tp * dp ranks: dp groups of tp each")
    add("--nnodes", type=int, default=1, help="number of machines; run the same command on each")
    add("--node-rank", type=int, default=0, help="this machine's number, from 0")
    meeting = f"an address of node 0 that every node can reach (port {_DEFAULT_PORT})"
    add("--rendezvous", type=_address, metavar="HOST:PORT", help=meeting)
    add("--dry-run", action="store_true", help="print the torchrun line and start nothing")


def topology_for(tp: int | None, dp: int | None, replicas: bool) -> Topology:
    """The split that the flags describe. A size that was not given is 1."""
    tp, dp = (1 if size is None else size for size in (tp, dp))
    if not replicas and tp > 0 and dp > 0 and tp % dp:
        raise SetupError(
            f"--dp {dp} does not divide --tp {tp}; choose one that does, or add --replicas to "
            f"start {dp} groups of {tp} ranks"
        )
    return Topology(tp * dp if replicas else tp, tp, dp)


def node_commands(
    flags: argparse.Namespace, world_size: int, program: Sequence[str], job: int = 0
) -> NodeCommands:
    """The commands that start this node's share of `world_size` ranks.

    Each `job` of a series takes the next port, so that a quick node cannot join the job before.
    """
    nodes, node = positive_int("--nnodes", flags.nnodes), flags.node_rank
    index_below(f"with --nnodes {nodes}, --node-rank", node, nodes)
    if nodes > 1 and flags.rendezvous is None:
        raise SetupError(
            f"--nnodes {nodes} needs --rendezvous HOST:PORT, an address of node 0 that every node "
            "can reach"
        )
    if world_size % nodes:
        raise SetupError(f"{world_size} ranks cannot be shared equally by {nodes} nodes")
    placement, logger = ["--standalone"], None
    if flags.rendezvous is not None:
        host, port = flags.rendezvous[0], flags.rendezvous[1] + job
        if port > _LAST_PORT:
            raise SetupError(f"job {job + 1} would meet on port {port}; use a lower port")
        placement = ["--nnodes", str(nodes), "--node-rank", str(node)]
        placement += ["--master-addr", host, "--master-port", str(port)]
        if nodes > 1:
            logger = [sys.executable, "-m", "dsa_launch.absent_nodes", host]
            logger += map(str, (port, nodes, node))
    placement += ["--nproc-per-node", str(world_size // nodes)]
    return NodeCommands(
        [sys.executable, "-m", "torch.distributed.run", *placement, *program], logger
    )


def _address(text: str) -> tuple[str, int]:
    found = re.fullmatch(r"(\[[^/]*:[^/]*\]|[^\[\]:/]+)(?::(\d+))?", text.strip())
    if not found or not 0 < (port := int(found[2] or _DEFAULT_PORT)) <= _LAST_PORT:
        raise argparse.ArgumentTypeError(
            f"expected HOST:PORT or [IPV6]:PORT with a port from 1 to {_LAST_PORT}, got {text!r}"
        )
    return found[1], port
