"""`RecordingError`, which every part of recording and replaying raises."""

import contextlib
import re
from collections.abc import Iterator

from dsa_runtime.errors import DSAError

# torch reports a failed allocation on the CPU as a plain RuntimeError.
_ALLOCATION_FAILED = re.compile("allocate memory|not enough memory|out of memory|bad_alloc")


class RecordingError(DSAError, ValueError):
    """A recording cannot be written or read, or does not match the run that replays it."""


@contextlib.contextmanager
def needing_memory(purpose: str) -> Iterator[None]:
    """Report a failed allocation as a `RecordingError`: "there is no memory to `purpose`"."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and not _ALLOCATION_FAILED.search(str(error)):
            raise
        raise RecordingError(f"there is no memory to {purpose}") from error
