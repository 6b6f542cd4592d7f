"""Says which nodes of a job have not joined; torchrun waits for them in silence.

The launcher runs this beside torchrun on each node, until that node's ranks start. Each copy writes
a key to torchrun's store and reads the keys of the others. It is a separate process because it
imports torch, which the launcher does not.
"""

import contextlib
import sys
import time

from dsa_comm.bootstrap.slow_waits import SlowWait, log_if_slow
from dsa_comm.bootstrap.store import open_store

_POLL_SECONDS = 0.5
# Longer than torchrun waits, so that torchrun is the one to give up.
_CONNECT_SECONDS = 24 * 3600.0


def main(host: str, port: int, count: int, node: int) -> None:
    wait = SlowWait(f"node {node}")
    # The store fails when node 0's torchrun ends, and this node's torchrun reports that itself.
    with contextlib.suppress(RuntimeError):
        with log_if_slow(f"node {node}", f"node 0 to open {host}:{port}"):
            store = open_store(host.strip("[]"), port, _CONNECT_SECONDS, serve=False)
        store.set(f"dsa_launch/node/{node}", "")
        while absent := [str(n) for n in range(count) if not store.check([f"dsa_launch/node/{n}"])]:
            nodes = f"node{'s' if len(absent) > 1 else ''} {', '.join(absent)}"
            time.sleep(_POLL_SECONDS)
            wait.log_if_due(f"{nodes} to join at {host}:{port}")


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
