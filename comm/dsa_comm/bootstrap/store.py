"""Reaching the key-value store on which the ranks of a job first meet."""

import contextlib
import socket
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from dsa_comm.errors import CommError

_PROBE_SECONDS = 5.0
# torch documents its stores, but its type annotations do not export them.
_stores: Any = dist


def prefixed(prefix: str, store: Any) -> Any:
    """The part of `store` whose keys begin with `prefix`."""
    return _stores.PrefixStore(prefix, store)


def open_store(host: str, port: int, seconds: float, *, serve: bool, libuv: bool = True) -> Any:
    """Connect to the store at `host:port`, or `serve` it. Serving does not wait for clients."""
    options = {"wait_for_workers": False, "multi_tenant": True, "use_libuv": libuv}
    return _stores.TCPStore(host, port, None, serve, timedelta(seconds=seconds), **options)


def check_torchrun_lives(host: str, port: int) -> None:
    """torchrun opens its store before it starts a rank, so a closed port means that it has ended.

    torch would retry until the timeout, and the ranks of a killed torchrun would linger that long.
    """
    with contextlib.suppress(OSError):  # torch's own attempt retries and reports any other failure
        try:
            socket.create_connection((host, port), _PROBE_SECONDS).close()
        except ConnectionRefusedError as error:
            raise CommError(
                f"the torchrun that started this job has ended: nothing listens at {host}:{port}"
            ) from error
