"""Starting an engine's ranks as processes, from a checkout, on one machine."""

import configparser
import contextlib
import json
import os
import random
import signal
import socket
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

Settings = Mapping[str, Any]
_PORTS = 16


def advertise_entry_points(folder: Path) -> str:
    """Make `folder`, once on the path, stand for an installed dsa-runtime."""
    setup = configparser.ConfigParser()
    setup.read(Path(__file__).parents[2] / "setup.cfg")
    info = Path(folder, "dsa_runtime-0.dist-info")
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: dsa-runtime\nVersion: 0\n")
    groups = setup["options.entry_points"].items()
    (info / "entry_points.txt").write_text("".join(f"[{name}]{text}\n" for name, text in groups))
    return str(folder)


@contextlib.contextmanager
def launch_ranks(
    engine: str,
    arguments: Sequence[str],
    settings: Settings,
    variables: Mapping[str, str],
    folder: Path,
    ranks: int = 1,
    **options: Any,
) -> Iterator[list[subprocess.Popen[bytes]]]:
    """Run Python with `arguments` and then each rank's settings, as JSON. At the end, kill them.

    Args:
        folder: an empty one, which makes the plug-in known to the engine.
        options: for `Popen`.
    """
    path = os.pathsep.join([*sys.path, advertise_entry_points(folder)])
    port, processes = free_ports(), []
    try:
        for rank in range(ranks):
            own, more = _as_a_node(engine, rank, ranks, port) if ranks > 1 else ({}, {})
            command = [sys.executable, *arguments, json.dumps({**settings, **own})]
            env = {**os.environ, "PYTHONPATH": path, **variables, **more}
            processes.append(subprocess.Popen(command, env=env, start_new_session=True, **options))
        yield processes
    finally:
        for process in processes:
            with process, contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def free_ports() -> int:
    """The first of a run, since SGLang takes those that follow. Linux hands out higher ones."""
    while True:
        first = random.SystemRandom().randrange(10000, 30000, _PORTS)
        with contextlib.suppress(OSError):
            for port in range(first, first + _PORTS):
                socket.create_server(("127.0.0.1", port)).close()
            return first


def _as_a_node(engine: str, rank: int, ranks: int, port: int) -> tuple[Settings, dict[str, str]]:
    """A rank's settings and variables. As nodes of their own, ranks can share a GPU."""
    variables = {"NCCL_HOSTID": f"rank{rank}", "RANK": str(rank), "NCCL_IB_DISABLE": "1"}
    variables |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    if engine == "sglang":
        node = {"nnodes": ranks, "node_rank": rank, "dist_init_addr": f"127.0.0.1:{port}"}
        variables |= {"SGLANG_ENABLE_TP_MEMORY_INBALANCE_CHECK": "0"}
        return node | {"tp_size": ranks, "port": free_ports()}, variables
    variables |= {"LOCAL_RANK": "0", "WORLD_SIZE": str(ranks), "VLLM_ALLREDUCE_USE_SYMM_MEM": "0"}
    variables |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    launcher = {"distributed_executor_backend": "external_launcher"}
    return launcher | {"tensor_parallel_size": ranks}, variables
