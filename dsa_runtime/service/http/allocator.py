"""Makes glibc give freed memory back to the system while the queue is filling up.

Left alone it keeps freed blocks of up to 32 MiB, in a heap for each thread. Bodies that grow, and
are parsed on other threads, then leave as much memory unused as the budget has counted. But giving
blocks back slows whatever allocates them again, so it is done only when memory is at stake.
"""

import ctypes
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
# glibc's own threshold starts at the first and climbs to the second.
_FRUGAL_BYTES, _USUAL_BYTES = 128 << 10, 32 << 20
_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def set_frugal(frugal: bool) -> None:
    if _GLIBC is not None:
        largest_kept = _FRUGAL_BYTES if frugal else _USUAL_BYTES
        _GLIBC.mallopt(_M_MMAP_THRESHOLD, largest_kept)
        _GLIBC.mallopt(_M_TRIM_THRESHOLD, 2 * largest_kept)
        if frugal:
            _GLIBC.malloc_trim(0)
