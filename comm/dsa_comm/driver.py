"""The few CUDA driver calls about graphs that torch does not offer.

They go through ctypes, not cuda-bindings: the default transport has to work with torch alone,
and torch 2.6 does not bring cuda-bindings. None is on an eager collective's path.
"""

import ctypes
import functools
import time
from ctypes import byref, c_int, c_uint64, c_void_p

from dsa_comm.errors import CommError

_CAPTURE_MODE_RELAXED = 2
_NO_DESTRUCTOR_SYNC = 1
_MOVE_REFERENCE = 1
_SEMAPHORE_BYTES = 64


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _call(name: str, *arguments: object) -> None:
    if status := getattr(_driver(), name)(*arguments):
        raise CommError(f"{name} failed with CUDA error {status}")


def ignore_other_threads_captures() -> None:
    """Let this thread query events without invalidating a capture that another thread is making."""
    _call("cuThreadExchangeStreamCaptureMode", byref(c_int(_CAPTURE_MODE_RELAXED)))


class LiveGraphs:
    """Counts the graphs that captured a communicator and still exist. Adds no node to a graph.

    NCCL waits for ever to free a communicator that a graph refers to. Each graph is given a user
    object whose destructor is `sem_post`: the driver may call that from any thread at any time,
    even while Python shuts down, which it could not do with a Python callback.
    """

    def __init__(self) -> None:
        self._libc = ctypes.CDLL(None)
        self._libc.malloc.restype = c_void_p
        self._destroyed = c_void_p(self._libc.malloc(_SEMAPHORE_BYTES))  # never freed
        self._libc.sem_init(self._destroyed, 0, 0)
        self._captures: set[int] = set()

    def note_capture(self, stream: int) -> None:
        """Count the graph that `stream` is capturing, once."""
        status, capture, graph, marker = c_int(), c_uint64(), c_void_p(), c_void_p()
        outputs = byref(status), byref(capture), byref(graph), None, None
        _call("cuStreamGetCaptureInfo_v2", c_void_p(stream), *outputs)
        if capture.value in self._captures or not graph:
            return
        post = self._libc.sem_post
        _call("cuUserObjectCreate", byref(marker), self._destroyed, post, 1, _NO_DESTRUCTOR_SYNC)
        _call("cuGraphRetainUserObject", graph, marker, 1, _MOVE_REFERENCE)
        self._captures.add(capture.value)

    def any_alive(self, seconds: float = 0.3) -> bool:
        """The driver runs destructors a little late, so wait up to `seconds` for them."""
        deadline = time.monotonic() + seconds
        destroyed = c_int()
        while True:
            self._libc.sem_getvalue(self._destroyed, byref(destroyed))
            if destroyed.value == len(self._captures):
                return False
            if time.monotonic() > deadline:
                return True
            time.sleep(0.01)
