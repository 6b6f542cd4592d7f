"""Tells the errors that fail one request from those that the service cannot go on after."""

import logging
import re

import torch

from dsa_runtime.errors import ArgumentError, ConfigError
from dsa_runtime.protocol.refusal import ServiceError, unavailable

# Only torch's GPU allocator raises a class of its own. These are the words of its CPU allocator,
# of C++, and of Python when a thread's stack cannot be had.
_NO_MEMORY = re.compile("can't allocate memory|not enough memory|bad_alloc|can't start new thread")

_log = logging.getLogger(__name__)


def as_refusal(error: Exception, rank: int = 0, device: object = "cpu") -> ServiceError | None:
    """What to answer if `error` concerns only the request at hand; otherwise None."""
    if isinstance(error, ServiceError):
        return error
    if isinstance(error, ArgumentError | ConfigError):
        return ServiceError(str(error))
    if isinstance(error, torch.OutOfMemoryError):
        where = device
    elif isinstance(error, MemoryError) or (
        type(error) is RuntimeError and _NO_MEMORY.search(str(error))
    ):
        where = "the host"
    else:
        return None
    _log.warning("out of memory: %s", error)
    return unavailable(f"rank {rank} ran out of memory on {where}; try again, or send less")
