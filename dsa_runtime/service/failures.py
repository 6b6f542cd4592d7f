"""Separates the errors that fail one request from the errors that stop the service."""

import logging
import re

import torch

from dsa_runtime.errors import ArgumentError, ConfigError
from dsa_runtime.protocol.refusal import ServiceError, unavailable

# Running out of host memory often raises a plain RuntimeError. These are the messages of torch's
# CPU allocator, of C++, and of Python when it cannot allocate a thread's stack.
_NO_MEMORY = re.compile("can't allocate memory|not enough memory|bad_alloc|can't start new thread")

_log = logging.getLogger(__name__)


def exhausted_memory(error: Exception, device: object) -> str | None:
    """Whose memory ran out, if that is what `error` means: `device`'s or the host's."""
    if isinstance(error, ArgumentError) and isinstance(error.__cause__, Exception):
        error = error.__cause__  # the key cache reports a failed allocation as too many pages
    if isinstance(error, torch.OutOfMemoryError):
        return str(device)
    from_message = type(error) is RuntimeError and _NO_MEMORY.search(str(error))
    return "the host" if isinstance(error, MemoryError) or from_message else None


def refusal_or_raise(error: Exception, rank: int = 0, device: object = "cpu") -> ServiceError:
    """The client's error, if `error` concerns only this request. Any other is raised again."""
    if isinstance(error, ServiceError):
        return error
    if isinstance(error, ArgumentError | ConfigError):
        return ServiceError(str(error))
    if (where := exhausted_memory(error, device)) is None:
        raise error
    _log.warning("out of memory: %s", error)
    return unavailable(f"rank {rank} ran out of memory on {where}; try again, or send less")
